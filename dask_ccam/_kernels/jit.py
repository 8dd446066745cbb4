"""Compile numba kernels late, once, and where possible off the critical path."""

from __future__ import annotations

import functools
import hashlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

# Loading a kernel from the disk cache costs about this much, so a process that does less work than
# this without the kernel is better off never loading it.
PATIENCE_SECONDS = 0.5
# Loading takes CPU time from the tasks, enough to make a worker look slow. So it waits for a lull, in which
# the process uses less than this share of a core, unless the work without it grows this many times over.
_LULL_SECONDS, _LULL_SHARE, _PRESSING = 0.1, 0.05, 16


def _compile(func: Callable[..., Any], signature: Any) -> Callable[..., Any]:
    import numba
    from llvmlite import binding
    from numba.core.codegen import get_host_cpu_features

    # numba numbers a function's cache files in order of arrival and takes no lock, so processes that
    # compile different variants at once can file code under each other's entries. A name for each
    # variant leaves them only identical files to race for.
    variant = (signature, numba.__version__, binding.get_host_cpu_name(), get_host_cpu_features())
    twin = FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, func.__closure__)
    twin.__qualname__ = f"{func.__name__}_{hashlib.sha256(str(variant).encode()).hexdigest()[:16]}"
    try:
        return numba.njit([signature], nogil=True, cache=True, error_model="numpy")(twin)
    except Exception:
        # Nowhere to write, a full disk or a damaged file. Any other error is raised again below.
        logger.debug("Compiling %s without the disk cache", func.__name__, exc_info=True)
        return numba.njit([signature], nogil=True, error_model="numpy")(twin)


def _variant(arg: Any) -> Hashable:
    """What numba's type for `arg` depends on; `numba.typeof` is too slow to ask on every call."""
    if isinstance(arg, np.ndarray):
        flags = arg.flags
        return arg.dtype, arg.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable, flags.aligned
    return tuple(map(_variant, arg)) if isinstance(arg, tuple) else id(type(arg))


def lazy_kernel(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make `func` a serial, GIL-free numba kernel, which the first call with new types waits to compile."""
    compiled: dict[Hashable, Callable[..., Any]] = {}
    lock = threading.Lock()

    @functools.wraps(func)
    def call(*args: Any) -> Any:
        variant = _variant(args)
        if variant not in compiled:
            import numba

            with lock:
                if variant not in compiled:
                    compiled[variant] = _compile(func, tuple(map(numba.typeof, args)))
        return compiled[variant](*args)

    return call


class BackgroundKernel:
    """A function of `loops.py` that no task waits for.

    Until it is `ready`, the caller does its work with NumPy inside `standing_in`. Once that
    has taken long enough to be worth it, a thread compiles the kernel at the next lull.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._work_without: defaultdict[str, float] = defaultdict(float)
        self._requested: set[str] = set()
        self._lock = threading.Lock()

    def ready(self, signature: str) -> Callable[..., Any] | None:
        return self._compiled.get(signature)

    def load(self, signature: str) -> None:
        """Compile now, or read the disk cache."""
        import numba

        from dask_ccam._kernels import loops

        with self._lock:
            self._requested.add(signature)
        if signature not in self._compiled and not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            self._compiled[signature] = _compile(getattr(loops, self._name), signature)

    @contextmanager
    def standing_in(self, signature: str) -> Iterator[None]:
        start = time.thread_time()
        yield
        self.missed(signature, time.thread_time() - start, PATIENCE_SECONDS)

    def missed(self, signature: str, work: float, worth: float) -> None:
        """NumPy has done this much more of the kernel's work. Compile once the total is `worth` it."""
        with self._lock:
            self._work_without[signature] += work
            if self._work_without[signature] < worth or signature in self._requested:
                return
            self._requested.add(signature)
        # Not a daemon: an interpreter that exits while LLVM is running can crash.
        threading.Thread(
            target=self._try_to_load, args=(signature, worth), name="ccam-compile", daemon=False
        ).start()

    def _try_to_load(self, signature: str, worth: float) -> None:
        while self._work_without[signature] < _PRESSING * worth:
            if not threading.main_thread().is_alive():
                return
            before = time.process_time()
            time.sleep(_LULL_SECONDS)
            if time.process_time() - before < _LULL_SHARE * _LULL_SECONDS:
                break
        try:
            self.load(signature)
        except Exception:
            logger.warning("Could not compile %s; NumPy goes on standing in", self._name, exc_info=True)
