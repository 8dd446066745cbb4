"""A systematic erasure code on bytes: any k of k + s shards give back the k originals exactly.

Byte i of a parity depends only on byte i of each original. So the same selection of bytes from every
shard, such as a slice of equally shaped arrays, is again a stripe of this code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dask_ccam._codes.exact import field_powers
from dask_ccam._kernels.galois import mix_bytes

MAX_SHARDS = 256


_POWERS = field_powers(8).tolist()  # modulo the kernel's polynomial, which is the least primitive one
_LOGARITHMS = {power: exponent for exponent, power in enumerate(_POWERS)}


def _times(a: int, b: int) -> int:
    return _POWERS[(_LOGARITHMS[a] + _LOGARITHMS[b]) % 255] if a and b else 0


def _inverse(a: int) -> int:
    return _POWERS[-_LOGARITHMS[a] % 255]


def shard_weights(index: int, k: int) -> list[int]:
    """The weights of the k originals in a shard. Shards from k on are parities.

    Those form a Cauchy matrix under a row of ones. Its points make the second row 1, 2, 3..., because
    the kernel's time grows with the bits of a weight.
    """
    if not 0 <= index < MAX_SHARDS:
        raise ValueError(f"a stripe has at most {MAX_SHARDS} shards, so there is no shard {index}")
    if index <= k:
        return [int(index in (j, k)) for j in range(k)]
    point = 0 if index == k + 1 else _inverse(index - 1)
    return [_inverse(point ^ _inverse(j + 1)) for j in range(k)]


def encode_shard(originals: Sequence[np.ndarray], index: int) -> np.ndarray:
    """Shard `index` of flat uint8 arrays. It is as long as the longest of them."""
    return mix_bytes(shard_weights(index, len(originals)), originals, max(map(len, originals)))


def decode_shard(shards: Mapping[int, np.ndarray], k: int, index: int, length: int) -> np.ndarray:
    """The first `length` bytes of shard `index`, from any k others by their indices."""
    if len(shards) < k:
        raise ValueError(f"decoding needs {k} shards, but has {len(shards)}")
    basis = sorted(shards)[:k]
    return mix_bytes(_solve(basis, index), [shards[i] for i in basis], length)


def _solve(basis: Sequence[int], index: int) -> list[int]:
    """The weights of the basis in a shard, by Gauss-Jordan elimination."""
    k = len(basis)
    rows = [list(row) for row in zip(*(shard_weights(i, k) for i in (*basis, index)))]
    for column in range(k):
        pivot = next(i for i in range(column, k) if rows[i][column])
        rows[column], rows[pivot] = rows[pivot], rows[column]
        scale = _inverse(rows[column][column])
        rows[column] = [_times(scale, value) for value in rows[column]]
        for i, row in enumerate(rows):
            if i != column and row[column]:
                rows[i] = [value ^ _times(row[column], other) for value, other in zip(row, rows[column])]
    return [row[k] for row in rows]
