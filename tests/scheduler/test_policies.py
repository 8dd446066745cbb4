"""The decisions, without a cluster."""

from dataclasses import replace

import pytest

from dask_ccam import _tuning as tuning
from dask_ccam._products.scheduler import grouping, redundancy, streaming
from dask_ccam._products.scheduler.redundancy import Situation, choose_redundancy
from dask_ccam._scheduler.health.durations import Work
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.health.links import Links, Transfer, idle_seconds
from dask_ccam._scheduler.health.profiles import Profile, Profiles
from dask_ccam._scheduler.health.speed import ANY_WORK, Effort
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._scheduler.placement.policy import Candidate
from dask_ccam._scheduler.rescue import policy as rescue

INTERVAL = 0.1


class Clock:
    """Four workers that report CPU rates once an interval. None is silence."""

    def __init__(self, patience=None):
        self.now, self.profiles = 0.0, Profiles(patience)
        for name in "abcd":
            self.profiles.add(0.0, name, name)

    def run(self, seconds, kinds="mmmm", **rates):
        for _ in range(round(seconds / INTERVAL)):
            self.now += INTERVAL
            for name, kind in zip("abcd", kinds):
                if (rate := rates.get(name, 1.0)) is not None:
                    self.profiles.hear(self.now, name)
                    self.profiles.record_effort(name, Effort(self.now, INTERVAL, rate * INTERVAL, 1.0, kind))
            self.profiles.review(self.now, INTERVAL)
        return {
            name: profile.state
            for name, profile in self.profiles.workers.items()
            if profile.state != "healthy"
        }


def test_a_frozen_worker_is_suspected_within_a_second_and_taken_back():
    clock = Clock()
    assert clock.run(0.2, a=None) == {}
    assert clock.run(0.8, a=None) == {"a": "unresponsive"}
    assert clock.run(0.1) == {}


def test_tasks_that_wait_accuse_nobody_when_the_peers_have_a_burst_of_other_work():
    clock = Clock()
    for _ in range(3):
        clock.run(1.7, kinds="rrrr", a=0.01, b=0.01, c=0.01, d=0.01)
        assert clock.run(0.8, kinds="rrrr", a=0.01, b=0.15, c=0.15, d=0.15) == {}
        assert clock.profiles.workers["a"].speed == 1


def test_a_slow_worker_is_suspected_before_it_finishes_a_task_and_taken_back():
    clock = Clock()
    assert clock.run(0.5, a=0.1) == {"a": "slow"}
    assert clock.profiles.workers["a"].speed == pytest.approx(0.1)
    assert clock.run(0.6) == {}


def test_a_probe_waits_for_a_slow_workers_readers_but_not_until_its_record_expires():
    clock = Clock()
    clock.run(0.5, a=0.1)
    profile = clock.profiles.workers["a"]
    assert profile.probe_due(clock.now, holds_up_readers=False)
    assert not profile.probe_due(clock.now + 1, holds_up_readers=True)
    assert profile.probe_due(
        clock.now + tuning.EVIDENCE_LIFE - tuning.LISTEN_AGAIN - 0.5, holds_up_readers=True
    )


def test_one_probe_is_enough_to_take_a_worker_back():
    clock = Clock()
    assert clock.run(1.0, a=0.02) == {"a": "slow"}
    whole_pulses = int(tuning.PROBE_SECONDS / INTERVAL) - 1
    assert clock.run(whole_pulses * INTERVAL) == {}


def test_half_speed_is_noted_but_is_no_fault():
    clock = Clock()
    assert clock.run(1.0, a=0.5) == {}
    assert clock.profiles.workers["a"].speed == pytest.approx(0.5)


def test_a_cluster_that_is_slow_or_silent_all_over_has_no_straggler():
    clock = Clock()
    clock.run(2.0)
    for _ in range(20):
        assert clock.run(0.1, a=0.1, b=0.1, c=0.1, d=0.1) == {}
    assert clock.run(3.0, a=None, b=None, c=None, d=None) == {}


def test_waiting_for_io_is_not_being_slow():
    assert Clock().run(2.0, kinds=["read", "m", "m", "m"], a=0.01) == {}
    assert Clock().run(2.0, kinds=["read", "read", "read", "m"], a=0.001, b=0.02, c=0.02) == {}


def test_a_stalled_process_is_slow_whatever_it_runs():
    assert Clock().run(0.5, kinds=[ANY_WORK, "m", "m", "m"], a=0.05) == {"a": "slow"}


@pytest.mark.parametrize(("chosen", "seconds"), [(5.0, 5.0), (0.5, 0.5), (0.01, 0.35)])
def test_an_operators_patience_holds_down_to_a_few_pulses(chosen, seconds):
    clock = Clock(chosen)
    clock.run(1.0)
    clock.run(0.8, b=None)
    clock.profiles.hear(clock.now, "b", cpu_rate=1.0)
    assert clock.run(seconds - 0.1, a=None) == {}
    assert clock.run(0.2, a=None) == {"a": "unresponsive"}


