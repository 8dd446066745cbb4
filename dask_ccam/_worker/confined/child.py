"""The forked process: lock it in, run the task, and send back its result or what spoiled it."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from distributed import Worker

from dask_ccam._compat.numba_cache import stop_caching
from dask_ccam._effects.audit_events import EFFECTS, describe_effect
from dask_ccam._worker.confined.downloads import Downloads
from dask_ccam._worker.confined.state import NamedState, Opaque

# Libraries start these to read, and leave them idle.
_IDLE_THREADS = ("zarr", "fsspecIO", "asyncio_")


class Spoiled(Exception):
    """The run counts for nothing. Its text says why."""


class Mishap(Spoiled):
    """The run failed for a reason that may not hold on another worker."""


class Raised(Mishap):
    """The task's own code did."""


@dataclass(frozen=True)
class Job:
    """One call to make under confinement."""

    call: Callable[[], Any]
    lasting: Iterable[Any] = ()  # objects that it is given, and that others will use after it
    private: Iterable[Any] = ()
    worker: Worker | None = None


def main(job: Job, pipe: int, channel: int, parent: int) -> NoReturn:
    """It sends a pickled `Spoiled`, or the pickled sizes of the result's frames and then those."""
    try:
        from dask_ccam._worker.confined import kernel

        gc.freeze()  # the worker's garbage is not ours to finalise
        _drop_what_is_harmless()
        _reseed()
        pipe, channel = kernel.lock_in([pipe, channel], parent)
        downloads = Downloads(channel, lambda why: _give_up(pipe, Spoiled(why)))
        sys.addaudithook(lambda event, args: _explain(pipe, downloads, event, args))
        state = NamedState(job.lasting, job.private, job.worker)
        environment = dict(os.environ)
        result = job.call()
        frames: list[Any] = []
        frames.insert(
            0, cloudpickle.dumps(result, protocol=5, buffer_callback=lambda b: frames.append(b.raw()))
        )
        if changed := state.change():
            raise Spoiled(f"it changed {changed}")
        if not environment.items() <= dict(os.environ).items():  # an import may add a variable
            raise Spoiled("it changed an environment variable")
        if any(_may_yet_act(thread) for thread in threading.enumerate()):
            raise Spoiled("it left a thread running")
        kernel.flush_c_streams()
        _send(pipe, pickle.dumps([len(frame) for frame in frames]), *frames)
    except Spoiled as error:
        _give_up(pipe, error)
    except Opaque as error:
        _give_up(pipe, Spoiled(f"it uses {error}, in which a change could not be seen"))
    except BaseException as error:
        _give_up(pipe, Raised(f"its second copy raised {type(error).__name__}"))
    finally:
        os._exit(1)


def _send(pipe: int, header: bytes, *frames: Any) -> NoReturn:
    with open(pipe, "wb") as stream:
        stream.writelines([len(header).to_bytes(8), header, *frames])
    os._exit(0)


def _give_up(pipe: int, reason: Spoiled) -> NoReturn:
    _send(pipe, pickle.dumps(reason))


def _explain(pipe: int, downloads: Downloads, event: str, args: tuple[Any, ...]) -> None:
    """The kernel would stop most of these too, but could not say what it stopped."""
    if event == "http.client.send":  # its TLS may not be Python's
        downloads.check(*args)
    elif event in EFFECTS and (description := describe_effect(event, args)):
        _give_up(pipe, Spoiled(description))


def _may_yet_act(thread: threading.Thread) -> bool:
    idle = thread.name.startswith(_IDLE_THREADS) or type(thread).__module__.startswith("tqdm")
    return not idle and thread is not threading.current_thread()


def _drop_what_is_harmless() -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # New streams, since another thread may have held the old ones' locks.
    sys.stdout, sys.stderr = (open(number, "w", errors="replace", closefd=False) for number in (1, 2))  # noqa: SIM115
    logging.disable(sys.maxsize)
    sys.dont_write_bytecode = True
    stop_caching()


def _reseed() -> None:
    """Otherwise the worker and all its children would draw the same numbers. Python reseeds its own."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
