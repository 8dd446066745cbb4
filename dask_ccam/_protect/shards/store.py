"""The shards that one worker has sent in one run of a shuffle, on its disk."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from dask.typing import Key

from dask_ccam import _tuning as tuning

Places = dict[str, tuple[int, int]]  # by share, the start and the length of a pickled shard
Contents = list[tuple[Key, Places]]  # of a buffer, by transfer


class ShardStore:
    """One file, which only grows. Call it from any thread."""

    _all: ClassVar[weakref.WeakSet[ShardStore]] = weakref.WeakSet()

    def __init__(self, path: str) -> None:
        self.index: dict[Key, Places] = {}
        self._path, self._size, self._lock = path, 0, threading.Lock()
        self._sizes = 0, 0  # at the last two calls of `spare_the_cache`
        self.closed = False
        self._all.add(self)

    def write(self, shards: Mapping[str, Any], pickled: bool = False) -> Places:
        places: Places = {}
        with self._lock:
            if self.closed:
                return places
            with open(self._path, "ab") as file:
                for share, shard in shards.items():
                    start = file.tell()
                    file.write(shard) if pickled else pickle.dump(shard, file, protocol=5)
                    places[share] = start, file.tell() - start
                self._size = file.tell()
        return places

    def read(self, keys: Iterable[Key], share: str | None) -> tuple[Contents, memoryview]:
        """The pickled shards of the first few of these transfers, for one share or for all."""
        contents: Contents = []
        copies, size = [], 0
        for key in keys:
            places = {}
            for name, (start, length) in self.index[key].items():
                if share in (None, name):
                    places[name] = size, length
                    copies.append((start, slice(size, size := size + length)))
            contents.append((key, places))
            if size >= tuning.SHARD_BATCH:
                break
        buffer = memoryview(bytearray(size))
        with open(self._path, "rb") as file:
            for start, place in copies:
                file.seek(start)
                if file.readinto(buffer[place]) < place.stop - place.start:
                    raise OSError(f"{self._path} has been cut short")
        return contents, buffer

    def spare_the_cache(self) -> None:
        """Shards are seldom read, and fresh pages for them cost more than the writing does.

        The kernel first writes them out, and lets them go at a later call.
        """
        unspared, self._sizes = self._size - self._sizes[0], (self._sizes[1], self._size)
        if sys.platform == "linux" and unspared >= tuning.SHARD_BATCH:
            with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def is_in_the_way(self) -> bool:
        """Of what the worker has to write, on a disk that others may share."""
        kept = sum(store._size for store in list(self._all))
        return (
            kept > 0 and shutil.disk_usage(os.path.dirname(self._path)).free < 2 * kept + tuning.DISK_RESERVE
        )

    def close(self) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):
            self.closed, self._size, self.index = True, 0, {}
            os.remove(self._path)
