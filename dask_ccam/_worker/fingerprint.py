"""A digest of any value, to tell whether a recomputed or fetched one is the same."""

from __future__ import annotations

import functools
import io
import logging
import math
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from dask_ccam._clock import thread_time

logger = logging.getLogger(__name__)

SCALARS = frozenset({int, float, bool, complex, type(None)})
PIECE = 1 << 22  # bytes of a strided array that are copied at a time


def fingerprint(value: Any, seconds: float = math.inf) -> int | None:
    """Equal digests mean equal values, but equal values may be built differently. It never raises.

    None if the value cannot be pickled, or if its Python objects take more than `seconds`. Arrays are
    read in place, at the speed of memory, and do not count.
    """
    if type(value) in SCALARS:
        return xxhash.xxh3_64_intdigest(pickle.dumps(value, 5))
    # Which equal objects are one and the same changes in a transfer, so that is left out but for cycles.
    for as_tree in (True, False):
        try:
            digest = _Digest(seconds, as_tree)
            digest.dump(value)
            return digest.hash.intdigest()
        except (RecursionError, ValueError):
            continue
        except Exception:
            logger.debug("A %s could not be fingerprinted", type(value), exc_info=True)
            break
    return None


class _Sink:
    """The file that a `_Digest` writes to."""

    def __init__(self, seconds: float) -> None:
        self.hash = xxhash.xxh3_64()
        self.deadline = thread_time() + seconds

    def write(self, data: Any) -> None:
        if thread_time() > self.deadline:
            raise TimeoutError
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Digest(pickle.Pickler):
    """Pickles a value into a hash, leaving out how its arrays happen to be stored."""

    def __init__(self, seconds: float, as_tree: bool) -> None:
        self._sink = _Sink(seconds)
        self.hash = self._sink.hash
        super().__init__(self._sink, protocol=5)
        self.fast = as_tree

    def reducer_override(self, obj: Any) -> Any:
        if obj is tuple:
            return NotImplemented
        if (parts := self._parts(obj)) is not None:
            return tuple, tuple(parts)
        return _without_caches(obj)

    def _parts(self, obj: Any) -> tuple[Any, ...] | None:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return self._dense(obj)
        if isinstance(obj, type | ModuleType):  # by name, since one from a notebook cannot be imported
            return str(getattr(obj, "__module__", "")), getattr(obj, "__qualname__", obj.__name__)
        if kind is FunctionType:
            name = obj.__module__, obj.__qualname__
            if "<" not in obj.__qualname__:
                return name
            held = [cell.cell_contents for cell in obj.__closure__ or ()]
            return *name, obj.__code__.co_code, repr(obj.__code__.co_consts), obj.__defaults__, held
        if hasattr(kind, "__cuda_array_interface__") and hasattr(obj, "__cuda_array_interface__"):
            raise TypeError("pickling would copy it off its GPU")
        if isinstance(obj, np.ma.MaskedArray):  # what lies under the mask is arbitrary
            values = obj.filled(np.zeros((), obj.dtype).flat[0])
            return "masked", *map(np.ascontiguousarray, (values, np.ma.getmaskarray(obj)))
        if isinstance(obj, io.BytesIO | io.StringIO):
            return kind, obj.getvalue(), obj.tell()
        describe = _LIBRARIES.get(kind.__module__.partition(".")[0])
        return describe(obj) if describe else None

    def _dense(self, array: np.ndarray) -> tuple[Any, ...]:
        if names := array.dtype.names:  # field by field, since there may be padding between them
            return names, array.shape, *(np.ascontiguousarray(array[name]) for name in names)
        if array.dtype.hasobject or array.dtype.kind == "T":
            return array.shape, array.ravel().tolist()
        if array.dtype.char in "gG":  # extended precision has padding bytes of no fixed value
            rounded = array.astype(complex)
            return array.dtype.char, rounded, (array - rounded).astype(complex)
        start, digest, native = thread_time(), xxhash.xxh3_64(), array.dtype.newbyteorder("=")
        # A transfer keeps Fortran order, so that needs no copy; other layouts arrive as C order.
        fortran = array.flags.fnc
        rows = np.atleast_1d(array.T if fortran else array)
        step = max(1, PIECE * len(rows) // max(1, rows.nbytes))
        for row in range(0, len(rows), step):  # pickle may swap the bytes too
            digest.update(
                np.ascontiguousarray(rows[row : row + step], native).reshape(-1).view(np.uint8).data
            )
        self._sink.deadline += thread_time() - start
        return array.shape, native.str, fortran, digest.intdigest()


@functools.lru_cache(maxsize=256)
def _cached_properties(kind: type) -> frozenset[str]:
    members = (item for cls in kind.__mro__ for item in vars(cls).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))


