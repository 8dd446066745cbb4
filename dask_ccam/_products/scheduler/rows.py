"""What the report says of each recent product."""

from __future__ import annotations

from collections.abc import Sequence

from distributed.scheduler import TaskState

from dask_ccam._clock import time
from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._products.marks import ProductMark, ProductTerms
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import ProductRow, Snapshot
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.tasks import Note, TaskRecord, TrackedTasks

MAX_PRODUCTS = 50
_COUNTED = Note[ProductRow]()  # the row that counts the task as unfinished


def label(terms: ProductTerms) -> str:
    return f"product-{terms.token[:8]}"


class ProductRows(Extension):
    """The redundancy and the progress of the latest products."""

    def __init__(self, tasks: TrackedTasks) -> None:
        self._tasks = tasks
        self._rows: dict[str, ProductRow] = {}

    def _row(self, terms: ProductTerms) -> ProductRow:
        row = self._rows.pop(name := label(terms), None) or ProductRow(
            name=name, code=terms.code, requested=terms.redundancy, redundancy=0,
            reason=terms.reason or ("as requested" if terms.redundancy == 0 else "no group has started"),
            done=0, total=0, started=time(), finished=None,
        )  # fmt: skip
        self._rows[name] = row
        if len(self._rows) > MAX_PRODUCTS:
            del self._rows[next(iter(self._rows))]
        return row

    def choose(self, terms: ProductTerms, parities: int, reason: str) -> None:
        self._row(terms).update({"redundancy": parities, "reason": reason})

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        for ts, mark in marked:
            if isinstance(mark, ProductMark) and ts.state in UNFINISHED:
                self._needed(ts, mark)

    def _needed(self, ts: TaskState, mark: ProductMark) -> None:
        notes = self._tasks.record(ts).notes
        if _COUNTED not in notes:
            row = notes[_COUNTED] = self._row(mark.terms)
            if row["finished"] is not None:
                row.update({"done": 0, "total": 0, "started": time(), "finished": None})
            row["total"] += 1

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if not isinstance(record.mark, ProductMark) or record.side:
            return
        if finish == "waiting" and record.protected:
            self._needed(ts, record.mark)
        moving = ts.state == "released" and (ts.waiters or ts.who_wants)  # or being adopted
        if finish not in UNFINISHED and not moving and (row := record.notes.pop(_COUNTED, None)):
            row["done"] += finish == "memory"
            row["total"] -= finish != "memory"
            if row["done"] == row["total"]:
                row["finished"] = time()

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["products"] += [row.copy() for row in self._rows.values()]

    def clear(self) -> None:
        for row in self._rows.values():
            row["finished"] = row["finished"] or time()
