"""Keep results in memory beyond their last reader."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._scheduler.part import Part


class Shelf:
    """One pin for any number of results. If one of them fails or is forgotten, all are let go."""

    def __init__(self, part: Part, tidy: Callable[[], None]) -> None:
        """`tidy` is called once tasks are forgotten: a new graph must not find the old one's results."""
        self._adapter, self._side, self._defer = part.adapter, part.side, part.defer
        self._on_forget, self._tidy, self._is_due = part.tasks.on_forget, tidy, False
        self._pin: TaskState | None = None

    def _tidy_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._defer(self._tidy_now)

    def _tidy_now(self) -> None:
        self._is_due = False
        self._tidy()

    @property
    def results(self) -> Collection[TaskState]:
        return self._pin.dependencies if self._pin and self._pin.state in UNFINISHED else ()

    def put(self, ts: TaskState) -> None:
        if ts.state != "memory":
            return
        if self._pin and self.results:
            self._adapter.add_input(self._pin, ts)
        else:
            self.clear()
            self._pin = self._adapter.scheduler.tasks[self._side.pin(ts.key)]
            self._on_forget.add(self._tidy_soon)

    def take(self, tasks: Iterable[TaskState]) -> None:
        held = self.results
        if self._pin and (leaving := [ts for ts in tasks if ts in held]):
            self._adapter.remove_inputs(self._pin, leaving)
        if not self.results:
            self.clear()

    def clear(self) -> None:
        if pin := self._pin:
            self._pin, self._is_due = None, False
            self._on_forget.discard(self._tidy_soon)
            self._side.release([pin.key])