def _without_caches(obj: Any) -> Any:
    """Reading a Zarr array fills some, for one."""
    kind: type = type(obj)
    if not (cached := _cached_properties(kind)) or isinstance(reduced := obj.__reduce_ex__(5), str):
        return NotImplemented
    func, args, state, *items = (*reduced, None) if len(reduced) == 2 else reduced
    if type(state) is dict:
        state = {name: value for name, value in state.items() if name not in cached} or None
    return func, args, state, *items


def _positions(*indices: Any) -> list[np.ndarray]:
    """The width of sparse indices depends on how a chunk was made."""
    return [np.ascontiguousarray(each, dtype=np.int64) for each in indices]


def _scipy(chunk: Any) -> tuple[Any, ...] | None:
    if not type(chunk).__module__.startswith("scipy.sparse") or not sys.modules["scipy.sparse"].issparse(
        chunk
    ):
        return None
    compressed = chunk.format in ("csr", "csc", "bsr")
    chunk = chunk if compressed else chunk.tocoo()
    if not chunk.has_canonical_format:  # SciPy sorts a matrix in place when it sees fit
        chunk = chunk.copy()
        chunk.sum_duplicates()
    positions = _positions(chunk.indices, chunk.indptr) if compressed else _positions(*chunk.coords)
    return chunk.format, tuple(map(int, chunk.shape)), chunk.data, *positions


def _pydata_sparse(chunk: Any) -> tuple[Any, ...] | None:
    if not isinstance(chunk, sys.modules["sparse"].SparseArray):
        return None
    if hasattr(chunk, "indptr"):
        positions = _positions(chunk.indices, chunk.indptr, chunk.compressed_axes or ())
    else:
        chunk = chunk.asformat("coo")
        positions = _positions(chunk.coords)
    return tuple(map(int, chunk.shape)), chunk.data, np.asarray(chunk.fill_value), *positions


def _pandas(obj: Any) -> tuple[Any, ...] | None:
    """Column by column, since pandas regroups a frame's blocks when it sees fit."""
    pandas = sys.modules["pandas"]

    def values(column: Any) -> Any:
        return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array

    if isinstance(obj, pandas.DataFrame):
        return type(obj), obj.attrs, obj.index, obj.columns, [values(column) for _, column in obj.items()]
    if isinstance(obj, pandas.Series):
        return type(obj), obj.attrs, obj.index, obj.name, values(obj)
    return None


def _xarray(obj: Any) -> tuple[Any, ...] | None:
    if type(obj).__name__ in ("Dataset", "Variable", "IndexVariable"):
        _ = obj.attrs, obj.encoding  # each is None until it is first asked for
    # The locks of a file come out of a transfer in any order.
    return ("lock",) if type(obj).__module__ == "xarray.backends.locks" else None


_LIBRARIES: dict[str, Callable[[Any], tuple[Any, ...] | None]] = {
    "scipy": _scipy,
    "sparse": _pydata_sparse,
    "pandas": _pandas,
    "xarray": _xarray,
}
