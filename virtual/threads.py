"""What `threading` is to the modules that run in a virtual cluster."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from types import SimpleNamespace
from typing import Any

from greenlet import getcurrent

from virtual import loop
from virtual.loop import Waiter, owner, running


class Event:
    """As `threading.Event`."""

    def __init__(self) -> None:
        self._set = False
        self._waiters: list[Waiter] = []

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        while self._waiters:
            self._waiters.pop(0).wake()

    def clear(self) -> None:
        self._set = False

    def wait(self, timeout: float | None = None) -> bool:
        if self._set:
            return True
        self._waiters.append(waiter := Waiter(running()))
        return waiter.wait(math.inf if timeout is None else timeout)


class Lock:
    """As `threading.Lock`."""

    def __init__(self) -> None:
        self._free = Event()
        self._free.set()

    def acquire(self, blocking: bool = True) -> bool:
        while not self._free.is_set():
            if not blocking:
                return False
            self._free.wait()
        self._free.clear()
        return True

    def release(self, *_: object) -> None:
        self._free.set()

    __enter__, __exit__ = acquire, release


class Condition(contextlib.nullcontext[None]):
    """As `threading.Condition`. It needs no lock, since a thread runs until it waits."""

    def __init__(self) -> None:
        super().__init__()
        self._next = Event()

    def wait(self, timeout: float | None = None) -> bool:
        return self._next.wait(timeout)

    def notify(self) -> None:
        notified, self._next = self._next, Event()
        notified.set()

    notify_all = notify


class Thread:
    """As `threading.Thread`."""

    def __init__(self, target: Callable[..., object], args: tuple[Any, ...] = (), **_: object) -> None:
        self._target, self._args, self._ended = target, args, Event()

    def start(self) -> None:
        context = Context()
        context.run(owner.set, owner.get())
        loop.Thread(running(), self._run, context)

    def _run(self) -> None:
        try:
            self._target(*self._args)
        finally:
            self._ended.set()

    def join(self, timeout: float | None = None) -> None:
        self._ended.wait(timeout)


class Future(concurrent.futures.Future[Any]):
    """One that a virtual thread can wait for."""

    def result(self, timeout: float | None = None) -> Any:
        done = Event()
        self.add_done_callback(lambda _: done.set())
        done.wait(timeout)
        return super().result(0)


def run_coroutine_threadsafe(coro: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Future:
    future = Future()
    asyncio.futures._chain_future(loop.create_task(coro), future)  # type: ignore[attr-defined]
    return future


def get_ident() -> int:
    return id(getcurrent())


def current_thread() -> Any:
    thread: Any = getcurrent()
    thread.ident = id(thread)
    return thread


_VIRTUAL = Condition, Event, Lock, Thread, current_thread, get_ident
THREADING = SimpleNamespace(**vars(threading) | {each.__name__: each for each in _VIRTUAL})
