"""What stands behind a `CodedArray`: the matrix on the workers, and the lazy arrays that read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.core import flatten
from distributed import Client

from dask_ccam import _tuning as tuning
from dask_ccam._clock import new_id
from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.operands import is_sparse
from dask_ccam._resident.client.persisting import has_parity
from dask_ccam._resident.client.placeholders import PlaceholderLayer
from dask_ccam._resident.client.sending import bytes_of, persist_from_client, send_rows
from dask_ccam._resident.client.stepped import Shortcut, SteppedArray
from dask_ccam._resident.memory import (
    WorkerMemory,
    capacity,
    fits_in_graph,
    parity_budget,
    require_capacity,
    step_bytes,
    stripe_copies,
)
from dask_ccam._resident.scheme import MatrixScheme, stored_dtype
from dask_ccam._resident.spec import (
    ChunkGrid,
    CodedSpec,
    DatasetStatus,
    EncodingView,
    ProductRequest,
    ReadRequest,
    count_domains,
)
from dask_ccam._resident.steps.kinds import ProductStep


@dataclass(frozen=True, eq=False)
class CodedMatrix:
    """A matrix that the workers hold in coded blocks."""

    lease: Lease
    scheme: MatrixScheme
    dtype: np.dtype

    async def place(self, a: Any, memory: Collection[WorkerMemory]) -> None:
        """Encode `a`, and wait until the blocks are on the workers."""
        scheme, view = self.scheme, self.scheme.view(False, self.dtype)
        if not isinstance(a, Array) and not fits_in_graph(memory, bytes_of(a)):
            rows = scipy.sparse.csr_array(a) if scheme.sparse else a
            a = await send_rows(self.client, rows, list(map(len, view.stripes)))
        sources = persist_from_client(
            self.client, [in_row_chunks(a, view.stripe_height)], not isinstance(a, Array)
        )
        grid = ChunkGrid(sources[0].__dask_keys__(), sources[0].chunks)
        piece_rows = grid.chunks[0][0] if scheme.borrowed else 0
        spec = CodedSpec(scheme.code, scheme.redundancy, scheme.n, view, grid, scheme.sparse, piece_rows)
        del a  # what was sent is freed stripe by stripe
        await self.lease.place(spec, sources, "Encoding")

    @property
    def name(self) -> str:
        return self.lease.name

    @property
    def client(self) -> Client:
        return self.lease.client

    @property
    def shape(self) -> tuple[int, int]:
        return self.scheme.shape

    @property
    def code(self) -> str:
        return "exact" if self.dtype.kind in "biu" and not self.scheme.sparse else self.scheme.code

    def status(self) -> DatasetStatus | str:
        return self.lease.status() or "released"

    def read(self) -> Array:
        layer = PlaceholderLayer(self.lease, "decoded", (), self.dtype)
        heights = [len(rows) for rows in self.scheme.view(False, self.dtype).stripes]
        for i, height in enumerate(heights):
            layer.add((i, 0), (height, self.shape[1]), 0.0, ReadRequest(i))
        meta = scipy.sparse.csr_array((0, 0), dtype=self.dtype) if self.scheme.sparse else None
        return layer.array((heights, self.shape[1:]), meta=meta)

    def multiply(self, transposed: bool, x: np.ndarray | Array, dtype: np.dtype, flip: bool) -> Array:
        """The matrix or its transpose times `x`; with `flip`, the transpose of that product."""
        view = self.scheme.view(transposed, stored_dtype(self.dtype, dtype))
        rows = view.shape[0]
        if x.size == 0:
            return da.zeros((0, rows) if flip else (rows, 0), dtype=dtype, chunks=-1)
        if isinstance(x, np.ndarray) and x.nbytes <= max(tuning.EMBEDDED_BYTES, self.scheme.chunk_bytes):
            x = np.array(x, order="C")  # solvers go on to overwrite theirs
        product = self._placeholders(view, x, dtype, flip)
        shortcut = self.shortcut(transposed, x, dtype, flip, product.name)
        return SteppedArray.of(product, shortcut) if shortcut else product

    def shortcut(
        self, transposed: bool, x: np.ndarray | Array, dtype: np.dtype, flip: bool, name: str = ""
    ) -> Shortcut | None:
        """The same product as a step, if it can be one."""
        view = self.scheme.view(transposed, stored_dtype(self.dtype, dtype))
        shape = (view.shape[0], *x.shape[1:])[:: -1 if flip else 1]
        nbytes = math.prod(shape) * dtype.itemsize
        if not (isinstance(x, np.ndarray) and x.size and self.scheme.suits_a_step(x.nbytes, nbytes)):
            return None
        request = ProductRequest(view, range(len(view.stripes)), dtype, flip)
        name = name or f"coded-matmul-{new_id()}"
        return Shortcut(self.lease, ProductStep(name, request, np.ascontiguousarray(x), shape))

    def _placeholders(self, view: EncodingView, x: np.ndarray | Array, dtype: np.dtype, flip: bool) -> Array:
        scheme, inner = self.scheme, view.shape[1]
        widest = max(1, scheme.chunk_bytes // (max(inner, view.stripe_height) * dtype.itemsize))
        operands: list[Any]
        if isinstance(x, np.ndarray) and x.nbytes <= tuning.EMBEDDED_BYTES and x.size <= widest * inner:
            operands, widths, dependencies = [x], x.shape[1:], []
        else:
            x = _in_columns(x, widest)
            operands = [TaskRef((x.name, *block)) for block in np.ndindex(x.numblocks)]
            widths, dependencies = x.chunks[1] if x.ndim == 2 else (), [x]

        # A placeholder has each worker read about one stripe's worth of bytes, and its result is no larger.
        stripes = view.stripes
        fitting = scheme.chunk_bytes // (view.stripe_height * max(widths or [1]) * dtype.itemsize)
        readable = scheme.chunk_bytes * scheme.k // (view.stripe_height * inner * view.dtype.itemsize)
        run = max(1, min(scheme.k if scheme.sparse else max(scheme.k, readable), fitting))
        runs = [range(first, min(len(stripes), first + run)) for first in range(0, len(stripes), run)]
        heights = [stripes[run[-1]].stop - stripes[run[0]].start for run in runs]

        layer = PlaceholderLayer(self.lease, "coded-matmul", (view.transposed, dtype, flip, x), dtype)
        step = -1 if flip else 1
        # How many entries a sparse row has is not known here, and time is learned for each operation.
        depth = 1 if scheme.sparse else inner
        for i, height in enumerate(heights):
            request = ProductRequest(view, runs[i], dtype, flip)
            for j, operand in enumerate(operands):
                block, shape = ((i, j), (height, widths[j])) if widths else ((i,), (height,))
                layer.add(block[::step], shape[::step], 2.0 * depth * math.prod(shape), request, operand)
        chunks = ((heights, widths) if widths else (heights,))[::step]
        reason = f"{self.name} was encoded with a redundancy of {scheme.redundancy}"
        layer.describe(map(sum, chunks), reason, self.code, scheme.k, scheme.n)
        return layer.array(chunks, dependencies)


@dataclass(frozen=True, eq=False)
class UncodedMatrix:
    """An ordinary persisted array, which is all that `encode` makes while `ccam.enabled` is false."""

    client: Client
    array: Array
    matmul: Callable[..., Array]
    code = None

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype.newbyteorder("=")

    def status(self) -> str:
        return "not coded (ccam.enabled was false)"

    def read(self) -> Array:
        return self.array.copy()

    def multiply(self, transposed: bool, x: np.ndarray | Array, dtype: np.dtype, flip: bool) -> Array:
        product = self.matmul(self.array.T if transposed else self.array, x, dtype=dtype)
        return product.T if flip else product

    def shortcut(self, transposed: bool, x: np.ndarray | Array, dtype: np.dtype, flip: bool) -> None:
        """It has no steps."""


def scheme_for(
    client: Client,
    a: Any,
    code: str,
    redundancy: int,
    workers: Collection[str],
    chunk_bytes: int,
    memory: Collection[WorkerMemory],
) -> MatrixScheme:
    """Raises `MemoryError` if even the smallest stripe is too much for the workers."""
    step = step_bytes(memory)
    if not is_sparse(a):
        scheme = MatrixScheme.dense(a.shape, code, redundancy, workers, chunk_bytes, step)
        if _is_persisted_by_rows(client, a):
            budget = min(parity_budget(memory), capacity(memory))
            scheme = scheme.borrowing(a.chunks[0], a.dtype, count_domains(workers, redundancy), budget)
        view = scheme.view(False, a.dtype)
        stripe = f"Encoding a stripe of {min(view.stripe_height, a.shape[0])} rows"
        require_capacity(memory, scheme.encoding_bytes(view), stripe, "Use a matrix with shorter rows")
        return scheme
    stripe_bytes = min(chunk_bytes, int(step / stripe_copies(1, 1 + redundancy, a.dtype)))
    # A mix of k sparse pieces has the entries of them all, so it is no smaller than a copy.
    pieces = a.npartitions if isinstance(a, Array) else bytes_of(a) // stripe_bytes
    return MatrixScheme(
        a.shape,
        "replication",
        redundancy,
        1,
        max(len(workers), pieces),
        min(chunk_bytes, step // 2),
        step,
        sparse=True,
    )


def _is_persisted_by_rows(client: Client, a: Any) -> bool:
    if not isinstance(a, Array) or a.numblocks[1] > 1 or not a.dtype.isnative:
        return False
    return all(has_parity(client, key) for key in flatten(a.__dask_keys__()))


def in_row_chunks(a: Any, height: int) -> Array:
    """A Dask array as it is, and any other matrix in chunks of whole rows."""
    if isinstance(a, Array):
        return a
    if not is_sparse(a):
        return da.from_array(a, chunks=(height, -1), name=False)
    a = scipy.sparse.csr_array(a)
    # Sliced here, or every task would be sent the whole matrix.
    parts = [a[top : top + height] for top in range(0, a.shape[0], height)]
    name = f"sparse-{new_id()}"
    chunks = tuple(part.shape[0] for part in parts), a.shape[1:]
    return Array({(name, i, 0): part for i, part in enumerate(parts)}, name, chunks, meta=a[:0, :0])


def _in_columns(x: np.ndarray | Array, widest: int) -> Array:
    """Chunks that span the inner axis, as every block does."""
    if isinstance(x, np.ndarray):
        return da.from_array(x, chunks=(-1, widest)[: x.ndim])
    keep = x.ndim == 1 or 0 < min(x.chunks[1]) <= max(x.chunks[1]) <= widest
    return x.rechunk({0: -1} if keep else {0: -1, 1: widest}, method="tasks")
