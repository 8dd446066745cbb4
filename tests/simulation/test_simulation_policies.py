"""The library's policies steer the simulation. Nothing here depends on how they are tuned."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam import _tuning as tuning
from dask_ccam._products.scheduler import redundancy
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._scheduler.rescue import policy as rescue
from dask_ccam._simulation import strategies
from dask_ccam._simulation.remedies import RescueRemedy, detection_seconds
from dask_ccam._simulation.scenario import Scenario, default_grid
from dask_ccam._simulation.study import default_jobs, run_job, simulate

STANDARD = strategies.standard_strategies()
SMALL = Scenario(
    workers=10, grid=(3, 2), block_seconds=20, jitter=0, stragglers=1, chunk_bytes=1e6, block_bytes=1e6
)


def run(name, jobs=1, **changes):
    return simulate(replace(SMALL, **changes), {name: STANDARD[name]}, jobs).outcomes[name]


@pytest.mark.parametrize(
    "fault", [{"fault": "slow"}, {"fault": "freeze"}, {"fault": "link", "slowdown": 1e4, "chunk_bytes": 5e7}]
)
@pytest.mark.parametrize("name", ["rescue", "fixed", "adaptive"])
def test_the_library_gets_past_every_fault(name, fault):
    assert run(name, **fault).seconds[0] < 3 * SMALL.block_seconds < run("uncoded", **fault).seconds[0]


def test_a_calm_job_is_not_rescued():
    assert run("rescue", stragglers=0).worker_seconds == run("uncoded", stragglers=0).worker_seconds


def test_the_rescue_policy_decides_on_second_copies(monkeypatch):
    monkeypatch.setattr(rescue, "overdue", lambda *args, **kwargs: False)
    monkeypatch.setattr(rescue, "worth_rescuing", lambda *args, **kwargs: False)
    assert run("rescue").seconds == run("uncoded").seconds
    monkeypatch.setattr(rescue, "worth_rescuing", lambda *args, **kwargs: True)
    assert run("rescue").seconds[0] == pytest.approx(detection_seconds(SMALL) + 20, abs=0.2)


@pytest.mark.parametrize(
    "fault, module, name, never",
    [
        ({"fault": "slow"}, tuning, "SLOW_BELOW", 0.0),
        ({"fault": "freeze"}, tuning, "MISSED_PULSES", 1e6),
        ({"fault": "link", "slowdown": 1e4, "chunk_bytes": 5e7}, tuning, "SLOW_UNFINISHED_LINK", 0.0),
    ],
)
def test_the_profiles_decide_who_is_a_straggler(monkeypatch, fault, module, name, never):
    monkeypatch.setattr(rescue, "overdue", lambda *args, **kwargs: False)
    waiting = run("uncoded", **fault).seconds[0]
    assert run("rescue", **fault).seconds[0] < waiting / 3
    monkeypatch.setattr(module, name, never)
    assert run("rescue", **fault).seconds[0] == waiting


def last_verdicts(copies=False, **changes):
    scenario = replace(SMALL, **changes)
    groups, estimate = strategies.planned_groups(scenario), strategies.StragglerEstimate(0, 0.5)
    job = run_job(scenario, groups, strategies.Strategy(remedy=RescueRemedy(copies)), estimate, "")
    return {worker: monitor.profile.state for worker, monitor in job.detector.monitors.items()}


def test_slowness_shows_only_in_work_and_only_beside_faster_peers():
    assert last_verdicts(grid=(1, 1), stragglers=3)[2] == "healthy"  # it holds no input, and gets no task
    # With copies, because without them the job ends only after the thaw.
    assert last_verdicts(copies=True, grid=(1, 1), stragglers=3, fault="freeze")[2] == "unresponsive"
    assert set(last_verdicts(stragglers=2).values()) == {"slow"}
    assert set(last_verdicts(stragglers=9).values()) == {"healthy"}


def test_a_late_fault_is_noticed_as_soon_as_an_early_one():
    assert run("rescue", onset=10).seconds[0] == pytest.approx(10 + detection_seconds(SMALL) + 20, abs=0.7)


def test_what_parity_covers_gets_no_second_copy(monkeypatch):
    covered = run("fixed", onset=5)
    assert covered.decoded_blocks == 1
    monkeypatch.setattr("dask_ccam._scheduler.race.policy.parity_covers", lambda *args, **kwargs: False)
    assert run("fixed", onset=5).worker_seconds > covered.worker_seconds + 1


def test_the_placement_policy_decides_where_tasks_run(monkeypatch):
    options = {"grid": (1, 1), "stragglers": 0, "bandwidth": 1e6}
    assert run("uncoded", **options).seconds == [21]
    monkeypatch.setattr(placement, "choose", lambda candidates, _: max(candidates, key=lambda c: c.transfer))
    assert run("uncoded", **options).seconds == [22]


def test_adaptive_coding_follows_the_policy_and_teaches_it_the_weather(monkeypatch):
    chances = []

    def choose(situation):
        chances.append(situation.chance)
        return redundancy.Choice(3, "")

    monkeypatch.setattr(strategies, "choose_redundancy", choose)
    assert run("adaptive", jobs=20, stragglers=0).parities == 3
    assert chances[-1] < chances[0]
    run("adaptive", jobs=20)
    assert chances[-1] == pytest.approx(1 / 6, rel=0.5)


def test_an_input_that_cannot_be_made_again_holds_rescue_up():
    assert run("rescue", fault="freeze", load_seconds=None).seconds[0] > 300


def test_larger_clusters_are_no_quicker_to_notice():
    assert detection_seconds(replace(SMALL, workers=10_000)) >= detection_seconds(SMALL) > 0


def test_a_seed_decides_the_result_whatever_else_is_simulated():
    scenario = Scenario(spell=0.5)
    alone = simulate(scenario, {"adaptive": STANDARD["adaptive"]}, 3, seed=1).outcomes["adaptive"]
    assert alone == simulate(scenario, STANDARD, 3, seed=1).outcomes["adaptive"]
    assert alone != simulate(scenario, STANDARD, 3, seed=2).outcomes["adaptive"]


@pytest.mark.parametrize("workers", [1, 2, 3, 8, 50, 97, 1000, 100_000])
def test_the_default_product_fits_the_cluster(workers):
    scenario = Scenario(workers=workers, grid=default_grid(workers))
    assert workers // 2 <= scenario.blocks <= math.ceil(0.8 * workers)
    assert 1 <= default_jobs(scenario) <= 100_000 / workers


@st.composite
def scenarios(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    spell = one_of(None, 0.3, 2.0)
    return Scenario(
        workers=draw(st.integers(1, 20)),
        grid=(draw(st.integers(1, 6)), draw(st.integers(1, 4))),
        block_seconds=one_of(0.05, 2.0),
        jitter=one_of(0, 0.05, 3),
        bandwidth=one_of(2e7, 1e9),
        load_seconds=one_of(None, 0, 0.2, 5),
        latency=one_of(0, 0.1),
        sending_load=one_of(0, 1),
        probability=one_of(0, 0.1, 0.6, 0.9 if spell else 1),
        fault=one_of("slow", "freeze", "link"),
        slowdown=one_of(1, 2, 10, 100),
        onset=one_of(0, 1, 2.2),
        spell=spell,
    )


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(scenarios(), st.integers(0, 3), st.booleans())
def test_every_job_ends_with_its_books_balanced(scenario, parities, rescuing):
    groups = strategies.planned_groups(scenario)
    for strategy in strategies.standard_strategies(parities, rescuing).values():
        job = run_job(scenario, groups, strategy, strategies.StragglerEstimate(0.1, 0.5), "")
        cluster, least = job.cluster, scenario.blocks * scenario.block_seconds
        assert job.decoded + len(job.durations) == scenario.blocks
        assert not cluster.running and not any(cluster.readers.values())
        assert least - 1e-6 <= job.useful_seconds <= cluster.busy_seconds + 1e-6
        assert cluster.busy_seconds <= scenario.workers * cluster.now + 1e-6
