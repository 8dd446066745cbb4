"""What the tasks of a plain product run."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_ccam import _events
from dask_ccam._codes.chunks import oriented
from dask_ccam._kernels import add_blocks, panel_product
from dask_ccam._kernels.foreign import in_type
from dask_ccam._kernels.strips import StripProduct, has_strips, rows_of
from dask_ccam._kernels.triangles import pack_triangle, unpack_triangle
from dask_ccam._worker.fingerprint import fingerprint


class Gift(NamedTuple):
    """Some strips of a panel that runs on another worker."""

    strips: range
    values: np.ndarray
    inputs: list[int | None]  # their fingerprints


class HelpedPanel:
    """A panel of which other workers may deliver some strips while it runs. It is its task's `Listener`."""

    def __init__(self, product: StripProduct, chunks: Sequence[Any]) -> None:
        self._product, self._chunks = product, chunks
        self._promised: frozenset[int] = frozenset()
        self._helpers: set[str] = set()
        self.gifts: deque[Gift] = deque()

    def status(self) -> list[float]:
        return self._product.left()

    def told(self, message: tuple[str, Sequence[int]]) -> None:
        """The task of this key has begun these strips."""
        helper, strips = message
        self._helpers.add(helper)
        self._promised = self._promised.union(strips)

    def fetched(self, values: Mapping[Any, Any]) -> None:
        self.gifts.extend(value for key, value in values.items() if key in self._helpers)

    def run(self) -> np.ndarray:
        """It never waits for help."""
        if watch := _events.watch.get():
            watch.listener = self
        while True:
            _events.checkpoint()
            while self.gifts:
                self._accept(self.gifts.popleft())
            if not self._product.step(self._promised):
                return self._product.out

    def _accept(self, gift: Gift) -> None:
        """An input that was computed again for the helper may have come out differently."""
        if None not in gift.inputs and gift.inputs == [fingerprint(chunk) for chunk in self._chunks]:
            self._product.fill(gift.strips, gift.values)


def multiply(
    lefts: Sequence[Any],
    rights: Sequence[Any],
    dtype: np.dtype,
    result_dtype: np.dtype,
    transposed: tuple[bool, bool],
) -> Any:
    """A panel of a product in `dtype`. Only an unfinished float16 sum has another `result_dtype`."""
    chunks = *lefts, *rights
    lefts, rights = _operands(lefts, rights, dtype, result_dtype, transposed)
    if result_dtype.kind == "f" and all(map(_is_stack_of_strided_dots, lefts, rights)):
        dots = (
            np.einsum("...ik,...kj", a, b, dtype=result_dtype, casting="same_kind")
            for a, b in zip(lefts, rights)
        )
        return functools.reduce(operator.iadd, dots)
    if has_strips(pairs := list(zip(lefts, rights, strict=True)), result_dtype):
        return HelpedPanel(StripProduct(pairs, result_dtype), chunks).run()
    return panel_product(lefts, rights, result_dtype)


def multiply_strips(
    strips: range,
    lefts: Sequence[Any],
    rights: Sequence[Any],
    dtype: np.dtype,
    result_dtype: np.dtype,
    transposed: tuple[bool, bool],
) -> Gift:
    """Part of what `multiply` makes of the same arguments."""
    inputs = [fingerprint(chunk) for chunk in (*lefts, *rights)]
    lefts, rights = _operands(lefts, rights, dtype, result_dtype, transposed)
    rows = rows_of(strips, len(lefts[0]))
    values = panel_product([left[rows] for left in lefts], rights, result_dtype)
    return Gift(strips, values, inputs)


def add(partials: Sequence[Any], dtype: np.dtype, result_dtype: np.dtype) -> Any:
    return in_type(add_blocks(partials, dtype), result_dtype)


def multiply_triangle(*arguments: Any) -> Any:
    """`multiply` for a part of a symmetric block, which travels as one triangle."""
    part = multiply(*arguments)
    return pack_triangle(part) if type(part) is np.ndarray else part


def add_triangles(
    partials: Sequence[Any], dtype: np.dtype, result_dtype: np.dtype, side: int, final: bool
) -> Any:
    if all(part.ndim == 1 for part in partials):
        total = add(partials, dtype, result_dtype)
        return unpack_triangle(total, side) if final else total
    # Some chunks are not of the type that their array declares, so their products were left whole.
    whole = [unpack_triangle(part, side) if part.ndim == 1 else part for part in partials]
    return add(whole, dtype, result_dtype)


def mirror(block: Any) -> Any:
    return block.T


def fold(chunk: Any, piece: tuple[slice, ...] | None, groups: tuple[tuple[int, ...], ...]) -> Any:
    """A piece of a chunk, with each group of axes merged into one."""
    if piece is not None:
        # SciPy's other formats cannot be sliced, or only slowly.
        sliceable = chunk.tocsr() if _is_unsliceable(chunk) else chunk
        chunk = sliceable[piece]
    order = tuple(axis for group in groups for axis in group)
    if order != tuple(range(len(order))):
        chunk = chunk.T if len(order) == 2 else chunk.transpose(order)
    if all(len(group) == 1 for group in groups):
        return chunk
    lengths = iter(chunk.shape)
    return chunk.reshape(tuple(int(np.prod([next(lengths) for _ in group])) for group in groups))


def unfold(block: Any, splits: tuple[tuple[int, ...] | None, ...], order: tuple[int, ...]) -> Any:
    """Each axis is split into these lengths. None keeps it, which works without knowing its length."""
    shape = tuple(n for own, split in zip(block.shape, splits) for n in ((own,) if split is None else split))
    block = block.reshape(shape)
    if not shape:
        return block[()]
    return block if order == tuple(range(len(order))) else block.transpose(order)


def _is_stack_of_strided_dots(left: Any, right: Any) -> bool:
    """As in einsum's "ij,ij->j". BLAS would take them one by one, missing the cache at every element."""
    if type(left) is not np.ndarray or type(right) is not np.ndarray or max(left.ndim, right.ndim) == 2:
        return False
    is_strided = left.strides[-1] != left.itemsize or right.strides[-2] != right.itemsize
    return left.shape[-2] == right.shape[-1] == 1 and is_strided


def _is_unsliceable(chunk: Any) -> bool:
    return "scipy.sparse" in type(chunk).__module__ and chunk.format not in ("csr", "csc")


def _operands(
    lefts: Sequence[Any],
    rights: Sequence[Any],
    dtype: np.dtype,
    result_dtype: np.dtype,
    transposed: tuple[bool, bool],
) -> tuple[Sequence[Any], Sequence[Any]]:
    if result_dtype != dtype:
        lefts, rights = ([in_type(x, dtype) for x in side] for side in (lefts, rights))
    return oriented(lefts, rights, transposed)
