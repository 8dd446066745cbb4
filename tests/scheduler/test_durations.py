"""How long work should take, and what its pace says of a worker, without a cluster."""

import math
import random

import pytest

from dask_ccam import _tuning as tuning
from dask_ccam._scheduler.health import progress
from dask_ccam._scheduler.health.durations import Durations, Work
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.health.progress import Timing
from dask_ccam._scheduler.health.speed import PeerRates
from dask_ccam._scheduler.rescue import policy

READ = Work("read", 0)


def after(samples):
    durations = Durations()
    for seconds, size in samples:
        durations.record(Work("read", size), seconds)
    return durations


def test_nothing_is_late_until_a_few_of_its_like_are_done():
    assert Durations().estimate(READ) is None
    assert after([(1, 0)] * (tuning.MIN_PEERS_DONE - 1)).estimate(READ).limit == math.inf
    assert 1 < after([(1, 0)] * tuning.MIN_PEERS_DONE).estimate(READ).limit < 1.5


def test_the_limit_does_not_grow_with_the_number_of_tasks():
    assert after([(1, 0)] * 100).estimate(READ) == after([(1, 0)] * 10_000).estimate(READ)


def test_tasks_that_differ_by_nature_are_given_longer():
    rng = random.Random(0)
    times = [rng.lognormvariate(0, 0.5) for _ in range(1000)]
    limit = after((seconds, 0) for seconds in times).estimate(READ).limit
    assert sum(seconds > limit for seconds in times) < 50


def test_time_follows_size_only_where_it_has():
    sizes = [1e6, 2e6, 5e6, 1e7] * 4
    assert after((size / 1e6, size) for size in sizes).estimate(Work("read", 3e6)).usual == pytest.approx(3)
    assert after((1, size) for size in sizes).estimate(Work("read", 3e6)).usual == 1


def test_an_input_that_is_larger_than_any_so_far_is_given_longer():
    assert after([(1, 1e6)] * 8).estimate(Work("read", 1e8)).usual == pytest.approx(100)


def test_a_late_attempt_counts_only_if_another_worker_was_on_time_meanwhile():
    durations = after([(1, 0)] * 8)
    assert durations.pace(10, "a", READ, 1) == 1
    assert durations.pace(19, "b", READ, 10) == pytest.approx(0.1)
    assert durations.pace(40, "b", READ, 10) is None


@pytest.mark.parametrize(("settled", "needed"), [(True, 2), (False, 3)])
def test_one_bad_attempt_may_be_chance(settled, needed):
    bad, good = Timing(0, 10, 0.1, settled, "read"), Timing(0, 1, 1.0, True, "read")
    assert progress.proven_pace([bad] * (needed - 1)) == 1
    assert progress.proven_pace([bad] * needed) == 0.1
    assert progress.proven_pace([bad, bad, good]) == 1


def test_copies_that_lose_use_up_the_allowance_and_work_restores_it():
    allowance = policy.Allowance()
    allowance.earn(0, useful=0)
    assert allowance.covers(committed=0, elapsed=1, overdraft=0)
    allowance.waste(3)
    assert not allowance.covers(committed=0, elapsed=1, overdraft=0)
    assert allowance.covers(committed=0, elapsed=4 / tuning.WASTE_SHARE, overdraft=0)
    allowance.earn(1, useful=4 / tuning.WASTE_SHARE)
    assert allowance.covers(committed=0, elapsed=1, overdraft=0)


def test_a_burst_of_cpu_time_is_not_taken_for_what_a_kind_of_work_needs():
    peers = PeerRates()
    for rate, usual in (0.3, 0.0), (0.01, 0.01), (0.01, 0.01), (0.9, 0.01), (0.8, 0.01):
        peers.record(0.0, "read", "a", rate)
        assert peers.usual(0.0, "read") == usual
    for rate, pulses in (0.8, 6), (0.1, 2):  # a fall counts sooner than a rise
        for _ in range(pulses):
            peers.record(0.0, "read", "a", rate)
        assert peers.usual(0.0, "read") == rate


def test_evidence_expires_once_and_lasts_longer_after_a_relapse():
    profiles, states = Profiles(), []
    for worker in "ab":
        profiles.add(0.0, worker, worker)
    for now in range(14):
        for _ in range(2 * (now in (0, 6))):
            profiles.record_timing("a", progress.Timing(now - 0.1, now, 0.0, True, "read"))
        profiles.review(now, 0.1)
        states.append(profiles.state("a")[0])
    assert "".join(states) == "fffhhhffffffhh"


def share_found_slow(speed, spread, attempts):
    rng, quick = random.Random(0), math.exp(-0.675 * spread)
    workers = ([quick * speed / rng.lognormvariate(0, spread) for _ in range(attempts)] for _ in range(1000))
    return sum(progress.steady_pace(paces) < 1 for paces in workers) / 1000


def test_three_attempts_that_agree_show_a_steady_pace():
    assert progress.steady_pace([0.5] * 2) == progress.steady_pace([0.7] * 3) == 1
    assert progress.steady_pace([0.5] * 3) == progress.steady_pace([1] * 7 + [0.5] * 3) == pytest.approx(0.5)
    assert progress.steady_pace([0.5] * 7 + [1] * 3) == 1


def test_half_speed_shows_in_tasks_that_differ_by_nature():
    assert share_found_slow(0.5, spread=0.3, attempts=tuning.PACES) > 0.9


@pytest.mark.parametrize("spread", [0.1, 0.3, 1, 2])
@pytest.mark.parametrize("attempts", [3, 5, tuning.PACES])
def test_tasks_that_differ_by_nature_seldom_make_a_worker_look_slow(spread, attempts):
    assert share_found_slow(1, spread, attempts) < 0.025
