"""How one group is coded: which blocks there are, and which of them a decode should use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from dask_ccam._codes.code import Code
from dask_ccam._codes.exact import ExactCode, get_exact_code, products_per_parity
from dask_ccam._codes.families import get_code, refusal, working_dtype

# A single loss in an all-ones code amplifies by sqrt(k) or so. Within this multiple of that, fetching
# another block is not worth it.
_GOOD_ENOUGH = 3


@dataclass(frozen=True)
class Scheme:
    """Small enough to send with every task. Workers derive the coefficients from it."""

    name: str
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    redundancy: int
    dtype: np.dtype
    inner: float = np.inf  # at least the length of the inner axis
    transposed: tuple[bool, bool] = (False, False)  # the left, or right, chunks are still to be transposed

    def __post_init__(self) -> None:
        if reason := refusal(self.name, *self.grid, self.redundancy, self.dtype):
            raise ValueError(reason)

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.heights), len(self.widths)

    @property
    def k(self) -> int:
        return len(self.heights) * len(self.widths)

    @property
    def n(self) -> int:
        return self.k * (1 + self.redundancy) if self.replicated else self.k + self.redundancy

    @property
    def replicated(self) -> bool:
        """Every block is a plain product. That is also all that any code can do for a single block."""
        return self.name == "replication" or self.k == 1 or self.redundancy == 0

    @property
    def exact(self) -> bool:
        return self.dtype.kind in "biu"

    @property
    def working(self) -> np.dtype:
        return self.dtype if self.replicated and self.exact else working_dtype(self.dtype, self.inner)

    @property
    def uses_targets(self) -> bool:
        """Whether the finished blocks, in the result's own type, serve as the first k coded blocks."""
        return self.replicated or (self.plain(0) is not None and self.working == self.dtype.newbyteorder("="))

    @property
    def code(self) -> Code:
        return get_code(self.name, *self.grid, self.redundancy)

    @property
    def exact_code(self) -> ExactCode:
        return get_exact_code(*self.grid, self.redundancy)

    def plain(self, block: int) -> int | None:
        """Which plain product that block is, or None for a parity."""
        if self.replicated:
            return block % self.k
        return block if block < self.k and (self.exact or self.code.systematic) else None

    def shape(self, block: int) -> tuple[int, int]:
        return (max(self.heights), max(self.widths)) if (t := self.plain(block)) is None else self.shape_of(t)

    def shape_of(self, target: int) -> tuple[int, int]:
        row, column = divmod(target, len(self.widths))
        return self.heights[row], self.widths[column]

    def products(self, block: int) -> int:
        """How many products of its own shape a block costs."""
        if self.exact and self.plain(block) is None:
            return products_per_parity(*self.grid, self.redundancy, block - self.k)
        return 1

    def choose(self, target: int, arrived: Sequence[int]) -> tuple[int, ...] | None:
        """The blocks to decode `target` from, taken from the front of `arrived`, or None if too few."""
        for block in arrived:
            if self.plain(block) == target:
                return (block,)
        if self.replicated or len(arrived) < self.k:
            return None
        if self.exact:
            return tuple(arrived[: self.k])
        for size in range(self.k, len(arrived)):
            if self.code.amplification(arrived[:size])[target] <= _GOOD_ENOUGH * sqrt(self.k):
                return tuple(arrived[:size])
        return tuple(arrived)
