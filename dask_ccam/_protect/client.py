"""Whether this process protects the graphs that it submits."""

from __future__ import annotations

from dask_ccam._config import read_flag, read_seconds
from dask_ccam._protect import label
from dask_ccam._protocol import blocks

_on = False


def switch(on: bool) -> None:
    global _on
    _on = on


def is_on() -> bool:
    return _on


def graph_label() -> str | None:
    if _on and read_flag("enabled") and read_flag("rescue"):
        return label.make(read_seconds("fence-after"), blocks.current())
    return None
