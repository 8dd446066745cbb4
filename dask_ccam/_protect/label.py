"""How a client asks for protection: in the stimulus id of a graph, which any scheduler accepts."""

from __future__ import annotations

from dask_ccam._clock import time
from dask_ccam._protocol.blocks import Blocks

PREFIX = "ccam-protect"


def make(fence_after: float | None, blocks: Blocks) -> str:
    return " ".join((PREFIX, str(fence_after), str(time()), *blocks))


def is_ours(label: str) -> bool:
    return label.startswith(PREFIX)


def fence_after(label: str) -> float | None:
    seconds = label.split()[1]
    return None if seconds == "None" else float(seconds)


def blocks(label: str) -> Blocks:
    return tuple(label.split()[3:])
