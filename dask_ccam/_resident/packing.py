"""Take any chunk apart into bytes, on a worker, and put it together again.

Parity is only of use if the chunks that survive give the same bytes as when it was computed. A pickle
does not: it changes with an object's caches and history. So a chunk is split into *parts*, the contents
of its large arrays and buffers, which are coded, and a *skeleton*, the pickle of the rest, which is kept.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from dask.utils import is_dataframe_like

_SMALLEST_PART = 256  # bytes
_ATOMS = {str, bytes, int, float, complex, bool, type(None)}

Checksum = tuple[int, int]  # a part's length and CRC


@dataclass(frozen=True)
class PackedChunk:
    """A chunk as bytes. A plain NumPy array has one part: its elements in C order."""

    skeleton: bytes
    parts: list[np.ndarray]

    def __sizeof__(self) -> int:
        return len(self.skeleton) + sum(map(len, self.parts))


def checksum(part: np.ndarray) -> Checksum:
    return len(part), zlib.crc32(part.data)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The elements in C order as flat uint8. A view where that is possible."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    flat = np.ascontiguousarray(array.view(f"V{array.itemsize}")).reshape(-1).view(np.uint8)
    if array.dtype.names is None or (used := _bytes_in_use(array.dtype)).all():
        return flat
    return (flat.reshape(-1, array.itemsize) * used).reshape(-1)  # a copy may fill the gaps with anything


def _bytes_in_use(dtype: np.dtype) -> np.ndarray:
    """Which bytes of an element are not in a gap between its fields."""
    if dtype.subdtype:
        return np.resize(_bytes_in_use(dtype.base), dtype.itemsize)
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _bytes_in_use(field)
    return used


def split(chunk: Any) -> PackedChunk:
    if is_dataframe_like(chunk):
        chunk = chunk.copy()  # which merges pandas' blocks, as a reader may do in place
    file = io.BytesIO()
    pickler = _PartPickler(file, chunk)
    pickler.dump(chunk)
    return PackedChunk(file.getvalue(), pickler.parts)


def pack(chunk: Any) -> PackedChunk:
    """`split`, unless the parts cannot be relied on to stay the same. Then all is skeleton."""
    packed = split(chunk)
    if type(chunk) is np.ndarray and not chunk.dtype.hasobject:
        return packed
    again = split(join(packed.skeleton, packed.parts))
    repeats = set(map(checksum, packed.parts)) <= set(map(checksum, again.parts))
    # SciPy sorts the entries of other sparse matrices in place when it reads them.
    if repeats and getattr(chunk, "has_canonical_format", True) is not False:
        return packed
    return PackedChunk(cloudpickle.dumps(chunk), [])


def join(skeleton: bytes, parts: Sequence[np.ndarray]) -> Any:
    return _PartUnpickler(io.BytesIO(skeleton), parts).load()


def _masked(data: np.ndarray, mask: Any, fill_value: Any, hard: bool) -> np.ma.MaskedArray:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard, shrink=False)


def _plain_masked(data: np.ndarray, fill_value: Any, hard: bool) -> np.ma.MaskedArray:
    return np.ma.MaskedArray(data, fill_value=fill_value, hard_mask=hard)


def _is_swapped(array: np.ndarray) -> bool:
    """NumPy's pickle may turn such an array to the machine's byte order."""
    return not array.dtype.isnative and array.dtype.names is None


def _from_bytes(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


class _PartPickler(cloudpickle.Pickler):
    """Writes a skeleton, and collects the parts that it leaves out."""

    def __init__(self, file: io.BytesIO, chunk: Any) -> None:
        super().__init__(file, protocol=5)
        self.parts: list[np.ndarray] = []
        self._chunk = chunk
        self._seen: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # holds each object, so its id stays its own

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and _is_swapped(obj):  # too small to be a part
            return _from_bytes, (obj.tobytes(), obj.dtype, obj.shape)
        if type(obj) is not np.ma.MaskedArray:
            return super().reducer_override(obj)
        # NumPy's own pickle depends on the memory layout, and forgets that a mask is hard or absent.
        fill_value = obj.view().fill_value  # asking `obj` would set it
        if np.ma.getmask(obj) is np.ma.nomask:
            return _plain_masked, (obj.data, fill_value, obj.hardmask)
        return _masked, (obj.data, np.ma.getmask(obj), fill_value, obj.hardmask)

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) not in (np.ndarray, bytes, bytearray, pickle.PickleBuffer):
            return None
        if id(obj) not in self._seen:
            if (found := self._take_apart(obj)) is None:
                return None
            self._seen[id(obj)] = obj, (len(self.parts), *found[1:])
            self.parts.append(found[0])
        return self._seen[id(obj)][1]

    def _take_apart(self, obj: Any) -> tuple[Any, ...] | None:
        """The object's bytes, and what else it takes to make it again."""
        if type(obj) is not np.ndarray:
            view = pickle.PickleBuffer(obj).raw()
            kind = "bytes" if view.readonly else "bytearray"
            return (np.frombuffer(view, np.uint8), kind) if len(view) >= _SMALLEST_PART else None
        if obj.nbytes < _SMALLEST_PART and obj is not self._chunk:
            return None
        layout = obj.dtype, obj.shape, "F" if obj.flags.fnc else "C"
        if _is_swapped(obj) and obj is not self._chunk:  # Dask sends only a bare array as it is
            return raw_bytes(obj.byteswap()), "swapped", *layout
        if not obj.dtype.hasobject:
            return raw_bytes(obj), "array", *layout
        items = obj.ravel().tolist()
        if not _ATOMS.issuperset(map(type, items)):
            return None
        file = io.BytesIO()
        pickler = pickle.Pickler(file, protocol=5)
        pickler.fast = True  # no memo, which would tell equal strings from identical ones
        pickler.dump(items)
        return np.frombuffer(file.getvalue(), np.uint8), "atoms", *layout


class _PartUnpickler(pickle.Unpickler):
    """Reads a skeleton, and fills in its parts."""

    def __init__(self, file: io.BytesIO, parts: Sequence[np.ndarray]) -> None:
        super().__init__(file)
        self._parts = parts
        self._made: dict[int, Any] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        index, kind, *layout = reference
        if index not in self._made:
            self._made[index] = _put_together(self._parts[index], kind, *layout)
        return self._made[index]


def _put_together(part: np.ndarray, kind: str, dtype: Any = None, shape: Any = (), order: str = "C") -> Any:
    if kind in ("bytes", "bytearray"):
        return bytes(part.data) if kind == "bytes" else bytearray(part.data)
    if kind == "atoms":
        array = np.array(pickle.loads(part.data), dtype).reshape(shape)
        return np.asfortranarray(array) if order == "F" else array
    if kind == "swapped":
        return _put_together(part, "array", dtype, shape, order).byteswap()
    if not len(part):
        return np.empty(shape, dtype)
    elements = np.require(part, requirements="W").view(f"V{dtype.itemsize}").reshape(shape)
    return np.require(
        (np.asfortranarray(elements) if order == "F" else elements).view(dtype), requirements="A"
    )
