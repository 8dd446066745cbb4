"""Which tasks the plugin looks after: products, what follows from them, and what those wait for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._protocol.marks import Mark, find_marked


@dataclass(slots=True)
class Charge:
    """An unfinished task in the plugin's care."""

    mark: Mark | None
    rescue: bool
    urgent: bool = False  # a second copy waits for it, so it skips the queue of root tasks
    hit: bool = False  # it has met a straggler
    progress: float | None = None  # the share of it that was done by then


def mark_of(ts: TaskState) -> Mark | None:
    task = find_marked(ts.run_spec)
    return task.mark if task else None


def _multiplies(mark: Mark | None) -> bool:
    return mark is not None and mark.role in ("panel", "parity")


class Protection:
    def __init__(self) -> None:
        self.charges: dict[TaskState, Charge] = {}
        self.panels = 0  # unfinished, plain or coded
        # Products and their descendants in any state, and whether they may be rescued.
        self.downstream: dict[TaskState, bool] = {}

    def admit(self, submitted: Iterable[TaskState]) -> list[tuple[TaskState, Mark]]:
        """Take in a new graph. Returns its marked tasks that were not known yet."""
        found, seeds = [], []
        for ts in submitted:
            if ts in self.downstream:
                seeds.append(ts)
            elif mark := mark_of(ts):
                self.downstream[ts] = mark.terms.rescue
                found.append((ts, mark))
                seeds.append(ts)
        while seeds:
            ts = seeds.pop()
            if ts.state in UNFINISHED:
                self.protect(ts, self.downstream[ts])
            for dependent in ts.dependents:
                if dependent not in self.downstream and dependent not in self.charges:
                    self.downstream[dependent] = self.downstream[ts]
                    seeds.append(dependent)
        return found

    def waiting(self, ts: TaskState) -> None:
        """`ts` is needed, for the first time or again."""
        # Not `ts.waiters`, which just after a worker's death lacks those that are about to wait again.
        heirs = [self.charges[dependent] for dependent in ts.dependents if dependent in self.charges]
        urgent = any(heir.urgent for heir in heirs)
        if ts in self.downstream:
            self.protect(ts, self.downstream[ts], urgent)
        elif heirs:
            self.protect(ts, all(heir.rescue for heir in heirs), urgent)

    def protect(self, ts: TaskState, rescue: bool, urgent: bool = False) -> None:
        """Look after `ts` and its running ancestors. The others come through `waiting`."""
        pending = [ts]
        while pending:
            ts = pending.pop()
            if charge := self.charges.get(ts):
                if charge.urgent or not urgent:
                    continue
                charge.urgent = True
            else:
                mark = mark_of(ts)
                self.charges[ts] = Charge(mark, rescue and self.downstream.get(ts, True), urgent)
                self.panels += _multiplies(mark)
            pending.extend(dep for dep in ts.dependencies if dep.state in UNFINISHED)

    def discharge(self, ts: TaskState) -> None:
        if charge := self.charges.pop(ts, None):
            self.panels -= _multiplies(charge.mark)

    def clear(self) -> None:
        self.charges.clear()
        self.downstream.clear()
        self.panels = 0
