"""What a client tells the scheduler about resident data, and how such data is cut up."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from dask.typing import Key

PLACEHOLDER = "gate"  # the role of a task that never runs, and whose value a race delivers


class ResidentDataLost(RuntimeError):
    """Too few blocks of resident data are left, and Dask cannot recompute it."""


@dataclass(frozen=True)
class View:
    """One encoding of an array. A product needs that of its own orientation and type."""

    transposed: bool
    dtype: np.dtype
    shape: tuple[int, int]  # after transposing
    stripe_height: int

    @property
    def stripes(self) -> list[range]:
        rows, height = self.shape[0], self.stripe_height
        return [range(top, min(rows, top + height)) for top in range(0, rows, height)]


@dataclass(frozen=True)
class Grid:
    """A matrix whose chunks are keys on the cluster."""

    keys: Sequence[Sequence[Key]]
    chunks: tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class CodedSpec:
    code: str
    redundancy: int
    width: int  # the workers that hold a block of each stripe
    view: View
    source: Grid


@dataclass(frozen=True)
class ReplicatedSpec:
    redundancy: int
    width: int  # the workers that hold partitions
    shape: tuple[int, ...]  # of the first array
    heights: tuple[int, ...]
    source: Sequence[Sequence[Key]]  # for each partition, a key of each array


@dataclass(frozen=True)
class Product:
    """A gate's request: some stripes times the gate's argument."""

    view: View
    stripes: range
    dtype: np.dtype
    flip: bool  # the result is to be transposed


@dataclass(frozen=True)
class Read:
    """A gate's request: one stripe of the original encoding."""

    stripe: int


@dataclass(frozen=True)
class Reduce:
    """A gate's request: the sum over the partitions of `func`, which also gets the gate's arguments."""

    func: Callable[..., Any]
    shape: tuple[int, ...] | None
    dtype: np.dtype


def stripe_view(
    shape: tuple[int, int], dtype: np.dtype, transposed: bool, k: int, at_least: int, limit: int
) -> View:
    """Stripes of about equal height and at most `limit` bytes, but of no fewer than k rows."""
    rows, columns = shape[::-1] if transposed else shape
    tallest = max(1, limit // (columns * dtype.itemsize * k)) * k
    count = max(at_least, -(-rows // tallest))
    return View(transposed, dtype, (rows, columns), -(-rows // (count * k)) * k)


def overlaps(sizes: Sequence[int], span: range) -> list[tuple[int, slice]]:
    """The chunks of those sizes that `span` covers, each with the part of it that is covered."""
    edges = [0, *accumulate(sizes)]
    touched = range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))
    return [
        (i, slice(max(0, span.start - edges[i]), min(sizes[i], span.stop - edges[i])))
        for i in touched
        if sizes[i]
    ]
