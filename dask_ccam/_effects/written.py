"""Count the bytes that a thread writes, also from C. Only Linux keeps that count."""

from __future__ import annotations

import ctypes
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

_local = threading.local()


class _Counter:
    """One thread's open file of I/O statistics."""

    def __init__(self) -> None:
        self.descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.buffer = ctypes.create_string_buffer(512)
        # `os.pread` would give up the GIL, and a busy worker takes milliseconds to hand it back.
        self.pread = ctypes.PyDLL(None).pread
        self.pread.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long
        self.excused = 0

    def read(self) -> tuple[int, int] | None:
        size = self.pread(self.descriptor, self.buffer, len(self.buffer), 0)
        fields = self.buffer.raw[: max(size, 0)].split()
        if fields[2:3] != [b"wchar:"] or fields[10:11] != [b"write_bytes:"]:
            return None
        return int(fields[3]) - self.excused, int(fields[11])


def bytes_written() -> tuple[int, int] | None:
    """By this thread so far: to anything but for the excused, and to storage. None if unknown."""
    if not hasattr(_local, "counter"):
        try:
            _local.counter = _Counter()
        except (OSError, AttributeError):
            _local.counter = None
    return _local.counter and _local.counter.read()


def excuse(nbytes: int) -> None:
    """Leave these bytes, which this thread has written, out of its count."""
    if counter := getattr(_local, "counter", None):
        counter.excused += nbytes


def _excusing(write: Callable[[Any], int | None]) -> Callable[[Any], int | None]:
    def excused_write(data: Any) -> int | None:
        nbytes = write(data)
        excuse(nbytes or 0)
        return nbytes

    return excused_write


def excuse_standard_streams() -> None:
    """Printing and logging are no reason to lose a rescue, so count them where they leave Python."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        raw = getattr(buffer, "raw", buffer)
        if type(raw) is io.FileIO and "write" not in vars(raw):
            vars(raw)["write"] = _excusing(raw.write)
