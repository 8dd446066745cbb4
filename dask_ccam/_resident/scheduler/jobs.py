"""Write resident blocks: a few side tasks whose results are kept only if all of them arrive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from uuid import uuid4

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, Task, TaskRef
from dask_ccam._resident.scheduler.layout import Workers
from dask_ccam._resident.scheduler.store import Store
from dask_ccam._resident.worker import export
from dask_ccam._scheduler.side import SideTasks


@dataclass(frozen=True)
class Site:
    """What the parts of one data set share."""

    name: str
    store: Store
    side: SideTasks
    wake: Callable[[], None]  # have the data set looked after soon

    @property
    def owner(self) -> str:
        """The client in whose name the blocks are wanted."""
        return f"ccam-{self.name}"


@dataclass(eq=False)
class Job:
    site: Site
    builder: str | None = None  # the worker that holds a whole stripe for it
    tasks: dict[Key, GraphNode] = field(default_factory=dict)
    homes: dict[Key, str] = field(default_factory=dict)
    results: dict[int, Key] = field(default_factory=dict)
    failed: bool = False
    error: dict[str, Any] | None = None
    _created: float = field(default_factory=monotonic)
    _token: str = field(default_factory=lambda: uuid4().hex)

    def add(self, kind: str, home: str | None, func: Callable[..., Any], *args: Any) -> TaskRef:
        # Keys are never reused: a worker may wait forever for one that it was fetching from a frozen peer.
        key = (f"ccam-{kind}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, func, *args)
        if home is not None:
            self.homes[key] = home
        return TaskRef(key)

    def read(self, key: Key, workers: Workers) -> TaskRef:
        return self.add("export", min(self.site.store.holders(key), key=workers.rank), export, TaskRef(key))

    def start(self) -> None:
        self.site.side.submit(
            self.tasks, list(self.results.values()), on_done=self._on_done, homes=self.homes
        )
        self.tasks = {}

    def _on_done(self, key: Key, ok: bool) -> None:
        if not ok:
            self.failed = True
            self.error = self.error or self.site.store.error(key)
        self.site.wake()

    def is_complete(self) -> bool:
        return not self.failed and all(map(self.site.store.holders, self.results.values()))

    def is_held_up(self, workers: Workers, patience: float = 0.0) -> bool:
        homes = set(self.homes.values())
        return not homes <= workers.present or (
            not homes <= workers.responsive and monotonic() - self._created >= patience
        )

    def keep(self) -> dict[int, Key]:
        keys = list(self.results.values())
        self.site.store.hold(self.site.owner, keys)
        self.site.store.cut_lineage(keys)
        self.site.side.release(keys)
        return self.results

    def cancel(self) -> None:
        self.site.side.release(list(self.results.values()))
