"""The simulator against what can be worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dask_ccam._products.scheduler.redundancy import DECODE_SPEEDUP
from dask_ccam._simulation.faults import WORKER_TTL, FaultSchedule
from dask_ccam._simulation.remedies import SpeculationRemedy
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.strategies import Strategy, planned_groups
from dask_ccam._simulation.study import simulate

FREE = Scenario(
    workers=16, grid=(3, 2), block_seconds=1, jitter=0, probability=0,
    chunk_bytes=1e6, block_bytes=1e6, bandwidth=math.inf, combine_rate=math.inf,
)  # fmt: skip
JOBS = 3000


def run(strategy, jobs=1, **changes):
    return simulate(replace(FREE, **changes), {"": strategy}, jobs).outcomes[""]


def harmonic(n, power=1):
    return sum(i**-power for i in range(1, n + 1))


def assert_kth_of_n(seconds, k, n, scale):
    """The k-th of n times 1 + Exp(scale) is 1 plus a sum of exponentials with the means scale / i."""
    mean = 1 + scale * (harmonic(n) - harmonic(n - k))
    deviation = scale * math.sqrt(harmonic(n, 2) - harmonic(n - k, 2))
    assert np.mean(seconds) == pytest.approx(mean, abs=4 * deviation / math.sqrt(len(seconds)))
    assert np.std(seconds) == pytest.approx(deviation, rel=0.1)


@pytest.mark.parametrize("parities", [0, 1, 2, 6])
def test_a_group_ends_with_the_kth_of_n_shifted_exponentials(parities):
    assert [group.k for group in planned_groups(FREE)] == [6]
    assert_kth_of_n(run(Strategy(parities), JOBS, jitter=0.5).seconds, 6, 6 + parities, 0.5)


def test_replication_ends_with_the_last_of_k_minima():
    assert_kth_of_n(run(Strategy(copies=1), JOBS, jitter=0.5).seconds, 6, 6, 0.25)


def test_the_99th_percentile_of_the_last_of_k():
    expected = 1 - 0.5 * math.log(1 - 0.99 ** (1 / 6))
    assert run(Strategy(), JOBS, jitter=0.5).summary()["p99"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("parities", [0, 2])
def test_a_group_is_late_when_more_workers_straggle_than_it_has_parities(parities):
    n, p = 6 + parities, 0.2
    late = 1 - sum(math.comb(n, x) * p**x * (1 - p) ** (n - x) for x in range(parities + 1))
    seconds = np.array(run(Strategy(parities), JOBS, probability=p).seconds)
    assert set(seconds.round(9)) == {1, 10}
    assert np.mean(seconds > 2) == pytest.approx(late, abs=0.03)


def test_blocks_beyond_the_workers_run_in_waves():
    outcome = run(Strategy(), workers=4, grid=(5, 2), overhead=0.5)
    assert outcome.seconds == [3.5]
    assert (outcome.worker_seconds, outcome.summary()["useful_share"]) == (10, 1)


@pytest.mark.parametrize("strategy, cost", [(Strategy(copies=1), 12), (Strategy(2), 8)])
def test_redundant_work_is_paid_for_and_not_useful(strategy, cost):
    summary = run(strategy).summary()
    assert summary["worker_seconds"] == cost
    assert summary["useful_share"] == pytest.approx(6 / cost)


def test_each_task_pays_the_latency():
    assert run(Strategy(), workers=3, latency=0.25).seconds == [2.5]


def test_transfers_are_charged():
    # The one block runs where one of its two chunks is.
    assert run(Strategy(), grid=(1, 1), bandwidth=4e6).seconds == [1.25]
    assert run(Strategy(), grid=(1, 1), bandwidth=4e6, workers=1).seconds == [1]


def test_a_sender_serves_one_reader_at_a_time_and_may_pay_with_its_cpu():
    options = {"grid": (4, 1), "bandwidth": 4e6}
    assert run(Strategy(), **options).seconds == [2]
    assert (
        run(Strategy(), **options, workers=2, sending_load=1).seconds
        > run(Strategy(), **options, workers=2).seconds
    )


def test_encoding_and_decoding_are_charged():
    outcome = run(Strategy(1), stragglers=1, block_bytes=2e6, combine_rate=1e8)
    encoding, decoding = 5 * 1e6 / 1e8, 6 * 2e6 / 1e8 / DECODE_SPEEDUP
    assert outcome.seconds == [pytest.approx(encoding + 1 + decoding)]
    assert outcome.decoded_blocks == 1


def test_a_decode_must_fetch_the_other_blocks():
    outcome = run(Strategy(1), stragglers=1, chunk_bytes=1e-6, bandwidth=1e7)
    assert outcome.seconds == [pytest.approx(1 + 5 * 0.1)]


@pytest.mark.parametrize(
    "quantile, multiplier, stragglers, expected",
    [(0.9, 3, 1, 4), (0.9, 3, 2, 10), (0.75, 1.5, 2, 2.5), (0.75, 1.5, 4, 10)],
)
def test_speculation_waits_for_its_quantile_and_its_multiple(quantile, multiplier, stragglers, expected):
    strategy = Strategy(remedy=SpeculationRemedy(quantile, multiplier))
    [seconds] = run(strategy, grid=(5, 2), stragglers=stragglers).seconds
    assert expected <= seconds + 1e-9 <= expected + 0.1


def test_a_frozen_worker_holds_plain_dask_up_until_it_is_given_up():
    assert run(Strategy(), stragglers=1, fault="freeze", onset=0.5).seconds == [WORKER_TTL + 1]


def test_a_slowdown_applies_from_its_onset_and_a_slow_link_only_to_sending():
    slow = FaultSchedule(replace(FREE, stragglers=1, onset=0.5), "")
    assert (slow.finish(0, 0, 0.4), slow.finish(0, 0, 1), slow.finish(1, 0, 1)) == (0.4, 5.5, 1)
    link = FaultSchedule(replace(FREE, stragglers=1, fault="link"), "")
    assert (link.finish(0, 0, 1), link.finish(0, 0, 1, sending=True)) == (1, 10)


def test_spells_average_out_and_do_not_depend_on_who_asks_first():
    scenario = replace(FREE, probability=0.25, spell=0.1)
    faults, other = FaultSchedule(scenario, "a"), FaultSchedule(scenario, "a")
    other.finish(5, 0, 3)
    assert faults.finish(0, 0, 500) == other.finish(0, 0, 500) == pytest.approx(500 / 0.775, rel=0.03)
