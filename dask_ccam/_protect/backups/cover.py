"""Which backups are still needed, once their own readers are done."""

from __future__ import annotations

from collections.abc import Callable, Collection

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED


def still_needed(
    backups: Collection[TaskState], is_covered: Callable[[TaskState, TaskState], bool]
) -> set[TaskState]:
    """Those from which a recomputation would start, were an unfinished task's input or a result lost.

    `is_covered(reader, input)` says that this reader will never need this input again.
    """
    between, pending, exposed = set(backups), list(backups), []
    while pending:
        ts = pending.pop()
        for reader in ts.dependents:
            if is_covered(reader, ts):
                continue
            if reader.state in UNFINISHED or reader.state == "memory":
                exposed.append(ts)
            elif reader.state == "released" and reader not in between:
                between.add(reader)
                pending.append(reader)
    needed: set[TaskState] = set()
    while exposed:
        if (ts := exposed.pop()) not in needed:
            needed.add(ts)
            if ts not in backups:
                exposed += (dep for dep in ts.dependencies & between if not is_covered(ts, dep))
    return needed.intersection(backups)
