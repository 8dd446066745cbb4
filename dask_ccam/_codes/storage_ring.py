"""The exact integer code, applied to pieces of a stripe. It commutes with a product on the right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dask_ccam._codes.exact import get_exact_code


def slice_count(k: int, n: int) -> int:
    """The row slices of a piece, between which the code's coefficients act."""
    return 1 if k in (1, n) else get_exact_code(k, 1, n - k).slices[0]


def parity(pieces: Sequence[np.ndarray], index: int, n: int, height: int, dtype: np.dtype) -> np.ndarray:
    """Block `index` of n, with `height` rows. The first k are the pieces, padded with zeros."""
    k, d = len(pieces), slice_count(len(pieces), n)
    if index < k:
        return _combine(pieces[index : index + 1], np.ones((1, 1, 1), np.uint64), height, dtype)
    return _combine(pieces, get_exact_code(k, 1, n - k).generator[index - k].reshape(d, k, d), height, dtype)


def recover(
    known: Mapping[int, np.ndarray], parities: Mapping[int, np.ndarray], k: int, n: int
) -> dict[int, np.ndarray]:
    """The pieces that are not known, padded, from as many parities."""
    code, blocks, like = get_exact_code(k, 1, n - k), {**known, **parities}, next(iter(parities.values()))
    return {
        j: _combine(list(blocks.values()), code.weights(j, list(blocks)), len(like), like.dtype)
        for j in range(k)
        if j not in known
    }


def _combine(blocks: Sequence[np.ndarray], weights: np.ndarray, height: int, dtype: np.dtype) -> np.ndarray:
    """`weights` is indexed by a slice of the result, a block and a slice of that block."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    out, step = np.zeros((height, *blocks[0].shape[1:]), unsigned), height // len(weights)
    factors = weights.astype(unsigned)
    for target, block, source in np.argwhere(factors):
        term = blocks[block][source * step : (source + 1) * step].view(unsigned)
        factor = factors[target, block, source]
        out[target * step : target * step + len(term)] += term if factor == 1 else factor * term
    return out.view(dtype)
