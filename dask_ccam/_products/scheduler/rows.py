"""What the report says of each recent product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._products.marks import ProductMark, ProductTerms
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import ProductRow, Snapshot
from dask_ccam._scheduler.accounts import TaskCount
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.observer import ending
from dask_ccam._scheduler.tasks import Note, TaskRecord, TrackedTasks

MAX_PRODUCTS = 50


@dataclass(eq=False)
class _Run:
    """The latest run of one product."""

    terms: ProductTerms
    reason: str
    parities: int = 0
    job: int = 0
    progress: TaskCount = field(default_factory=TaskCount)


_COUNTED = Note[TaskCount]()  # in which the task is pending


def label(terms: ProductTerms) -> str:
    return terms.title or f"product-{terms.token[:8]}"


class ProductRows(Extension):
    """The redundancy and the progress of the latest products."""

    def __init__(self, tasks: TrackedTasks) -> None:
        self._tasks = tasks
        self._runs: dict[str, _Run] = {}

    def _run(self, terms: ProductTerms) -> _Run:
        reason = terms.reason or ("as requested" if terms.redundancy == 0 else "no group has started")
        run = self._runs[terms.token] = self._runs.pop(terms.token, _Run(terms, reason))
        if len(self._runs) > MAX_PRODUCTS:
            del self._runs[next(iter(self._runs))]
        return run

    def choose(self, terms: ProductTerms, parities: int, reason: str) -> None:
        run = self._run(terms)
        run.parities, run.reason = parities, reason

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        for ts, mark in marked:
            if isinstance(mark, ProductMark) and ts.state in UNFINISHED:
                self._needed(ts, mark)

    def _needed(self, ts: TaskState, mark: ProductMark) -> None:
        record = self._tasks.record(ts)
        if _COUNTED not in record.notes:
            run = self._run(mark.terms)
            if not run.progress.pending:
                run.progress, run.job = TaskCount(), record.submission.job.id if record.submission.job else 0
            run.progress.add()
            record.notes[_COUNTED] = run.progress

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if not isinstance(record.mark, ProductMark) or record.side:
            return
        if finish == "waiting" and record.protected:
            self._needed(ts, record.mark)
        if (end := ending(ts, finish)) and (progress := record.notes.pop(_COUNTED, None)):
            progress.settle(end, essential=record.mark.final)

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["products"] += [
            ProductRow(
                name=label(run.terms), code=run.terms.code, requested=run.terms.redundancy,
                redundancy=run.parities, reason=run.reason, done=run.progress.done, total=run.progress.total,
                state=run.progress.state, started=run.progress.started, finished=run.progress.finished,
                job=run.job,
            )
            for run in self._runs.values()
        ]  # fmt: skip

    def clear(self) -> None:
        for run in self._runs.values():
            run.progress.cut_off()
