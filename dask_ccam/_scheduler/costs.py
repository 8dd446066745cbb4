"""How long tasks, transfers and recomputation should take on a typical worker."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import UNFINISHED, SchedulerAdapter
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.policy import SHUFFLE, Hazard
from dask_ccam._scheduler.health.durations import Estimate, Work
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.tasks import mark_of

_ERRED = Hazard("fixed", "it has failed")
_TOO_DEEP = Hazard("fixed", f"making it again takes over {tuning.MAX_LINEAGE} tasks")


def _among_all_jobs(mark: Mark) -> Work:
    return Work(
        (mark.role, mark.terms.dtype.char, int(math.log(mark.flops + 1, 4))), mark.flops, counted=True
    )


def _within_its_job(mark: Mark) -> Work:
    return Work((mark.terms.token, mark.role), mark.flops, counted=mark.flops > 0)


def _work(ts: TaskState, mark: Mark | None) -> Work:
    if mark:
        return _within_its_job(mark)
    return Work(ts.group.name, sum([dep.nbytes for dep in ts.dependencies]) if ts.dependencies else 0)


class Costs:
    """Estimates, learned from the tasks and transfers that have finished."""

    def __init__(self, adapter: SchedulerAdapter, profiles: Profiles, hazards: Hazards) -> None:
        self._hazards = hazards
        self._adapter = adapter
        self._profiles = profiles

    def work(self, ts: TaskState) -> Work:
        return _work(ts, mark_of(ts))

    def estimate(self, ts: TaskState) -> Estimate | None:
        """None until one of the task's like has finished."""
        return self._profiles.durations.estimate(self.work(ts))

    def learn(self, ts: TaskState, mark: Mark | None, worker: str, seconds: float, own_fault: bool) -> None:
        profile = self._profiles.workers[worker]
        self._profiles.record_work(monotonic(), worker, _work(ts, mark), seconds, own_fault)
        if mark and mark.flops > 0 and seconds > tuning.LATENCY and profile.state == "healthy":
            self._profiles.durations.record(_among_all_jobs(mark), seconds * profile.speed)

    def mark_seconds(self, mark: Mark) -> float:
        works = (_within_its_job(mark), _among_all_jobs(mark)) if mark.flops > 0 else ()
        estimate = next(filter(None, map(self._profiles.durations.estimate, works)), None)
        return tuning.LATENCY + (estimate.usual if estimate else mark.flops / tuning.FIRST_GUESS_FLOPS)

    def seconds(self, ts: TaskState) -> float:
        return self.marked_seconds(ts, mark_of(ts))

    def marked_seconds(self, ts: TaskState, mark: Mark | None) -> float:
        """`seconds`, for a caller that has the task's mark at hand."""
        if mark:
            return self.mark_seconds(mark)
        usual = self._profiles.durations.usual(_work(ts, None))
        return self._adapter.usual_seconds(ts) if usual is None else usual

    @property
    def bandwidth(self) -> float:
        return self._profiles.links.achieved or self._adapter.scheduler.bandwidth

    def link(self, ws: WorkerState) -> float:
        if slow := self._profiles.links.slow.get(ws.address):
            return slow.likely_bandwidth
        profile = self._profiles.workers.get(ws.address)
        return self.bandwidth * (profile.vigour if profile else 1.0)

    def fetch_seconds(self, dep: TaskState, link: float = math.inf) -> float:
        """To move a result from its best holder, over a `link` of so many bytes a second."""
        source = max((self.link(holder) for holder in dep.who_has or ()), default=self.bandwidth)
        return tuning.LATENCY + dep.get_nbytes() / min(source, link)

    def transfer_seconds(self, ts: TaskState, mark: Mark | None, ws: WorkerState) -> float:
        link = self.link(ws)
        seconds = sum(
            self.fetch_seconds(dep, link)
            for dep in ts.dependencies
            if ws not in (dep.who_has or ()) and dep not in self._adapter.awaited(ws)
        )
        return seconds + self.delivery_seconds(mark, ws)

    def delivery_seconds(self, mark: Mark | None, ws: WorkerState) -> float:
        """To get a task's result out again from behind a slow link."""
        if ws.address not in self._profiles.links.slow:
            return 0.0
        return (mark.nbytes if mark else tuning.UNKNOWN_RESULT_BYTES) / self.link(ws)

    def _must_run_again(self, ts: TaskState) -> bool:
        return not (self._adapter.available(ts) or ts.state in UNFINISHED or self._hazards.has_receipt(ts))

    def redo(
        self, tasks: Collection[TaskState], started: bool = True, through_shuffles: bool = False
    ) -> float | Hazard:
        """The seconds to compute these again without the sidelined workers, or why that must not be done.

        Tasks that have not `started` repeat no effect of their own. Going `through_shuffles` is for a caller
        that restarts them, and has no limit.
        """
        seconds, first = 0.0, set(tasks)
        seen, followed = set(first), set[TaskState]()
        for task in self.lineage(first, stop=lambda task: task not in followed):
            hazard = _ERRED if task.state == "erred" else self._hazards.of(task)
            excused = (task in first and not started) or (through_shuffles and hazard is SHUFFLE)
            if hazard and not excused:
                if task in first:
                    return hazard
                # What only a slow worker holds can still be fetched from it.
                if not any(self._profiles.answers(ws.address) for ws in task.who_has or ()):
                    return replace(hazard, reason=f"it needs {task.key} again, and {hazard.reason}")
                seconds += self.fetch_seconds(task)
                continue
            if len(seen) > tuning.MAX_LINEAGE and not through_shuffles:
                return _TOO_DEEP
            seconds += self.seconds(task)
            if not ((mark := mark_of(task)) and mark.decodable):
                followed.add(task)
                seen |= task.dependencies
        return seconds

    def lineage(
        self, tasks: Collection[TaskState], stop: Callable[[TaskState], bool] = lambda ts: False
    ) -> Iterator[TaskState]:
        """These tasks, and those that must run again before they can, but for the ancestors of a `stop`.

        A task is put to `stop` once the caller has dealt with it.
        """
        seen, pending = set(tasks), list(tasks)
        while pending:
            yield (task := pending.pop())
            for dep in () if stop(task) else task.dependencies - seen:
                seen.add(dep)
                if self._must_run_again(dep):
                    pending.append(dep)

    def is_reproducible(self, ts: TaskState) -> bool:
        """Whether making the result again takes only libraries' functions, which give the same as before."""
        return all(
            task.run_spec is not None
            and self._hazards.is_library(task)
            and self._hazards.of(task) is None
            and not self._hazards.identity(task).shuffles
            and not any(map(self._hazards.has_differed, task.dependencies))
            for task in self.lineage([ts])
        )

    def is_harmless_to_redo(self, tasks: Collection[TaskState], given: TaskState) -> bool:
        """Whether Dask may run these again as it would any task, unconfined, once it has the `given` one."""
        return all(
            task is given or (self._hazards.of(task) is None and not self._hazards.is_unproven(task))
            for task in self.lineage(tasks, stop=lambda task: task is given)
        )

    def redo_seconds(self, ts: TaskState) -> float | None:
        return None if isinstance(seconds := self.redo([ts]), Hazard) else seconds


def recomputable(ts: TaskState, limit: int = 20) -> bool:
    """Whether the nearest part of a task's lineage is free of scattered data."""
    pending = [ts]
    while pending and (limit := limit - 1):
        task = pending.pop()
        if task.run_spec is None or task.has_lost_dependencies:
            return False
        pending.extend(task.dependencies)
    return True
