"""Replace attributes of Dask's objects, classes and modules, and put them back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

CLIENTS = "clients"  # the user that stands for all of a process's
_ABSENT = object()


def _restore(target: object, name: str, before: Any, ours: Any) -> None:
    table = target if isinstance(target, dict) else vars(target)
    if table.get(name) is not ours:  # someone has wrapped ours, and still calls it
        return
    if before is _ABSENT:
        del table[name]
    elif isinstance(target, dict):
        target[name] = before
    else:
        setattr(target, name, before)


class Patches:
    """Replacements that can be undone."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def put(self, table: dict[str, Any], name: str, value: Any) -> None:
        self._undo.append(partial(_restore, table, name, table.get(name, _ABSENT), value))
        table[name] = value

    def set(self, target: object, name: str, value: Any) -> None:
        getattr(target, name)  # an unknown version of Dask fails here, and not in the middle of a job
        self._undo.append(partial(_restore, target, name, vars(target).get(name, _ABSENT), value))
        setattr(target, name, value)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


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
