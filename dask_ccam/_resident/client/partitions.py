"""The handle that `dask_ccam.replicate` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from dask_ccam._resident.client import display
from dask_ccam._resident.client.lease import Lease


@dataclass(frozen=True, eq=False, repr=False)
class Partitions:
    """Row partitions of some arrays, resident on the workers. Pass them to :func:`map_reduce`."""

    _lease: Lease
    _heights: tuple[int, ...]
    _empties: tuple[np.ndarray, ...]  # each array without its rows

    def __len__(self) -> int:
        return len(self._heights)

    def __reduce__(self) -> NoReturn:
        raise TypeError("partitions belong to the client that made them, and cannot be pickled or copied")

    def _facts(self) -> dict[str, object]:
        return {"shapes": [(sum(self._heights), *empty.shape[1:]) for empty in self._empties]}

    def __repr__(self) -> str:
        return display.as_text("Partitions", self._facts(), self._lease.status())

    def _repr_html_(self) -> str:
        return display.as_html("Partitions", self._facts(), "partition", self._lease.status())
