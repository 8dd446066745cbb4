"""A progress bar for a terminal or a notebook. Anywhere else, as in a log, it prints nothing."""

from __future__ import annotations

import sys

from dask.utils import format_time
from distributed.utils import is_kernel

from dask_ccam._clock import monotonic

_WIDTH = 30
_QUIET_SECONDS = 0.5  # shorter waits show no bar


class Progress:
    """One line that is redrawn as stripes or partitions are placed."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._start = monotonic()
        self._visible = is_kernel() or (sys.stdout is not None and sys.stdout.isatty())
        self._line = ""

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        if self._line:
            print(flush=True)

    def show(self, done: int, total: int) -> None:
        seconds = monotonic() - self._start
        if self._visible and seconds >= _QUIET_SECONDS:
            bar = "#" * (_WIDTH * done // total)
            line = f"{self._verb} [{bar:{_WIDTH}}] {done}/{total} | {format_time(seconds)}"
            print(f"\r{line:{len(self._line)}}" if self._line else f"\r{line}", end="", flush=True)
            self._line = line
