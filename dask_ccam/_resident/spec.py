"""What a client tells the scheduler about resident data, and how such data is cut up."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypedDict

import numpy as np
from dask.typing import Key
from distributed.comm import get_address_host

from dask_ccam._protocol.snapshot import ResidentRow

PLACEHOLDER = "gate"  # the role of a task that never runs, and whose value a race delivers
PROMOTED = "promoted"  # the kind of a data set that nobody asked for, and the start of its name
VERBS = {"coded": "encode", "replicated": "replicate", "persisted": "persist"}  # that make each kind
MOST_CHUNKS = 8  # in a stripe of persisted data; rebuilding one reads as many


class DataLost(RuntimeError):
    """More of some data was lost than its redundancy covers, and Dask cannot recompute it."""


@dataclass(frozen=True)
class EncodingView:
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
class ChunkGrid:
    """A matrix whose chunks are keys on the cluster."""

    keys: Sequence[Sequence[Key]]
    chunks: tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class CodedSpec:
    """What `encode` asks for."""

    code: str
    redundancy: int
    width: int  # the most blocks of a stripe
    view: EncodingView
    source: ChunkGrid
    sparse: bool = False
    piece_rows: int = 0  # of the source's chunks, where those are persisted and can be the plain blocks
    kind = "coded"

    @property
    def shape(self) -> tuple[int, int]:
        return self.view.shape

    def stripe_inputs(self) -> list[list[Key]]:
        """The source's chunks that each stripe has a part of."""
        grid, transposed = self.source, self.view.transposed
        keys = list(zip(*grid.keys)) if transposed else grid.keys
        touched = (overlaps(grid.chunks[transposed], span) for span in self.view.stripes)
        return [[key for i, _ in rows for key in keys[i]] for rows in touched]


@dataclass(frozen=True)
class ReplicatedSpec:
    """What `replicate` asks for."""

    redundancy: int
    width: int  # the workers that hold partitions
    shape: tuple[int, ...]  # of the first array
    heights: tuple[int, ...]
    source: Sequence[Sequence[Key]]  # for each partition, a key of each array
    row_bytes: int  # of all arrays together
    kind = "replicated"


@dataclass(frozen=True)
class PersistedSpec:
    """What `persist` asks for."""

    keys: Sequence[Key]
    shape: tuple[int, ...]  # of an array; otherwise the number of chunks
    redundancy: int
    rescue: bool
    kind = "persisted"


DatasetSpec = CodedSpec | ReplicatedSpec | PersistedSpec


class PlacingProgress(TypedDict):
    """How far a new data set has got."""

    attached: bool  # the scheduler holds the source, so the client need not
    placed: int  # stripes, partitions or chunks
    total: int
    loss: str
    error: dict[str, Any] | None  # what a task raised, if that keeps the data from being placed


class DatasetStatus(TypedDict):
    """What a client shows of its data set."""

    row: ResidentRow
    total: int  # stripes or partitions
    bytes_by_worker: dict[str, int]
    encodings: list[str]  # those made on demand
    loss: str


@dataclass(frozen=True)
class ProductRequest:
    """A placeholder's request: some stripes times its argument."""

    view: EncodingView
    stripes: range
    dtype: np.dtype
    flip: bool  # the result is to be transposed
    parts: Sequence[range] = ()  # if any, the result is a list of the products of these rows


@dataclass(frozen=True)
class ReadRequest:
    """A placeholder's request: one stripe of the original encoding."""

    stripe: int


@dataclass(frozen=True)
class ReduceRequest:
    """A placeholder's request: the sum over the partitions of `func`, which also gets its arguments."""

    func: Callable[..., Any]
    shape: tuple[int, ...] | None
    dtype: np.dtype


@lru_cache(maxsize=2**16)
def host_of(address: str) -> str:
    return get_address_host(address)


def hosts_suffice(addresses: Collection[str], redundancy: int) -> bool:
    """Whether these workers are on enough hosts for `redundancy` to count hosts."""
    return 0 < redundancy < len(set(map(host_of, addresses)))


def count_domains(addresses: Collection[str], redundancy: int) -> int:
    """How many places there are for the blocks of a stripe: hosts if those suffice, or else workers."""
    return len(set(map(host_of, addresses))) if hosts_suffice(addresses, redundancy) else len(addresses)


def stripe_view(
    shape: tuple[int, int], dtype: np.dtype, transposed: bool, k: int, at_least: int, limit: int
) -> EncodingView:
    """Stripes of about equal height and at most `limit` bytes, but of no fewer than k rows."""
    rows, columns = shape[::-1] if transposed else shape
    tallest = max(1, limit // (columns * dtype.itemsize * k)) * k
    count = max(at_least, -(-rows // tallest))
    return EncodingView(transposed, dtype, (rows, columns), -(-rows // (count * k)) * k)


def overlaps(sizes: Sequence[int], span: range) -> list[tuple[int, slice]]:
    """The chunks of those sizes that `span` covers, each with the part of it that is covered."""
    edges = [0, *accumulate(sizes)]
    touched = range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))
    return [
        (i, slice(max(0, span.start - edges[i]), min(sizes[i], span.stop - edges[i])))
        for i in touched
        if sizes[i]
    ]
