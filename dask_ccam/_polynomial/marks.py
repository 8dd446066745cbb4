"""What a map's tasks tell the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.typing import Key

from dask_ccam._protocol.marks import Mark, MarkedTask, Terms


@dataclass(frozen=True)
class MapTerms(Terms):
    """What the client settled for one map."""

    degree: int
    redundancy: int  # that the scheduler is to provide
    precision: np.dtype  # the less precise of the input's type and the result's
    unmixable: str  # why the blocks cannot be mixed, or ""


@dataclass(frozen=True)
class MapMark(Mark):
    """One task's part in a map. The function's cost is unknown, so `flops` counts its input's elements."""

    terms: MapTerms
    group: int = 0

    @property
    def primary(self) -> bool:
        return self.role == "map"


class MapTask(MarkedTask):
    """The plain task of one block. Its arguments are the user's function and the block."""

    __slots__ = ()

    @property
    def mark(self) -> MapMark:
        return self.args[0]

    @property
    def function(self) -> Callable[[Any], Any]:
        return self.arguments[0]

    @property
    def source(self) -> Key:
        (key,) = self.dependencies
        return key
