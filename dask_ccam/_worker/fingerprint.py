"""A cheap digest of a chunk, to tell whether a recomputed one came out the same."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import numpy as np

STRIPE = 509  # words; prime, so that reordered rows or columns change the sums

_known: dict[int, tuple[weakref.ref[np.ndarray], int]] = {}


def _digest(array: np.ndarray) -> int:
    # Fortran order must not matter, and a transfer keeps it; other layouts arrive as C order.
    if array.flags.f_contiguous:
        array = array.T
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = data.size - data.size % (8 * STRIPE)
    sums = data[:whole].view(np.uint64).reshape(-1, STRIPE).sum(axis=0)
    return zlib.crc32(data[whole:].tobytes(), zlib.crc32(sums.tobytes()))


def fingerprint(chunk: Any) -> int | None:
    """None for chunks that cannot be read cheaply here, such as those on a GPU."""
    if not isinstance(chunk, np.ndarray):
        stored = getattr(chunk, "data", None)  # the values of a sparse chunk
        return fingerprint(stored) if isinstance(stored, np.ndarray) else None
    # Extended precision has padding bytes of no fixed value.
    if chunk.dtype.hasobject or chunk.dtype.char in "gG":
        return None
    identity = id(chunk)
    if (known := _known.get(identity)) and known[0]() is chunk:
        return known[1]
    digest = _digest(np.asarray(chunk))
    _known[identity] = (weakref.ref(chunk, lambda _: _known.pop(identity, None)), digest)
    return digest
