"""The loop behind `galois.py`, which numba compiles."""

from __future__ import annotations

import numpy as np
from numpy import uint8


def add_multiple(total: np.ndarray, row: np.ndarray, weight: int) -> None:
    """Add `weight` times `row` to the start of `total`. Fixed counts of bits let the loops be vectorised."""
    if weight == 1:
        for i in range(len(row)):
            total[i] ^= row[i]
    elif weight < 16:
        for i in range(len(row)):
            product = uint8(0)
            for bit in range(3, -1, -1):
                product = uint8(uint8(product << 1) ^ (0x1D if product > 127 else 0))
                product = uint8(product ^ (row[i] & uint8(-(weight >> bit & 1))))
            total[i] ^= product
    else:
        for i in range(len(row)):
            product = uint8(0)
            for bit in range(7, -1, -1):
                product = uint8(uint8(product << 1) ^ (0x1D if product > 127 else 0))
                product = uint8(product ^ (row[i] & uint8(-(weight >> bit & 1))))
            total[i] ^= product
