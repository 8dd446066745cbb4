"""Every resident data set of one scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dask.typing import Key

from dask_ccam._clou.snapshot import ResidentRow
from dask_ccam._graph.marks import MarkedTask
from dask_ccam._graph.race import Race


class Residents:
    def __init__(self, side: Any, profiles: Any) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {}

    def race_for(self, key: Key, task: MarkedTask, name: str) -> Race | None:
        raise LookupError("this scheduler holds no resident data")

    def tick(self) -> None: ...

    def worker_added(self, address: str) -> None: ...

    def worker_removed(self, address: str) -> None: ...

    def client_removed(self, client: str) -> None: ...

    def clear(self) -> None: ...

    def rows(self) -> list[ResidentRow]:
        return []

    def leftovers(self) -> list[str]:
        return []
