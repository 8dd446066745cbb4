"""Take the digests of a worker's results, within a small share of its time."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, thread_time
from dask_ccam._compat.worker import TaskState
from dask_ccam._worker.fingerprint import SCALARS, fingerprint

LEAST = 0.001  # seconds that a plain value gets in any case

Digests = list[tuple[Key, int]]


class Witness:
    """Call it from any thread."""

    def __init__(self) -> None:
        self._credit, self._when = tuning.DIGEST_BURST, monotonic()
        self._reported: weakref.WeakSet[TaskState] = weakref.WeakSet()
        self._lock = threading.Lock()

    def cheap_digest(self, value: Any) -> int | None:
        if type(value) in SCALARS:
            return fingerprint(value)
        now, start = monotonic(), thread_time()
        self._credit = min(tuning.DIGEST_BURST, self._credit + tuning.UPKEEP_SHARE * (now - self._when))
        self._when = now
        plain = (
            isinstance(value, np.ndarray | np.generic | int | float) and np.asarray(value).dtype.kind != "O"
        )
        if self._credit <= 0 and not plain:  # an object's own way of pickling cannot be cut short
            return None
        digest = fingerprint(value, max(LEAST, self._credit))
        self._credit -= 0.0 if plain else thread_time() - start
        return digest

    def report(self, results: Iterable[tuple[TaskState, Any]], send: Callable[[Digests], object]) -> None:
        """Send the digests of those that are new. Another reader waits, since it might change them."""
        with self._lock:
            new = [(ts, value) for ts, value in results if ts not in self._reported]
            self._reported.update(ts for ts, _ in new)
            digests = [(ts.key, self.cheap_digest(value)) for ts, value in new]
            if known := [(key, digest) for key, digest in digests if digest is not None]:
                send(known)
