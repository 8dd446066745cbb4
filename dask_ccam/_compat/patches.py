"""Replace attributes of Dask's objects, classes and modules, and put them back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import setitem
from typing import Any

CLIENTS = "clients"  # one user, which stands for all the clients of a process


class Patches:
    """Replacements that can be undone."""

    def __init__(self) -> None:
        self._undo: list[tuple[Mapping[str, Any], str, Any, Callable[[], object]]] = []

    def put(self, table: dict[str, Any], name: str, value: Any) -> None:
        restore = partial(setitem, table, name, table[name]) if name in table else partial(table.pop, name)
        self._undo.append((table, name, value, restore))
        table[name] = value

    def set(self, target: object, name: str, value: Any) -> None:
        getattr(target, name)  # an unknown version of Dask fails here, and not in the middle of a job
        own = vars(target)
        restore = partial(setattr, target, name, own[name]) if name in own else partial(delattr, target, name)
        self._undo.append((own, name, value, restore))
        setattr(target, name, value)

    def undo(self) -> None:
        while self._undo:
            table, name, ours, restore = self._undo.pop()
            if table.get(name) is ours:  # otherwise someone has wrapped it, and still calls it
                restore()


class ProcessPatches:
    """Patches of a whole process, which last from their first user to their last."""

    def __init__(self, apply: Callable[..., None]) -> None:
        """`apply` takes the `Patches`, and the further arguments of the first `acquire`."""
        self.users: set[Hashable] = set()
        self._apply, self._patches, self._lock = apply, Patches(), threading.Lock()

    def acquire(self, user: Hashable = CLIENTS, *args: Any) -> None:
        with self._lock:
            if not self.users:
                self._apply(self._patches, *args)
            self.users.add(user)

    def release(self, user: Hashable = CLIENTS) -> None:
        with self._lock:
            self.users.discard(user)
            if not self.users:
                self._patches.undo()
