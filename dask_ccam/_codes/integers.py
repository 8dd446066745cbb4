"""Parities of integer blocks, and decoding from them.

The arithmetic is exact, so the only way to go wrong is to mix blocks that were made from different
versions of an input. Against that, a parity carries a fingerprint (U A) (B V) of each block, for random
0/1 matrices U and V.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_ccam._codes.chunks import Chunks, transposed
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.exact import ExactCode
from dask_ccam._kernels import add_blocks, combine, panel_product
from dask_ccam._kernels.foreign import to_host

_PROBES = 32  # each misses a given error at most half the time, so a wrong block passes 2 in 2**32 times
_SEED = 0x7072696E74


@dataclass(frozen=True)
class IntegerParity:
    """A coded matrix of integers."""

    value: Any
    fingerprints: np.ndarray  # [r, c, probe, probe]

    @property
    def nbytes(self) -> int:
        return self.value.nbytes + self.fingerprints.nbytes


def _probes(length: int, side: int) -> np.ndarray:
    return np.random.default_rng([_SEED, length, side]).integers(0, 2, (_PROBES, length), bool).view(np.uint8)


def _probe_rows(matrix: Any, dtype: np.dtype) -> np.ndarray:
    return to_host(panel_product([_probes(matrix.shape[0], 0)], [matrix], dtype))


def _probe_columns(matrix: Any, dtype: np.dtype) -> np.ndarray:
    return to_host(panel_product([matrix], [_probes(matrix.shape[1], 1).T], dtype))


def fingerprints(lefts: Chunks, rights: Chunks, dtype: np.dtype) -> np.ndarray:
    left = [np.vstack([_probe_rows(a, dtype) for a in chunks]) for chunks in zip(*lefts)]
    right = [np.hstack([_probe_columns(b, dtype) for b in chunks]) for chunks in zip(*rights)]
    return panel_product(left, right, dtype).reshape(len(lefts), _PROBES, len(rights), _PROBES).swapaxes(1, 2)


def parity(code: ExactCode, index: int, lefts: Chunks, rights: Chunks, dtype: np.dtype) -> IntegerParity:
    """The parity of that `index`, counted from 0, over these inner chunks."""
    value = None
    for left_weights, right_weights in code.parities[index]:
        left = _encode(lefts, left_weights, dtype)
        right = [chunk.T for chunk in _encode(transposed(rights), right_weights, dtype)]
        term = panel_product(left, right, dtype)
        value = term if value is None else add_blocks([value, term], dtype)
    return IntegerParity(value, fingerprints(lefts, rights, dtype))


def _encode(chunks: Chunks, weights: np.ndarray, dtype: np.dtype) -> Sequence[Any]:
    if len(chunks) == 1:
        return chunks[0]
    slices = weights.shape[1]
    step = -(-max(line[0].shape[0] for line in chunks) // slices)
    encoded = []
    for mixed in zip(*chunks):
        pieces = [chunk[i * step : (i + 1) * step] for chunk in mixed for i in range(slices)]
        shape = (step, mixed[0].shape[1])
        encoded.append(
            _join([combine(pieces, weights[:, i].ravel(), shape, dtype) for i in range(slices)], 0)
        )
    return encoded


def _join(pieces: Sequence[Any], axis: int) -> Any:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def add(parts: Sequence[IntegerParity]) -> IntegerParity:
    dtype = parts[0].value.dtype
    value = add_blocks([part.value for part in parts], dtype)
    return IntegerParity(value, add_blocks([part.fingerprints for part in parts], dtype))


def decode(
    code: ExactCode, target: int, shape: tuple[int, int], arrived: Sequence[int], blocks: Sequence[Any]
) -> Any:
    """Plain product `target` from exactly k blocks, which are parities or bare plain products."""
    witness = next(block for block in blocks if isinstance(block, IntegerParity))
    dtype, (d, e) = witness.value.dtype, code.slices
    height, width = witness.value.shape[0] // d, witness.value.shape[1] // e
    values = [block.value if isinstance(block, IntegerParity) else block for block in blocks]
    corners = [(i * height, j * width) for i in range(d) for j in range(e)]
    tiles = [value[top : top + height, left : left + width] for value in values for top, left in corners]

    decoded_tiles = []
    for (top, left), weights in zip(corners, code.weights(target, arrived)):
        size = (min(height, max(0, shape[0] - top)), min(width, max(0, shape[1] - left)))
        decoded_tiles.append(combine(tiles, weights.ravel(), size, dtype))
    decoded = _join([_join(decoded_tiles[i * e : (i + 1) * e], 1) for i in range(d)], 0)

    expected = witness.fingerprints[divmod(target, witness.fingerprints.shape[1])]
    if not np.array_equal(_probe_columns(_probe_rows(decoded, dtype), dtype), expected):
        raise InaccurateDecode("the blocks were made from different versions of an input")
    return decoded