def test_patience_grows_where_busy_workers_answer_late():
    clock = Clock()
    clock.run(1.0)
    clock.run(0.7, b=None)
    clock.profiles.hear(clock.now, "b", cpu_rate=1.0)
    assert clock.run(0.7, a=None) == {}
    assert clock.run(0.4, a=None) == {"a": "unresponsive"}


def test_skewed_sizes_are_not_slowness_but_low_throughput_is():
    clock = Clock()
    for _ in range(2):
        for name, flops, seconds in [("b", 1, 0.1), ("c", 1, 0.1), ("a", 50, 5.0), ("d", 1, 1.0)]:
            clock.profiles.record_work(clock.now, name, Work("product", flops, counted=True), seconds)
    assert clock.run(0.1) == {"d": "slow"}


def links_after(*transfers):
    links = Links()
    for pair in ["bc", "cd", "db"]:
        links.record(0.0, tuple(pair), 1e8, 0.1, 0.0, True)
    links.review(0.0)
    for pair, waited in transfers:
        links.record(10.0, tuple(pair), 1e7, 2.0, waited, False)
    links.review(10.0)
    return set(links.slow)


def test_slow_transfers_are_blamed_on_the_end_that_they_share():
    assert links_after(("ab", 2.0), ("ac", 2.0)) == {"a"}
    assert links_after(("ba", 2.0), ("ca", 2.0)) == {"a"}


def test_a_transfer_that_is_still_running_gets_less_benefit_of_the_doubt():
    assert Transfer(0.0, bandwidth=2e8, waited=1.0, finished=False).is_slow(typical=1e9)
    assert not Transfer(0.0, bandwidth=2e8, waited=1.0, finished=True).is_slow(typical=1e9)


def test_a_busy_receiver_blames_no_link():
    assert links_after(("ab", 0.1)) == set()


@pytest.mark.parametrize(
    ("lags", "blamable"),
    [
        ([0, 0, 0.04, 0, 0, 0, 0.04, 0], True),
        ([0.04] * 8, False),
        ([0, 0, 0, 0, 0, 0.2, 0, 0], False),
    ],
    ids=["now and then", "throughout", "one long stall"],
)
def test_only_a_sender_whose_loop_is_really_behind_excuses_its_link(lags, blamable):
    now, profile = 100.0, Profile("a", heard=100.0)
    for lag in lags:
        profile.heard = now = now + INTERVAL + lag
        if lag:
            profile.record_stall(now, INTERVAL + lag, lag)
    assert (profile.responsive_for(now) >= tuning.LINK_WAIT) == blamable


def test_reading_a_trickle_counts_as_waiting_but_computing_does_not():
    assert idle_seconds(1.0, wall=0.1, load=0.3) == pytest.approx(1.1)
    assert 1.0 < idle_seconds(1.0, wall=0.1, load=0.6) < 1.1
    assert idle_seconds(1.0, wall=0.1, load=1.0) == 0


def test_a_half_as_fast_worker_gets_less_work_but_some():
    workers = [Candidate("fast"), Candidate("half", speed=0.5)]
    for _ in range(30):
        placement.choose(workers, 1.0).backlog += 1.0
    assert [worker.backlog for worker in workers] == [20, 10]


@pytest.mark.parametrize(
    "worse", [{"sidelined": True}, {"siblings": 1}, {"host_siblings": 1}, {"transfer": 2.0}, {"backlog": 2.0}]
)
def test_placement_avoids(worse):
    assert (
        placement.choose([Candidate("worse", **worse), Candidate("better", backlog=1.0)], 1.0).address
        == "better"
    )


def test_a_short_copy_overtakes_a_blocked_queue_but_a_long_one_pays_for_the_delay():
    assert placement.net_backlog(backlog=2.5, overtaken=2.0, seconds=0.1) == pytest.approx(0.6)
    assert placement.net_backlog(backlog=2.5, overtaken=2.0, seconds=3.0) == 2.5


def test_a_move_must_gain_clearly_and_more_so_to_join_a_sibling():
    assert not placement.worth_moving(Candidate("a", backlog=0.1), Candidate("b"), 1.0)
    assert placement.worth_moving(Candidate("a", backlog=1.0), Candidate("b"), 1.0)
    assert not placement.worth_moving(Candidate("a", backlog=1.0), Candidate("b", siblings=1), 1.0)
    assert placement.worth_moving(Candidate("a", backlog=9.0), Candidate("b", siblings=1), 1.0)
    assert not placement.worth_moving(Candidate("a", backlog=9.0), Candidate("b", sidelined=True), 1.0)


