"""The lazy product of a resident matrix and an ordinary operand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.base import tokenize

from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.placeholders import Gates
from dask_ccam._resident.spec import Product, View, stripe_view

# An operand up to this size travels inside the tasks, which saves a hop and depends on no worker.
EMBEDDED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Scheme:
    """What was settled when a matrix was encoded."""

    shape: tuple[int, int]
    code: str
    redundancy: int
    k: int
    fewest_stripes: int  # to give every worker a block
    stripe_bytes: int

    def view(self, transposed: bool, dtype: np.dtype) -> View:
        return stripe_view(self.shape, dtype, transposed, self.k, self.fewest_stripes, self.stripe_bytes)


def lazy_product(
    lease: Lease, scheme: Scheme, view: View, x: np.ndarray | Array, dtype: np.dtype, flip: bool
) -> Array:
    """`view @ x`, or with `flip` its transpose."""
    rows, inner = view.shape
    if x.size == 0:
        return da.zeros((0, rows) if flip else (rows, 0), dtype=dtype, chunks=-1)
    widest = max(1, scheme.stripe_bytes // (max(inner, view.stripe_height) * dtype.itemsize))
    operands: list[Any]
    if isinstance(x, np.ndarray) and x.nbytes <= EMBEDDED_BYTES and x.size <= widest * inner:
        x = np.array(x, order="C")  # solvers go on to overwrite theirs
        operands, widths, dependencies = [x], x.shape[1:], []
    else:
        x = _in_columns(x, widest)
        operands = [TaskRef((x.name, *block)) for block in np.ndindex(x.numblocks)]
        widths, dependencies = x.chunks[1] if x.ndim == 2 else (), [x]

    # A gate has each worker read about one stripe's worth of bytes, and its result is no larger.
    stripes = view.stripes
    run = max(
        1, min(scheme.k, scheme.stripe_bytes // (view.stripe_height * max(widths or [1]) * dtype.itemsize))
    )
    runs = [range(first, min(len(stripes), first + run)) for first in range(0, len(stripes), run)]
    heights = [stripes[run[-1]].stop - stripes[run[0]].start for run in runs]

    token = tokenize(lease, view.transposed, dtype, flip, x)
    gates = Gates(lease, "coded-matmul", token, dtype)
    step = -1 if flip else 1
    for i, height in enumerate(heights):
        request = Product(view, runs[i], dtype, flip)
        for j, operand in enumerate(operands):
            block, shape = ((i, j), (height, widths[j])) if widths else ((i,), (height,))
            gates.add(block[::step], shape[::step], 2.0 * inner * float(np.prod(shape)), request, operand)
    return gates.array(((heights, widths) if widths else (heights,))[::step], dependencies)


def _in_columns(x: np.ndarray | Array, widest: int) -> Array:
    """Chunks that span the inner axis, as every block does."""
    if isinstance(x, np.ndarray):
        return da.from_array(x, chunks=(-1, widest)[: x.ndim])
    keep = x.ndim == 1 or 0 < min(x.chunks[1]) <= max(x.chunks[1]) <= widest
    return x.rechunk({0: -1} if keep else {0: -1, 1: widest}, method="tasks")
