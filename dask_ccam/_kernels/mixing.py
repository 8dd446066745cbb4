"""Weighted sums of blocks, which is all that encoding and decoding are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dask_ccam._events import checkpoint
from dask_ccam._kernels.dtypes import unsigned, working_dtype
from dask_ccam._kernels.foreign import beside, is_on_device, is_sparse, to_host
from dask_ccam._kernels.jit import BackgroundKernel

_STRIP_BYTES = 2**19  # NumPy's stand-in works on strips that stay in the cache
_MIN_COMPILED_SIZE = 1024  # below it, describing the blocks to the kernel takes longer than NumPy does

_mix = BackgroundKernel("mix")


class _Mixture(NamedTuple):
    """The arguments of `combine`, cropped and cast. Scales have one row for each block."""

    out: Any
    blocks: list[Any]
    weights: np.ndarray
    row_scales: np.ndarray | None
    column_scales: np.ndarray | None
    out_row_scale: np.ndarray | None
    out_column_scale: np.ndarray | None

    @property
    def factors(self) -> tuple[Any, ...]:
        return self[2:]


def combine(
    blocks: Sequence[Any],
    weights: Any,
    shape: Sequence[int],
    dtype: DTypeLike,
    row_scales: Any = None,
    column_scales: Any = None,
    out_row_scale: Any = None,
    out_column_scale: Any = None,
) -> Any:
    """The sum of `weights[i] * row_scales[i][:, None] * blocks[i] * column_scales[i]`, as a fresh array.

    Each block is padded with zeros or cropped to the 2-D `shape`, and the sum is multiplied by
    `out_column_scale` and `out_row_scale[:, None]`. Any scale may be None. A zero in `weights`,
    `row_scales` or `column_scales` leaves its elements out, even if they are NaN or infinite.
    Integers wrap.
    """
    working = working_dtype(dtype)
    _check(blocks, weights, shape, working)
    height, width = shape
    device = next(filter(is_on_device, blocks), None)
    arithmetic = unsigned(working) if working.kind in "iu" else working
    factors = _factors(weights, arithmetic)
    used = np.flatnonzero(factors).tolist()
    cropped = [beside(blocks[i], device)[:height, :width] for i in used]
    mixture = _Mixture(
        np.empty(shape, arithmetic) if device is None else np.empty(shape, arithmetic, like=device),
        cropped,
        factors[used],
        _scale_table(row_scales, used, [block.shape[0] for block in cropped], height, arithmetic),
        _scale_table(column_scales, used, [block.shape[1] for block in cropped], width, arithmetic),
        None if out_row_scale is None else _scale(out_row_scale, height, arithmetic),
        None if out_column_scale is None else _scale(out_column_scale, width, arithmetic),
    )
    checkpoint()
    if device is not None:
        _mix_in_strips(mixture, max(height, 1))
    elif height and width:
        mixture, transposed = _along_memory(mixture)
        _mix_on_host(_as_real(mixture))
        if transposed:
            return mixture.out.T.view(working).astype(dtype, copy=False)
    return mixture.out.view(working).astype(dtype, copy=False)


def warm() -> None:
    """Load the kernel for float64 blocks now, instead of once NumPy has stood in for a while."""
    _mix.load(mix_signature(np.dtype(np.float64), np.dtype(np.float64)))


def _check(blocks: Sequence[Any], weights: Any, shape: Sequence[int], dtype: np.dtype) -> None:
    if dtype.kind not in "iufc":
        raise TypeError(f"blocks cannot be combined in {dtype}; that needs a numeric type")
    if len(blocks) != len(weights):
        raise ValueError(f"there are {len(blocks)} blocks but {len(weights)} weights")
    if len(shape) != 2 or any(block.ndim != 2 for block in blocks):
        raise ValueError("only two-dimensional blocks can be combined")
    for block in blocks:
        if is_sparse(block) or isinstance(block, np.ma.MaskedArray):
            raise TypeError(f"only dense blocks can be combined, not {type(block).__name__}")


def _factors(values: Any, dtype: np.dtype) -> np.ndarray:
    """Weights or scales on the host, in `dtype`. Real ones stay real for complex blocks."""
    values = to_host(values)
    if dtype.kind == "u":
        if isinstance(values, np.ndarray) and values.dtype.kind in "biu":
            return values.astype(dtype)
        # One by one, since NumPy would turn a list that mixes large and negative integers into floats.
        if any(value != int(value) for value in values):
            raise ValueError("integer blocks need whole weights and scales")
        return np.array([int(value) % 2**64 for value in values], np.uint64).astype(dtype)
    values = np.asarray(values)
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"complex weights or scales cannot give a {dtype} result")
    return values.astype(dtype if values.dtype.kind == "c" else np.finfo(dtype).dtype)


def _scale(values: Any, length: int, dtype: np.dtype) -> np.ndarray:
    if len(values) < length:
        raise ValueError(f"{len(values)} scales are too few for {length} rows or columns")
    return _factors(values[:length], dtype)


def _scale_table(
    scales: Any, used: list[int], lengths: Sequence[int], longest: int, dtype: np.dtype
) -> np.ndarray | None:
    if scales is None:
        return None
    given = {
        row: _scale(scales[index], length, dtype)
        for row, (index, length) in enumerate(zip(used, lengths))
        if scales[index] is not None
    }
    if not given:
        return None
    table = np.ones((len(used), longest), np.result_type(*{scale.dtype for scale in given.values()}))
    for row, scale in given.items():
        table[row, : len(scale)] = scale
    return table


def _along_memory(mixture: _Mixture) -> tuple[_Mixture, bool]:
    """The transposed problem if that makes the rows long and contiguous, and whether it does."""
    height, width = mixture.out.shape
    by_columns = sum(abs(block.strides[0]) < abs(block.strides[1]) for block in mixture.blocks)
    if height == 1 or (width > 1 and 2 * by_columns <= len(mixture.blocks)):
        return mixture, False
    transposed = _Mixture(
        mixture.out.reshape(width, height),
        [block.T for block in mixture.blocks],
        mixture.weights,
        mixture.column_scales,
        mixture.row_scales,
        mixture.out_column_scale,
        mixture.out_row_scale,
    )
    return transposed, True


def _as_real(mixture: _Mixture) -> _Mixture:
    """Complex blocks with real factors are real blocks of twice the width."""
    if (
        mixture.out.dtype.kind != "c"
        or any(map(np.iscomplexobj, mixture.factors))
        or any(block.dtype.kind != "c" or block.strides[1] != block.itemsize for block in mixture.blocks)
    ):
        return mixture
    across, out_across = mixture.column_scales, mixture.out_column_scale
    return mixture._replace(
        out=mixture.out.view(mixture.out.real.dtype),
        blocks=[block.view(block.real.dtype) for block in mixture.blocks],
        column_scales=None if across is None else across.repeat(2, axis=1),
        out_column_scale=None if out_across is None else out_across.repeat(2),
    )


def mix_signature(source: np.dtype, out: np.dtype) -> str:
    vector, matrix = f"{out}[::1]", f"{out}[:, ::1]"
    return f"void({matrix}, {source}[::1], intp[:, ::1], {vector}, {matrix}, {matrix}, {vector}, {vector})"


def _compilable_source(mixture: _Mixture) -> np.dtype | None:
    """The blocks' one type, if the compiled kernel can read them."""
    out, blocks = mixture.out, mixture.blocks
    if out.size < _MIN_COMPILED_SIZE or not blocks:
        return None
    source = blocks[0].dtype
    if not all(block.dtype == source and block.flags.aligned for block in blocks) or not source.isnative:
        return None
    if source.kind in "biu" and (out.dtype.kind == "u" or out.dtype.char in "fd"):
        return np.dtype(np.uint8) if source.kind == "b" else source
    return source if source.char in "fd" and out.dtype.char in "fd" else None