def test_rescue_begins_once_waiting_has_cost_more_than_redoing():
    assert not rescue.worth_rescuing(1.0, None, redo=600.0, idle_thread=True)
    assert rescue.worth_rescuing(100.0, None, redo=600.0, idle_thread=True)
    assert not rescue.worth_rescuing(100.0, None, redo=600.0, idle_thread=False)
    assert rescue.worth_rescuing(0.3, 9.0, redo=1.0, idle_thread=False)
    assert not rescue.worth_rescuing(0.3, 0.2, redo=1.0, idle_thread=True)
    assert not rescue.overdue(1e6, None)


def test_a_block_is_late_behind_its_peers_or_on_a_quiet_worker():
    assert not rescue.behind_in_a_storm(elapsed=1.2, usual=1.0, silent_pulses=1.0)
    assert not rescue.behind_in_a_storm(elapsed=100.0, usual=None, silent_pulses=1.0)
    assert rescue.behind_in_a_storm(elapsed=1.5, usual=1.0, silent_pulses=1.0)
    assert rescue.behind_in_a_storm(elapsed=0.1, usual=None, silent_pulses=2.0)


HEAVY = Situation(
    rows=3, columns=2, block_seconds=60.0, input_bytes=1e8, block_bytes=5e7, bandwidth=1e9,
    threads=12, other_tasks=6, chance=0.005,
)  # fmt: skip


def parities(**changes):
    choice = choose_redundancy(replace(HEAVY, **changes))
    assert choice.reason
    return choice.parities


def test_auto_adds_parity_on_idle_threads_only():
    assert parities() == 1
    assert parities(other_tasks=1600) == parities(threads=6) == 0


def test_auto_adds_none_where_it_cannot_pay():
    assert parities(block_seconds=0.05, chance=0.3) == 0
    assert parities(block_seconds=0.001, input_bytes=1e3, block_bytes=1e3) == 0


def test_auto_adds_more_in_bad_weather_and_for_irreplaceable_inputs():
    assert parities(chance=0.15) > parities()
    assert parities(recomputable=False, chance=0.02) > parities(chance=0.02)


def test_auto_leaves_early_faults_to_rescue():
    assert parities(chance=0.15, progress=0.0) == 0 < parities(chance=0.15, progress=0.8)


def test_the_weather_tells_how_late_faults_strike():
    early, late = StragglerRate(), StragglerRate()
    for _ in range(10):
        early.record(0.0, hit=True, progress=-3.0)
        late.record(0.0, hit=True, progress=0.9)
        late.record(0.0, hit=False)
    assert 0 < early.progress(0.0) < 0.1
    assert 0.8 < late.progress(0.0) < 0.9
    assert late.progress(3600.0) == pytest.approx(redundancy.PRIOR_PROGRESS)


def test_bad_weather_is_forgotten_with_calm_blocks_and_with_time():
    weather = StragglerRate()
    for block in range(30):
        weather.record(0.0, hit=block % 5 == 0)
    assert weather.chance(0.0) > 0.1
    assert weather.chance(3600.0) == pytest.approx(tuning.PRIOR_CHANCE)
    for _ in range(200):
        weather.record(1.0, hit=False)
    assert weather.chance(1.0) < 0.01


def test_groups_are_the_rectangles_that_a_slice_leaves():
    assert grouping.rectangles([(0, 0), (0, 1), (1, 0), (1, 1)], (2, 2)) == [
        [[(0, 0), (0, 1)], [(1, 0), (1, 1)]]
    ]
    assert grouping.rectangles([(0, 0), (1, 1)], (2, 2)) == [[[(0, 0)]], [[(1, 1)]]]
    assert grouping.rectangles([(1, 0), (2, 0)], (2, 2)) == [[[(1, 0)]], [[(2, 0)]]]
    assert grouping.rectangles([(0, 0, 0), (1, 0, 0)], (2, 2)) == [[[(0, 0, 0)]], [[(1, 0, 0)]]]


def test_the_sweep_keeps_the_smallest_of_the_three_matrices():
    assert streaming.sweep(height=100, width=100, inner=10_000) == "inner"
    assert streaming.sweep(height=10_000, width=100, inner=100) == "rows"
    assert streaming.sweep(height=100, width=10_000, inner=100) == "columns"


def test_only_many_waves_of_large_panels_are_streamed():
    assert streaming.worth_streaming(panels=100, panel_bytes=16e6, threads=4)
    assert not streaming.worth_streaming(panels=100, panel_bytes=16e6, threads=50)
    assert not streaming.worth_streaming(panels=100, panel_bytes=1e3, threads=4)


def test_a_cluster_wider_than_a_step_gets_enough_copies_to_keep_busy():
    assert streaming.copies(workers=4, panels_per_step=16) == 1
    assert streaming.copies(workers=40, panels_per_step=16) == 3


def test_transfers_weigh_less_as_a_streamed_product_ends():
    weights = [placement.transfer_weight(panels, threads=4, streamed=True) for panels in (100, 10, 4)]
    assert weights[0] > weights[1] > weights[2]
