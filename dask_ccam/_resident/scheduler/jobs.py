"""Write resident blocks: a few side tasks whose results are kept only if all of them arrive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from uuid import uuid4

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, Task, TaskRef
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.store import KeyStore
from dask_ccam._resident.worker import export
from dask_ccam._scheduler.side import SideTasks


@dataclass(frozen=True)
class DatasetContext:
    """What the parts of one data set share."""

    name: str
    store: KeyStore
    side: SideTasks
    wake: Callable[[], None]  # have the data set looked after soon

    @property
    def owner(self) -> str:
        """The client in whose name the blocks are wanted."""
        return f"ccam-{self.name}"


@dataclass(eq=False)
class WriteJob:
    """The side tasks that write some blocks of one group."""

    context: DatasetContext
    builder: str | None = None  # the worker that holds a whole stripe for it
    tasks: dict[Key, GraphNode] = field(default_factory=dict)
    homes: dict[Key, str] = field(default_factory=dict)
    results: dict[int, Key] = field(default_factory=dict)
    errands: list[Key] = field(default_factory=list)  # tasks that must finish too, but are not kept
    failed: bool = False
    error: dict[str, Any] | None = None
    _created: float = field(default_factory=monotonic)
    _token: str = field(default_factory=lambda: uuid4().hex)

    @property
    def _wanted(self) -> list[Key]:
        return [*self.results.values(), *self.errands]

    def add(self, kind: str, home: str | None, func: Callable[..., Any], *args: Any) -> TaskRef:
        # Keys are never reused: a worker may wait forever for one that it was fetching from a frozen peer.
        key = (f"ccam-{kind}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, func, *args)
        if home is not None:
            self.homes[key] = home
        return TaskRef(key)

    def read(self, key: Key, workers: WorkerSets, func: Callable[[Any], Any] = export) -> TaskRef:
        """`func` of a block, computed where that is. A paused or retiring worker can only send it."""
        holder = min(self.context.store.holders(key), key=workers.rank)
        return self.add(
            "export", holder if holder in workers.responsive else self.builder, func, TaskRef(key)
        )

    def start(self, **options: Any) -> None:
        options = {"on_done": self.on_done, "homes": self.homes, **options}
        self.context.side.submit(self.tasks, self._wanted, **options)
        self.tasks = {}

    def on_done(self, key: Key, ok: bool) -> None:
        if not ok:
            self.failed = True
            self.error = self.error or self.context.store.error(key)
        self.context.wake()

    def is_complete(self) -> bool:
        return not self.failed and all(map(self.context.store.holders, self._wanted))

    def is_held_up(self, workers: WorkerSets, patience: float = 0.0) -> bool:
        homes = set(self.homes.values())
        return not homes <= workers.present or (
            not homes <= workers.responsive and monotonic() - self._created >= patience
        )

    def keep(self) -> dict[int, Key]:
        keys = list(self.results.values())
        self.context.store.hold(self.context.owner, keys)
        self.context.store.cut_lineage(keys)
        self.cancel()
        return self.results

    def cancel(self) -> None:
        self.context.side.release(self._wanted)
