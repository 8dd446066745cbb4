"""The handle that `dask_ccam.replicate` returns."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import dask.array as da
import numpy as np
from dask.array.core import Array

from dask_ccam._resident.client import display
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.spec import DatasetStatus


@dataclass(frozen=True, eq=False, repr=False)
class Partitions:
    """Row partitions of some arrays, resident on the workers. Pass them to :func:`map_reduce`."""

    _data: Lease | Sequence[Array]  # ordinary persisted arrays, if `ccam.enabled` was false
    _heights: tuple[int, ...]
    _empties: tuple[np.ndarray, ...]  # each array without its rows
    _workers: int
    _redundancy: int

    def __len__(self) -> int:
        return len(self._heights)

    def __reduce__(self) -> NoReturn:
        raise TypeError("partitions belong to the client that made them, and cannot be pickled or copied")

    def _facts(self) -> dict[str, object]:
        return {"shapes": [(sum(self._heights), *empty.shape[1:]) for empty in self._empties]}

    def _status(self) -> DatasetStatus | str:
        if isinstance(self._data, Lease):
            return self._data.status() or "released"
        return "not replicated (ccam.enabled was false)"

    def __repr__(self) -> str:
        return display.as_text("Partitions", self._facts(), self._status())

    def _repr_html_(self) -> str:
        return display.as_html("Partitions", self._facts(), "partition", self._status())


def partition_heights(
    arrays: Sequence[np.ndarray | Array], workers: int, teams: int, tallest: int = sys.maxsize
) -> tuple[int, ...]:
    """The row chunks of the first Dask array, unless those are too few to give every worker one.

    Partitions that are chosen here have at most `tallest` rows.
    """
    rows, given = len(arrays[0]), next((a.chunks[0] for a in arrays if isinstance(a, Array)), ())
    smallest_team, largest_team = workers // teams, -(-workers // teams)
    if len(given := tuple(filter(None, given))) >= largest_team:
        return given
    even = int(np.lcm(smallest_team, largest_team)) if largest_team <= 6 else 4 * largest_team
    count = min(rows, even * -(-rows // (even * tallest)))
    return tuple(rows // count + (i < rows % count) for i in range(count))


def partitioned(a: np.ndarray | Array, heights: tuple[int, ...]) -> Array:
    chunks = (heights, *((size,) for size in a.shape[1:]))
    return a.rechunk(chunks, method="tasks") if isinstance(a, Array) else da.from_array(a, chunks, name=False)
