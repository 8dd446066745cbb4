"""Replace attributes of one live object, and put them back."""

from __future__ import annotations

from typing import Any

_INHERITED = object()


class Patches:
    """Replacements that can be undone."""

    def __init__(self) -> None:
        self._undo: list[tuple[dict[str, Any], str, Any, Any]] = []

    def put(self, table: dict[str, Any], name: str, value: Any) -> None:
        self._undo.append((table, name, table.get(name, _INHERITED), value))
        table[name] = value

    def set(self, target: object, name: str, value: Any) -> None:
        getattr(target, name)  # an unknown version of Dask fails here, and not in the middle of a job
        self.put(vars(target), name, value)

    def undo(self) -> None:
        while self._undo:
            table, name, before, ours = self._undo.pop()
            if table.get(name) is not ours:  # someone has wrapped ours, and still calls it
                continue
            if before is _INHERITED:
                del table[name]
            else:
                table[name] = before
