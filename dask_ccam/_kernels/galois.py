"""Weighted sums of byte strings over GF(256). A weight is applied bit by bit, by XOR and doubling."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_ccam._kernels.jit import BackgroundKernel

POLYNOMIAL = 0x11D
_TILE = 1 << 18  # bytes of each row that are worked on at a time, so that they stay in the cache
_SIGNATURE = "void(uint8[::1], Array(uint8, 1, 'C', readonly=True), int64)"


_kernel = BackgroundKernel("add_multiple")


def mix_bytes(weights: Sequence[int], rows: Sequence[np.ndarray], length: int) -> np.ndarray:
    """The first `length` bytes of the weighted sum of flat uint8 `rows`. Short rows end in zeros."""
    out = np.empty(length, np.uint8)
    for start in range(0, length, _TILE):
        total = out[start : start + _TILE]
        total.fill(0)  # reading `np.zeros` before writing it would fault each page twice
        terms = [(weight, row[start : start + len(total)]) for weight, row in zip(weights, rows) if weight]
        if compiled := _kernel.ready(_SIGNATURE):
            for weight, tile in terms:
                compiled(total, np.ascontiguousarray(tile), weight)
        else:
            with _kernel.standing_in(_SIGNATURE):
                _mix_in_numpy(total, terms)
    return out


def _mix_in_numpy(total: np.ndarray, terms: Sequence[tuple[int, np.ndarray]]) -> None:
    """Horner's rule over the bits of the weights, into a `total` of zeros."""
    carries = np.empty_like(total)
    for bit in reversed(range(max((weight for weight, _ in terms), default=0).bit_length())):
        for weight, tile in terms:
            if weight >> bit & 1:
                total[: len(tile)] ^= tile
        if bit:
            np.less(total.view(np.int8), 0, out=carries.view(bool))
            carries *= POLYNOMIAL & 0xFF
            total += total
            total ^= carries
