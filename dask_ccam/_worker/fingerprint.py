"""A cheap digest of a chunk, to tell whether a recomputed one came out the same."""

from __future__ import annotations

import logging
import sys
import weakref
import zlib
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

STRIPE = 509  # words; prime, so that reordered rows or columns change the sums

_known: dict[int, tuple[weakref.ref[np.ndarray], int | None]] = {}


def fingerprint(chunk: Any) -> int | None:
    """None for all but dense, masked and sparse arrays of plain values in main memory. It never raises."""
    try:
        if isinstance(chunk, np.ma.MaskedArray):
            return _masked(chunk)
        if isinstance(chunk, np.ndarray):
            return _remembered(chunk)
        # A library that has not been imported has made no chunk.
        if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(chunk):
            return _scipy_sparse(chunk)
        if (pydata := sys.modules.get("sparse")) and isinstance(chunk, pydata.SparseArray):
            return _pydata_sparse(chunk)
    except Exception:
        logger.debug("A %s could not be fingerprinted", type(chunk), exc_info=True)
    return None


def _remembered(chunk: np.ndarray) -> int | None:
    identity = id(chunk)
    if (known := _known.get(identity)) and known[0]() is chunk:
        return known[1]
    digest = _dense(np.asarray(chunk))
    _known[identity] = (weakref.ref(chunk, lambda _: _known.pop(identity, None)), digest)
    return digest


def _dense(array: np.ndarray) -> int | None:
    if names := array.dtype.names:  # field by field, since there may be padding between them
        return _combine((names, array.shape), *(np.ascontiguousarray(array[name]) for name in names))
    # Extended precision has padding bytes of no fixed value.
    if array.dtype.hasobject or array.dtype.char in "gG":
        return None
    if not array.dtype.isnative:  # pickle may swap the bytes
        array = array.astype(array.dtype.newbyteorder("="), order="A")
    # A transfer keeps Fortran order, so that needs no copy; other layouts arrive as C order.
    fortran = array.flags.fnc
    header = repr((array.shape, array.dtype.str, fortran)).encode()
    data = np.ascontiguousarray(array.T if fortran else array).reshape(-1).view(np.uint8)
    whole = data.size - data.size % (8 * STRIPE)
    sums = data[:whole].view(np.uint64).reshape(-1, STRIPE).sum(axis=0)
    return zlib.crc32(header + sums.tobytes() + data[whole:].tobytes())


def _combine(header: object, *arrays: np.ndarray) -> int | None:
    digests = [_dense(array) for array in arrays]
    return None if None in digests else zlib.crc32(repr((header, digests)).encode())


def _positions(*indices: Any) -> list[np.ndarray]:
    """The width of sparse indices depends on how a chunk was made."""
    return [np.ascontiguousarray(each, dtype=np.int64) for each in indices]


def _masked(chunk: np.ma.MaskedArray) -> int | None:
    # What lies under the mask is arbitrary.
    values = chunk.filled(np.zeros((), chunk.dtype).flat[0])
    return _combine(chunk.shape, *map(np.ascontiguousarray, (values, np.ma.getmaskarray(chunk))))


def _scipy_sparse(chunk: Any) -> int | None:
    compressed = chunk.format in ("csr", "csc", "bsr")
    chunk = chunk if compressed else chunk.tocoo()
    if not chunk.has_canonical_format:  # SciPy sorts a matrix in place when it sees fit
        chunk = chunk.copy()
        chunk.sum_duplicates()
    positions = _positions(chunk.indices, chunk.indptr) if compressed else _positions(*chunk.coords)
    return _combine((chunk.format, tuple(map(int, chunk.shape))), chunk.data, *positions)


def _pydata_sparse(chunk: Any) -> int | None:
    if hasattr(chunk, "indptr"):
        positions = _positions(chunk.indices, chunk.indptr, chunk.compressed_axes or ())
    else:
        chunk = chunk.asformat("coo")
        positions = _positions(chunk.coords)
    return _combine(tuple(map(int, chunk.shape)), chunk.data, np.asarray(chunk.fill_value), *positions)
