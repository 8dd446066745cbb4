"""See what a task does besides returning its result.

Evidence is of two kinds. "file" is certain, is seen before it happens, and counts against any function.
"weak" may be harmless or another task's doing, and counts only against users' functions.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

from dask_ccam._effects import written
from dask_ccam._effects.audit_events import EFFECTS, Kind, is_cache, is_device

T = TypeVar("T")
OnEffect = Callable[[Kind, str], None]

# Threads that work for Dask or for us, or run a task of their own that nobody asked to watch.
_BYSTANDERS = ("Dask-", "ccam-", "Profile", "IO loop", "TCP-Executor", "AsyncProcess")


class _Attempt:
    """One run of a task, and the first effect of each kind that it had."""

    def __init__(self, on_effect: OnEffect | None) -> None:
        self.on_effect = on_effect
        self.thread = threading.get_ident()
        self.seen: dict[Kind, str] = {}
        self.allowed: set[Kind] = set()
        self.stopped: BaseException | None = None
        self.used_device = False
        self.asking = threading.RLock()  # the task's other threads wait for the same answer

    def about_to(self, kind: Kind, description: str) -> None:
        with self.asking:
            if self.stopped is None and self.on_effect and kind not in self.allowed:
                token = _current.set(_ASKING)
                try:
                    self.on_effect(kind, description)
                except BaseException as stop:
                    self.stopped = stop
                finally:
                    _current.reset(token)
            self.seen.setdefault(kind, description)
            if self.stopped is not None:
                raise self.stopped
            self.allowed.add(kind)


_ASKING = _Attempt(None)  # stands for `on_effect`, whose own effects are not the task's
_current: ContextVar[_Attempt | None] = ContextVar("ccam_attempt", default=None)
_running: set[_Attempt] = set()
_loops: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_installed = False


def install() -> None:
    """Start listening, for the life of the process. Call it in each worker's event loop.

    What the calling thread and the main thread do is never blamed on a task in another thread.
    """
    global _installed
    _loops.update((threading.current_thread(), threading.main_thread()))
    written.excuse_standard_streams()
    if not _installed:
        _installed = True
        sys.addaudithook(_hear)


def watch(func: Callable[..., T], *args: Any, on_effect: OnEffect | None = None, findings: Any) -> T:
    """Return `func(*args)`, and set `findings["effect"] = (kind, description)` if it had one.

    That is the first "file" effect, or else the first "weak" one, and it is set also if `func` raises.

    `on_effect(kind, description)` is called before the task's first audited effect of each kind, in the
    thread that is about to have it. It may block. If it raises, that effect and all later ones raise the
    same exception, and so does `watch`, whatever `func` made of it.
    """
    attempt = _Attempt(on_effect)
    before = written.bytes_written()
    token = _current.set(attempt)
    _running.add(attempt)
    returned_none = False
    try:
        result = func(*args)
        returned_none = result is None
        return result
    finally:
        _running.discard(attempt)
        _current.reset(token)
        if effect := _conclude(attempt, before, returned_none):
            findings["effect"] = effect
        if attempt.stopped is not None:
            raise attempt.stopped


def _conclude(attempt: _Attempt, before: tuple[int, int] | None, none: bool) -> tuple[Kind, str] | None:
    kind: Kind = "file" if "file" in attempt.seen else "weak"
    if kind in attempt.seen:
        return kind, attempt.seen[kind]
    if before and (after := written.bytes_written()):
        # Bytes that went to /dev/null cannot be told from others, except that they reach no storage.
        column = 1 if attempt.used_device else 0
        if after[column] > before[column]:
            return "weak", "it wrote bytes from C"
    return ("weak", "it returned None") if none else None


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event not in EFFECTS:
        return
    attempt = _current.get()
    if attempt is _ASKING or not (attempt or _running):
        return
    try:
        kind, describe = EFFECTS[event]
        description = describe(*args)
        if not description:
            _allow_for(event, args, attempt)
            return
        thread = threading.current_thread()
        if (thread in _loops and not (attempt and attempt.thread == thread.ident)) or _importing():
            return
        # A context can outlive its task, in an I/O loop that the task happened to start.
        if attempt is None or not (attempt in _running or attempt.stopped is not None):
            if not thread.name.startswith(_BYSTANDERS):
                for suspect in tuple(_running):
                    suspect.seen.setdefault("weak", f"{description}, or a task beside it did")
            return
    except Exception:  # arguments that the call itself is about to refuse
        return
    attempt.about_to(kind, description)


def _allow_for(event: str, args: tuple[Any, ...], attempt: _Attempt | None) -> None:
    """Keep a harmless write from showing up in the count of bytes."""
    if event == "os.rename" and is_cache(args[0]):  # both caches write a file whole, then rename it
        written.excuse(os.stat(args[0]).st_size)
    elif event == "open" and attempt and is_device(args[0]):
        attempt.used_device = True


def _importing() -> bool:
    """What a module does as it is imported happens once in a process, whichever task comes first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not watch.__code__:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False