def _mix_on_host(mixture: _Mixture) -> None:
    out = mixture.out
    strip = max(1, _STRIP_BYTES // out[0].nbytes)
    if (source := _compilable_source(mixture)) is None:
        _mix_in_strips(mixture, strip)
    elif kernel := _mix.ready(signature := mix_signature(source, out.dtype)):
        table = [(b.ctypes.data, *b.shape, b.strides[0], b.strides[1] // b.itemsize) for b in mixture.blocks]
        factors = [
            np.empty((0,) * ndim, out.dtype) if factor is None else factor
            for factor, ndim in zip(mixture.factors, (1, 2, 2, 1, 1))
        ]
        kernel(out, np.empty(0, source), np.array(table, np.intp), *factors)
    else:
        with _mix.standing_in(signature):
            _mix_in_strips(mixture, strip)


def _mix_in_strips(mixture: _Mixture, strip: int) -> None:
    """The arithmetic of `loops.mix` in the same order, so with the same bits, in NumPy or CuPy."""
    out = mixture.out
    scratch = np.empty_like(out[:strip])
    with np.errstate(all="ignore"):
        for start in range(0, len(out), strip):
            total = out[start : start + strip]
            total[...] = 0
            for index, block in enumerate(mixture.blocks):
                part = block[start : start + strip].astype(out.dtype, copy=False)
                height, width = part.shape
                term = scratch[:height, :width]
                scales = []
                if mixture.row_scales is not None:
                    scales.append(mixture.row_scales[index, start : start + height, None])
                if mixture.column_scales is not None:
                    scales.append(mixture.column_scales[index, :width])
                for scale in scales:
                    part = np.multiply(part, beside(scale, out), out=term)
                np.multiply(part, mixture.weights[index], out=term)
                for scale in scales:
                    if not scale.all():
                        np.copyto(term, 0, where=beside(scale == 0, out))
                total[:height, :width] += term
            if mixture.out_column_scale is not None:
                total *= beside(mixture.out_column_scale, out)
            if mixture.out_row_scale is not None:
                total *= beside(mixture.out_row_scale[start : start + strip, None], out)
