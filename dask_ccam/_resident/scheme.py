"""Choose the code and the stripes of a matrix. These functions only decide."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_ccam import _tuning as tuning
from dask_ccam._codes.storage_code import StripeCode, widest_k
from dask_ccam._resident.memory import stripe_copies
from dask_ccam._resident.spec import MOST_CHUNKS, EncodingView, stripe_view


@dataclass(frozen=True)
class MatrixScheme:
    """What was settled when a matrix was encoded."""

    shape: tuple[int, int]
    code: str
    redundancy: int
    k: int
    fewest_stripes: int  # to give every worker a block
    chunk_bytes: int  # the most of a stripe, and of what one task reads or gives
    step_bytes: int  # the most that one task should hold in all
    sparse: bool = False  # then a stripe's size does not follow from its shape
    borrowed: EncodingView | None = None  # the view whose pieces are the chunks of a persisted array

    @classmethod
    def dense(
        cls,
        shape: tuple[int, int],
        code: str,
        redundancy: int,
        workers: Collection[str],
        chunk_bytes: int,
        step_bytes: int,
    ) -> MatrixScheme:
        k = min(len(workers) - redundancy, widest_k(code, redundancy))
        return cls(
            shape,
            code,
            redundancy,
            k,
            -(-len(workers) // (k + redundancy)),
            min(chunk_bytes, step_bytes // 2),
            step_bytes,
        )

    @property
    def n(self) -> int:
        return self.k + self.redundancy

    def view(self, transposed: bool, dtype: np.dtype) -> EncodingView:
        if self.borrowed and (transposed, dtype) == (False, self.borrowed.dtype):
            return self.borrowed
        fitting = int(self.step_bytes / stripe_copies(self.k, self.n, dtype))
        limit = sys.maxsize if self.sparse else min(self.chunk_bytes, fitting)
        # With n stripes, a step can give each worker a share of its blocks that fits its speed.
        large = (
            not self.sparse
            and math.prod(self.shape) * dtype.itemsize >= self.n * self.k * 2 * tuning.MIN_BLOCK_BYTES
        )
        fewest = self.fewest_stripes * (self.n if large and self.redundancy else 1)
        return stripe_view(self.shape, dtype, transposed, self.k, fewest, limit)

    def borrowing(self, heights: Sequence[int], dtype: np.dtype, domains: int, budget: float) -> MatrixScheme:
        """The scheme whose pieces are row chunks of these heights, if one can be encoded within `budget`."""
        k = min(self.k, MOST_CHUNKS, domains - self.redundancy)
        even = set(heights[:-1]) <= {heights[0]} and 0 < heights[-1] <= heights[0]
        enough = len(heights) >= k * self.fewest_stripes
        if not (even and enough) or not StripeCode(self.code, k, k + self.redundancy, dtype).is_systematic:
            return self
        view = EncodingView(False, dtype, self.shape, k * heights[0])
        scheme = replace(self, k=k, borrowed=view)
        return scheme if scheme.encoding_bytes(view) <= budget else self

    def suits_a_step(self, operand_bytes: int, result_bytes: float) -> bool:
        """Whether a product can do without a graph: the client sends all copies, and nothing can spill."""
        is_light = operand_bytes <= tuning.EMBEDDED_BYTES or self.n * operand_bytes <= self.chunk_bytes
        return is_light and max(operand_bytes, result_bytes) <= self.chunk_bytes

    def encoding_bytes(self, view: EncodingView) -> float:
        """What a worker holds while it encodes a dense stripe."""
        stripe = min(view.stripe_height, view.shape[0]) * view.shape[1] * view.dtype.itemsize
        return stripe * stripe_copies(self.k, self.n, view.dtype)


def auto_redundancy(workers: Collection[object]) -> int:
    count = len(workers)
    return 0 if count < 2 else 1 if count < 6 else 2


def stored_dtype(matrix: np.dtype, product: np.dtype) -> np.dtype:
    """Coded blocks round or wrap in their own type, so only a real one can serve another: its complex."""
    return np.finfo(product).dtype if product.kind == "c" and matrix.kind != "c" else product
