"""What is true of the plugin's state between any two callbacks of the scheduler's event loop."""

from __future__ import annotations

from collections import Counter

from distributed.scheduler import Scheduler, TaskState

from dask_ccam._compat.holds import Hold
from dask_ccam._compat.scheduler import OWNER, UNFINISHED, SchedulerAdapter
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.rescue.copies import Copies
from dask_ccam._scheduler.tasks import TrackedTasks


def check_records(scheduler: Scheduler, tasks: TrackedTasks) -> None:
    unfinished = Counter(record.submission for record in tasks.active.values())
    for ts, record in tasks.records.items():
        assert scheduler.tasks.get(ts.key) is ts, f"{ts} is forgotten, but has a record"
        assert record.submission.unfinished == unfinished[record.submission], f"{ts}'s job is miscounted"
        if ts.state in UNFINISHED and (record.protected or record.side):
            assert ts in tasks.active, f"{ts} is not looked after"
        assert ts.state == "memory" or not record.receipt, f"{ts} has a receipt, but no result"
    for ts, record in tasks.active.items():
        assert tasks.records.get(ts) is record and ts.state in UNFINISHED, f"{ts} is still active"
    assert tasks.heavy == sum(record.heavy for record in tasks.active.values())


def check_attempts(scheduler: Scheduler, tasks: TrackedTasks, permits: Permits, placer: Placer) -> None:
    for ts, record in tasks.records.items():
        if attempt := record.attempt:
            assert ts.processing_on, f"{ts} still has {attempt}"
            assert attempt.state not in ("withdrawn", "cancelled"), f"{ts} waits for {attempt}"
            current = (attempt.worker, attempt.id) == (ts.processing_on.address, ts.run_id)
            assert current or ts not in tasks.active, f"{ts} has gone on from {attempt}"
            assert not (record.side and attempt.state == "asking"), f"the side task {ts} asks for a permit"
    for key, earlier in permits.earlier.items():
        assert earlier.attempt.state in ("withdrawn", "cancelled"), f"{key} has left {earlier.attempt}"
        assert earlier.attempt.worker in scheduler.workers, f"{earlier.attempt} has outlived its worker"
    for worker, load in placer.load.items():
        for ts in load:
            attempt = tasks.active[ts].attempt if ts in tasks.active else None
            assert attempt and attempt.worker == worker, f"{ts} is still booked on {worker}"


def check_holds(adapter: SchedulerAdapter, tasks: TrackedTasks, races: Races) -> None:
    holds = adapter.holds.reasons
    for ts, reason in holds.items():
        assert ts.state == "no-worker" and ts in tasks.active, f"{ts} still has {reason}"
        side = tasks.side(ts)
        assert (reason is Hold.PIN) == bool(side and side.pin), f"{ts} has {reason}"
        assert side or reason not in (Hold.DEADLY, Hold.HOME), f"the user's {ts} has {reason}"
        assert races.of(ts) or reason is not Hold.DECODE, f"{ts} waits for a race that is over"
    lacking = Counter(ts.group for ts in adapter.scheduler.unrunnable if ts not in holds)
    for group in adapter.scheduler.task_groups.values():
        assert group.states["no-worker"] == lacking[group], f"the dashboard miscounts {group}"


def check_side_tasks(scheduler: Scheduler, tasks: TrackedTasks, copies: Copies, races: Races) -> None:
    def is_wanted(ts: TaskState) -> bool:
        return bool((side := tasks.side(ts)) and side.wanted)

    for ts in scheduler.clients[OWNER].wants_what if OWNER in scheduler.clients else ():
        assert is_wanted(ts), f"{ts} is kept for nobody"
    for ts, youngest in copies.running.items():
        for copy in filter(None, (youngest, youngest.elder)):
            if task := scheduler.tasks.get(copy.key):
                target = None if copy.trial else ts.key
                assert is_wanted(task) and tasks.records[task].adopt_as == target, (
                    f"{task} is no copy of {ts}"
                )
    running = set(races)
    for ts, record in tasks.records.items():
        if race := races.of(ts):
            assert race in running and ts in race.members, f"{ts} works for a race that is over"
        if record.side:
            assert all(map(tasks.side, ts.dependents)), f"a task of the user's depends on {ts}"


def check_workers(adapter: SchedulerAdapter, agents: Agents, profiles: Profiles) -> None:
    workers = adapter.scheduler.workers
    assert set(workers) == agents.states.keys() == profiles.workers.keys(), "a worker came or went unseen"
    assert agents.failed <= agents.states.keys()
    for ws in adapter.sidelined:
        assert workers.get(ws.address) is ws, f"{ws} has left, but is sidelined"
