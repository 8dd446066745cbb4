"""Which results are worth a backup."""

import pytest

from dask_ccam._protect.backups import policy


def after(steps, inputs, readers, seconds=1.0):
    stake = policy.stake(seconds, [])
    for _ in range(steps - 1):
        stake = policy.stake(seconds, [(stake, readers)] * inputs)
    return stake


@pytest.mark.parametrize(
    ("inputs", "readers", "expected"),
    [(1, 1, (5, 5, 5)), (3, 3, (5, 5, 25)), (2, 1, (5, 31, 31))],
    ids=["chain", "stencil", "tree"],
)
def test_a_stake_counts_the_tasks_that_a_loss_would_repeat(inputs, readers, expected):
    assert after(5, inputs, readers) == pytest.approx(expected)


def test_a_backup_is_for_what_is_far_dearer_to_make_than_to_code():
    stake = after(1, 1, 1)
    assert policy.is_dear(stake, 1e6, threads=8, calm=10)
    assert not policy.is_dear(stake, 1e8, threads=8, calm=10)
    assert not policy.is_dear(stake, 1e6, threads=8000, calm=10)
    assert not policy.is_dear(stake, 1e6, threads=8, calm=86_400)
    assert policy.is_dear(after(60, 1, 1), 1e6, threads=8, calm=86_400)


def test_recent_losses_outweigh_a_long_calm():
    assert policy.calm_seconds(1000, 0, []) == 1000
    assert policy.calm_seconds(1000, 0, [10]) == 500
    assert policy.calm_seconds(1000, 0, [990, 991]) == 5


def test_only_losses_that_come_together_are_a_burst():
    assert [policy.burst(losses) for losses in ([], [1], [1, 5], [1, 5, 5.1], [1, 1, 1, 1])] == [
        1,
        1,
        1,
        2,
        2,
    ]
