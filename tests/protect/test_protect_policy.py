"""The decisions on fences, leases and shuffles, without a cluster."""

from collections import Counter

import pytest

from dask_ccam import _tuning as tuning
from dask_ccam._protect import policy
from dask_ccam._protect.policy import Activity

START = Activity(clock=0.0, cpu=5.0, wakes=100)


@pytest.mark.parametrize(
    "cpu, wakes, still, under_the_gil",
    [(5.0, 100, True, False), (6.0, 100, False, False), (6.0, 300, False, True), (5.0, 110, False, False)],
)
def test_only_a_process_that_does_nothing_is_still(cpu, wakes, still, under_the_gil):
    after = Activity(1.0, cpu, wakes)
    assert (policy.is_still(START, after), policy.waits_for_the_gil(START, after)) == (still, under_the_gil)


@pytest.mark.parametrize("workers", [2, 1000])
@pytest.mark.parametrize("fence_after", [0.1, 5.0, 600.0])
def test_the_scheduler_outwaits_a_lease(fence_after, workers):
    lease = policy.lease_seconds(fence_after, workers)
    assert lease >= fence_after and workers * tuning.RENEWALS / lease <= tuning.RENEWALS_PER_SECOND
    assert not policy.lease_is_over(1.04 * lease + 0.4, lease)
    assert policy.lease_is_over(1.1 * lease + 1, lease)


def test_a_shuffles_outputs_follow_speed():
    assert policy.output_slots({"a": 1.0, "b": 0.95}) == ["a", "b"]
    assert Counter(policy.output_slots({"a": 1.0, "b": 0.5})) == {"a": 2, "b": 1}


def test_a_shuffle_restarts_once_that_is_cheaper_and_ever_more_slowly():
    assert not policy.worth_restarting(waited=1, speed=0, redo=10, left=1, restarts=0)
    assert policy.worth_restarting(waited=3, speed=0, redo=10, left=1, restarts=0)
    assert not policy.worth_restarting(waited=3, speed=0, redo=10, left=1, restarts=1)
    assert not policy.worth_restarting(waited=3, speed=0.1, redo=10, left=0.5, restarts=0)
    assert policy.worth_restarting(waited=3, speed=0.1, redo=10, left=5, restarts=0)
