"""Stop a task just before each effect that Python can see, for as long as its worker wants to ask.

Much goes past it, so it never shows that a task is pure. It tells the scheduler that a first attempt has
begun to write, whatever a copy does, and keeps an attempt that has been given up from beginning.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

from dask_ccam._effects.audit_events import ON_FILES, describe_effect

T = TypeVar("T")


class _Gate:
    """Stands before the effects of one run of a task."""

    def __init__(self, before_effect: Callable[[str], None]) -> None:
        self.before_effect: Callable[[str], None] | None = before_effect  # None once the run is over
        self.thread = threading.get_ident()
        self.stopped: BaseException | None = None
        self.asking = threading.RLock()  # the task's other threads wait for the same answer

    def about_to(self, description: str) -> None:
        with self.asking:
            if self.stopped is None and (before_effect := self.before_effect):
                token = _current.set(None)  # asking has effects of its own
                try:
                    before_effect(description)
                except BaseException as stop:
                    self.stopped = stop
                finally:
                    _current.reset(token)
            if self.stopped is not None:
                raise self.stopped


_current: ContextVar[_Gate | None] = ContextVar("ccam_gate", default=None)
_loops: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_installed = False


def install() -> None:
    """Start listening, for the life of the process. Call it in each worker's event loop.

    That thread and the main one are never stopped for a task that runs in another.
    """
    global _installed
    _loops.update((threading.current_thread(), threading.main_thread()))
    if not _installed:
        _installed = True
        sys.addaudithook(_hear)


def call(func: Callable[..., T], *args: Any, before_effect: Callable[[str], None]) -> T:
    """Return `func(*args)`, and call `before_effect(description)` in the thread that is about to have one.

    That may block. If it raises, this effect and all later ones raise the same exception, and so does
    `call`, whatever `func` made of it.
    """
    gate = _Gate(before_effect)
    token = _current.set(gate)
    try:
        return func(*args)
    finally:
        _current.reset(token)
        gate.before_effect = None  # a context can outlive its task, in an I/O loop that the task started
        if gate.stopped is not None:
            raise gate.stopped


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event not in ON_FILES or (gate := _current.get()) is None:
        return
    description = describe_effect(event, args)
    thread = threading.current_thread()
    if description and (thread not in _loops or gate.thread == thread.ident) and not _importing():
        gate.about_to(description)


def _importing() -> bool:
    """What a module does as it is imported happens once in a process, whichever task comes first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not call.__code__:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False
