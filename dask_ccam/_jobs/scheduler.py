"""Open an account for each graph that is looked after, and tell of what no other part can see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, time
from dask_ccam._jobs.naming import is_plumbing, job_name
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.rescue.waits import Wait, Waits
from dask_ccam._scheduler.tasks import Submission
from dask_ccam._views.wording import short_key

_REMEDIES = (
    "rescued_tasks",
    "decoded_blocks",
    "rebuilt_chunks",
    "moved_shuffle_shares",
    "restarted_shuffles",
)
_NO_REMEDY = "see to that worker; dask_ccam.report() shows where the task stands"


@dataclass(eq=False)
class Jobs(Part, Extension):
    """The core counts a job's tasks, and each part enters its own deeds."""

    waits: Waits

    def __post_init__(self) -> None:
        self._culprits: dict[JobAccount, set[str]] = {}  # the stuck workers that a job has got past
        self._warned: set[int] = set()
        self._reviewed = monotonic()

    def open_account(self, submission: Submission, submitted: Sequence[TaskState]) -> None:
        result = next((ts for ts in submitted if ts.who_wants and ts.state != "memory"), None)
        if result is None:
            return
        name = job_name(result.prefix.name) if len(submitted) == 1 else self._name(result, submitted)
        submission.job = self.history.job(name, submission.client, submission.blocks)

    def _name(self, result: TaskState, submitted: Sequence[TaskState]) -> str:
        while is_plumbing(result.prefix.name) and result.dependencies:
            result = max(result.dependencies, key=lambda ts: ts.priority or ())
        kinds = {ts.prefix: ts for ts in submitted if ts.state != "memory" and ts.run_spec is not None}
        others = islice(kinds.values(), tuning.SHORTLIST) if len(kinds) > 1 else ()
        return job_name(result.prefix.name, next(filter(None, map(self.hazards.function_of, others)), ""))

    def tick(self) -> None:
        now = monotonic()
        if (elapsed := now - self._reviewed) >= tuning.SLOW_TICK / 2:
            self._reviewed = now
            self._estimate_what_is_spared(elapsed)
            for ts, wait in self.waits.items():
                self._warn_if_long(ts, wait)

    def _estimate_what_is_spared(self, elapsed: float) -> None:
        """Plain Dask would wait for as long as such a worker stays stuck, or until it gave that up."""
        stuck = {
            worker
            for worker, profile in self.profiles.workers.items()
            if profile.state in ("unresponsive", "paused") or self.agents.states[worker].lost
        }
        for job in self.history.jobs.values() if stuck else ():
            is_recent = (job.progress.finished or time()) > time() - 2 * tuning.SLOW_TICK
            if is_recent and any(map(job.totals.get, _REMEDIES)):
                self._culprits.setdefault(job, set()).update(stuck)
        self._culprits = {
            job: left
            for job, culprits in self._culprits.items()
            if (left := culprits & stuck) and job.id in self.history.jobs
        }
        if self._culprits:
            self.history.count_for(self._culprits, "avoided_seconds", elapsed)

    def _warn_if_long(self, ts: TaskState, wait: Wait) -> None:
        job = self.job_of(ts)
        if (
            time() < wait.since + tuning.LONGEST_WAIT
            or wait.is_ending
            or not job.client
            or job.id in self._warned
        ):
            return
        self._warned = self._warned & self.history.jobs.keys() | {job.id}
        self.adapter.warn_client(
            job.client,
            f"The job {job.name} has waited for {tuning.LONGEST_WAIT:g} s on {short_key(str(ts.key))}, "
            f"on worker {wait.worker.name}. It is not rescued: {wait.reason}. "
            f"Remedy: {wait.hazard.remedy or _NO_REMEDY}.",
        )

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        for ts in ws.processing:
            record = self.tasks.active.get(ts)
            started = record and not record.side and record.attempt and record.attempt.state == "free"
            if started and (hazard := self.hazards.of(ts)) and hazard.kind in ("write", "effects"):
                message = f"{ts.key} had started there, and runs again"
                self.history.note(ws.address, message, self.tasks.job_of(ts), lasting=True)
        return []

    def clear(self) -> None:
        self._culprits.clear()
        for job in self.history.jobs.values():
            job.progress.cut_off()


def extension(plugin: StragglerPlugin) -> list[Extension]:
    return [Jobs(*plugin.basics, plugin.waits)]
