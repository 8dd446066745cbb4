"""Effects that can be counted, and the stand-in for confinement, which takes a fork."""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import cloudpickle

from dask_ccam import _events
from dask_ccam._effects import gate
from dask_ccam._worker.confined import parent
from dask_ccam._worker.confined.child import Job, Mishap, Raised, Spoiled
from virtual import processes
from virtual.loop import Thread, running
from virtual.processes import Process
from virtual.threads import Event

FORK_SECONDS = 0.03
POLL = 0.05


class Effect(NamedTuple):
    """One call of `effect`."""

    what: Any
    process: Process


class _Stopped(BaseException):
    """A confined run was about to have an effect."""


happened: list[Effect] = []
_confined: ContextVar[bool] = ContextVar("confined", default=False)


def effect(what: Any, in_python: bool = True) -> None:
    """Change the world, as a write does. Python's audit events miss one that compiled code makes."""
    if in_python:
        sys.audit("open", f"/virtual/{what}", "a", os.O_WRONLY | os.O_APPEND)
    if _confined.get():
        _stop("it tried to write, send or start something from compiled code")
    happened.append(Effect(what, processes.current()))


def _stop(description: str) -> None:
    raise _Stopped(description)


def run_confined(job: Job) -> Any:
    """On a copy of its inputs, in a thread that ends with its task. It sees only files and `effect`."""
    if parent.obstacle():
        raise Mishap(parent.obstacle())
    call, ended = cloudpickle.loads(cloudpickle.dumps(job.call)), Event()
    outcome: list[Any] = []

    def child() -> None:
        _confined.set(True)
        try:
            processes.compute(FORK_SECONDS)
            outcome.append(gate.call(call, before_effect=_stop))
        except _Stopped as stopped:
            outcome.append(Spoiled(str(stopped)))
        except Exception as error:
            spoiled = isinstance(error, Spoiled)
            outcome.append(error if spoiled else Raised(f"its second copy raised {type(error).__name__}"))
        finally:
            ended.set()

    thread = Thread(running(), child, copy_context())
    try:
        while not ended.wait(POLL):
            _events.checkpoint()
    finally:
        thread.kill()
    if outcome and isinstance(outcome[0], Spoiled):
        raise outcome[0]
    return outcome[0] if outcome else None
