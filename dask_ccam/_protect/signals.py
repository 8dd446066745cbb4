"""Take SIGTERM as notice, in the process of a worker or of nannies. A second one ends them at once."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import threading
from typing import Any, Protocol

from dask_ccam import _tuning as tuning
from dask_ccam._compat.nanny import only_ends_workers
from dask_ccam._config import read_seconds

NOTICE = "ccam_notice"  # to the scheduler, which answers once the worker may go


class Leaver(Protocol):
    """A worker or a nanny."""

    async def take_notice(self, seconds: float) -> None: ...

    def end_at_once(self) -> None:
        """Called from any thread."""


async def drain(scheduler: Any, worker: str, seconds: float) -> bool:
    """Returns once the worker may go, with whether all of its tasks have ended."""
    with contextlib.suppress(Exception):  # the scheduler or the plugin has gone, and nobody is left to help
        async with asyncio.timeout(seconds):
            return await getattr(scheduler, NOTICE)(worker=worker, seconds=tuning.NOTICE_SHARE * seconds)
    return False


class _Handler:
    """Stands before the handler that the process had, and calls that once its workers may go."""

    def __init__(self, before: Any, seconds: float) -> None:
        self.before, self._seconds = before, seconds
        self.leavers: list[Leaver] = []
        self._pid, self._loop = os.getpid(), asyncio.get_running_loop()
        self._noticed: list[Leaver] | None = None

    def __call__(self, *_: object) -> None:
        if os.getpid() != self._pid or self._loop.is_closed():  # a task's fork inherits it
            self._pass_on()
        elif self._noticed is not None:
            self._end_at_once()
            self._pass_on()
        else:
            self._noticed = list(self.leavers)
            deadline = threading.Timer(self._seconds, self._end_at_once)
            deadline.daemon = True
            self._leaving = asyncio.run_coroutine_threadsafe(self._leave(deadline), self._loop)

    async def _leave(self, deadline: threading.Timer) -> None:
        deadline.start()
        notices = (leaver.take_notice(self._seconds) for leaver in self._noticed or ())
        await asyncio.gather(*notices, return_exceptions=True)
        self._pass_on()

    def _end_at_once(self) -> None:
        for leaver in self._noticed or ():
            leaver.end_at_once()

    def _pass_on(self) -> None:
        signal.signal(signal.SIGTERM, self.before)
        signal.raise_signal(signal.SIGTERM)


def listen(leaver: Leaver) -> None:
    """Unless the process is a user's own, or has a handler of the operator's."""
    handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        return
    if only_ends_workers(handler) and (seconds := read_seconds("notice")):
        signal.signal(signal.SIGTERM, handler := _Handler(handler, seconds))
    if isinstance(handler, _Handler):
        handler.leavers.append(leaver)


def stop_listening(leaver: Leaver) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Handler) and leaver in handler.leavers:
        handler.leavers.remove(leaver)
        if not handler.leavers:
            signal.signal(signal.SIGTERM, handler.before)
