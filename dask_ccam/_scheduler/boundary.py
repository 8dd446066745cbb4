"""Keep the plugin's errors from reaching a job, and its changes out of the scheduler's transitions."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

MAX_FLUSH = 10_000  # deferred calls in a row; then the scheduler gets a turn, even if they never end

T = TypeVar("T")
Defer = Callable[[Callable[[], object]], None]


class ErrorBoundary:
    """Runs the plugin's code, now or deferred. After an error it defers `recover`."""

    def __init__(self, on_error: Callable[[Exception], None], recover: Callable[[], None]) -> None:
        self.errors: deque[Exception] = deque(maxlen=20)
        self._on_error, self._recover = on_error, recover
        self._loop = asyncio.get_running_loop()
        self._deferred: deque[Callable[[], object]] = deque()
        self._flush_due = self._closed = False

    def call(self, func: Callable[..., T], *args: Any) -> T | None:
        try:
            return func(*args)
        except Exception as error:
            self.failed(error, recover=func != self._recover)
            return None

    def handler(self, func: Callable[..., T]) -> Callable[..., T | None]:
        """For a message, whose fields Dask passes by name."""
        return lambda **fields: self.call(lambda: func(**fields))

    def failed(self, error: Exception, recover: bool = True) -> None:
        logger.error("dask_ccam's plugin failed; the running jobs go on as plain Dask", exc_info=error)
        self.errors.append(error)
        self._on_error(error)
        if recover and self._recover not in self._deferred:
            self.defer(self._recover)

    def defer(self, func: Callable[[], object]) -> None:
        """Run a function once the scheduler's current transitions are over."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self.flush)
        self._deferred.append(func)

    def flush(self) -> None:
        for _ in range(MAX_FLUSH):
            if not self._deferred or self._closed:
                self._flush_due = False
                return
            self.call(self._deferred.popleft())
        self._loop.call_soon(self.flush)

    def clear(self) -> None:
        self._deferred.clear()

    def close(self) -> None:
        self._closed = True
        self.clear()
