"""The bits that turn a close approximation of a float back into the float itself.

A value is measured in quanta, and its approximation is off by less than one. The residue holds the
whole number of quanta modulo 4, which fixes that number, and then the value's remaining mantissa bits.
Below one quantum it holds a flag for zero or else the whole bit pattern, so NaN and Inf survive too.
"""

from __future__ import annotations

import numpy as np

from dask_ccam._kernels.jit import lazy_kernel


def pack_residue(values: np.ndarray, scaled: np.ndarray, quanta: float) -> np.ndarray:
    """The residue, as 64-bit words.

    `scaled` is `values` times powers of two, and 0 where not finite. A unit of it has so many `quanta`.
    """
    patterns = _flat(values.view(f"u{values.itemsize}"), np.uint64)
    width = 8 * values.itemsize
    words = np.zeros(values.size * (width + 3) // 64 + 3, np.uint64)
    used = _pack(_flat(scaled, np.float64), quanta, patterns, words, np.finfo(values.dtype).nmant, width)
    return words[:used].copy()


def unpack_residue(
    words: np.ndarray, approximate: np.ndarray, exponents: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """The values, given about how many quanta each has. A quantum is 2 to the power of `exponents`."""
    quanta = _flat(approximate, np.float64).copy()
    patterns = np.zeros(quanta.size, np.uint64)
    padded = np.concatenate([words, np.zeros(3, np.uint64)])
    _unpack(quanta, patterns, padded, np.finfo(dtype).nmant, 8 * dtype.itemsize)
    values = np.ldexp(quanta.reshape(approximate.shape), exponents).astype(dtype, copy=False)
    verbatim = np.flatnonzero(patterns)
    values.reshape(-1).view(f"u{dtype.itemsize}")[verbatim] = patterns[verbatim]
    return values


def _flat(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.require(array, dtype, ["C", "A", "W"]).reshape(-1)


@lazy_kernel
def _pack(
    scaled: np.ndarray, unit: float, patterns: np.ndarray, words: np.ndarray, mantissa: int, width: int
) -> int:
    def put(bits: np.uint64, at: int) -> None:
        words[at >> 6] |= bits << np.uint64(at & 63)
        words[(at >> 6) + 1] |= (bits >> np.uint64(1)) >> np.uint64(63 - (at & 63))

    position = 0
    for i in range(scaled.size):
        quanta = scaled[i] * unit
        whole = np.int64(quanta)
        if whole != 0:
            bits = np.float64(quanta).view(np.int64)
            count = max(0, mantissa - int(((bits >> 52) & 2047) - 1023))
            rest = (bits >> (52 - mantissa)) & ((1 << count) - 1)
            put(np.uint64((whole & 3) | (rest << 2)), position)
            position += 2 + count
        elif patterns[i] == 0:
            position += 3
        else:
            put(np.uint64(4), position)
            put(patterns[i], position + 3)
            position += 3 + width
    return (position + 63) >> 6


@lazy_kernel
def _unpack(quanta: np.ndarray, patterns: np.ndarray, words: np.ndarray, mantissa: int, width: int) -> None:
    def peek(at: int) -> np.uint64:
        high = (words[(at >> 6) + 1] << np.uint64(1)) << np.uint64(63 - (at & 63))
        return (words[at >> 6] >> np.uint64(at & 63)) | high

    position = 0
    for i in range(quanta.size):
        if (position >> 6) + 3 > words.size:
            return  # a residue of other values, which the caller's checksum reports
        ahead = np.int64(peek(position))
        tag = ahead & 3
        whole = tag + 4 * np.int64(np.floor((quanta[i] - tag) / 4 + 0.5))
        if whole != 0:
            bits = np.float64(whole).view(np.int64)
            count = max(0, mantissa - int(((bits >> 52) & 2047) - 1023))
            rest = (ahead >> 2) & ((1 << count) - 1)
            quanta[i] = np.int64(bits | (rest << (52 - mantissa))).view(np.float64)
            position += 2 + count
        else:
            quanta[i] = 0.0
            position += 3
            if ahead & 4:
                spare = np.uint64(64 - width)
                patterns[i] = (peek(position) << spare) >> spare
                position += width
