"""An event loop that jumps to its next timer, and shares one real thread with any number of virtual ones."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from typing import Any

from dask.context import thread_state
from greenlet import GreenletExit, getcurrent, greenlet

STEP = 1e-7  # seconds that a callback takes, so that no two see the same time
START = 1000.0


class Hang(BaseException):
    """The run has not ended in time. No `except Exception` of Dask's is to swallow that."""


class Owner:
    """Whose a callback is. While an owner is stopped, its callbacks wait."""

    def __init__(self) -> None:
        self.stopped = False
        self.parked: list[Callback] = []
        self.check: Callable[[], None] | None = None  # called after each of its callbacks


owner: ContextVar[Owner] = ContextVar("owner", default=Owner())  # noqa: B039


class Callback:
    """What asyncio calls a handle."""

    __slots__ = ("__weakref__", "args", "context", "func")

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...], context: Context | None) -> None:
        self.func: Callable[..., Any] | None = func
        self.args, self.context = args, copy_context() if context is None else context

    def cancel(self) -> None:
        self.func, self.args = None, ()

    def cancelled(self) -> bool:
        return self.func is None


class Thread(greenlet):
    """Runs until it blocks. Whoever makes the loop is one too, which is why that need not be this class."""

    def __init__(self, loop: Loop, func: Callable[[], object], context: Context) -> None:
        super().__init__(parent=loop.hub)
        self._loop, self._func, self.gr_context = loop, func, context
        loop.threads[self] = None
        loop.call_soon(loop.switch_to, self, context=context.copy())

    def run(self) -> None:
        try:
            self._func()
        finally:
            del self._loop.threads[self], self._func

    def kill(self) -> None:
        self._loop.call_soon(self._loop.switch_to, self, GreenletExit(), context=Context())


class Waiter:
    """One wait of one thread."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._context = loop, copy_context()
        self._thread: greenlet | None = getcurrent()
        self._woken = False
        if self._thread is loop.hub:
            raise RuntimeError("the event loop would block")

    def wake(self, *_: object) -> None:
        self._woken = True
        self._loop.call_soon(self._resume, context=self._context)

    def _resume(self) -> None:
        if self._thread is not None:
            self._loop.switch_to(self._thread)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it was woken in time."""
        timer = self._loop.call_later(seconds, self._resume) if seconds < math.inf else None
        local = vars(thread_state).copy()
        try:
            self._loop.hub.switch()
        finally:
            vars(thread_state).update(local)
            self._thread = None
            if timer:
                timer.cancel()
        return self._woken


class Loop(asyncio.AbstractEventLoop):
    """It runs whenever all threads are blocked. An error in a callback or a check is raised in the first."""

    current: Loop | None = None

    def __init__(self) -> None:
        self.now, self.deadline, self.steps = START, math.inf, 0
        self.steps_at_once: float = 500_000  # more without a pause is a spin
        self.hub, self.first, self.real_thread = greenlet(self._run), getcurrent(), threading.get_ident()
        self.threads: dict[Thread, None] = {}
        self.unhandled: list[BaseException] = []
        self._ready: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Callback]] = []
        self._serial = itertools.count()
        self._closed = False

    def _run(self) -> None:
        while not self._closed:
            asyncio._set_running_loop(self)
            try:
                self._run_callbacks()
            except GreenletExit:
                return
            except BaseException as error:
                self.switch_to(self.first, error)

    def _run_callbacks(self) -> None:
        ready, timers, nobody, rested = self._ready, self._timers, owner.get(), self.steps
        while True:
            if not ready:
                if not timers or timers[0][0] > self.deadline:
                    raise Hang(f"still waiting at {self.now - START:.1f} s")
                self.now, rested = max(self.now, timers[0][0]), self.steps
            elif self.steps > rested + self.steps_at_once:
                raise Hang(f"the event loop spins at {self.now - START:.1f} s")
            while timers and timers[0][0] <= self.now:
                ready.append(heapq.heappop(timers)[2])
            for _ in range(len(ready)):
                callback = ready.popleft()
                if callback.func is None:
                    continue
                whose = callback.context.get(owner, nobody)
                if whose.stopped:
                    whose.parked.append(callback)
                    continue
                self.now += STEP
                self.steps += 1
                callback.context.run(callback.func, *callback.args)
                del callback  # it may hold a future, whose end releases a key
                if whose.check:
                    whose.check()

    def switch_to(self, thread: greenlet, error: BaseException | None = None) -> None:
        if thread.dead:
            return
        asyncio._set_running_loop(None)
        try:
            thread.throw(error) if error else thread.switch()
        finally:
            vars(thread_state).clear()
            asyncio._set_running_loop(self)

    def resume(self, whose: Owner) -> None:
        whose.stopped = False
        self._ready.extend(whose.parked)
        whose.parked.clear()

    def sleep(self, seconds: float) -> None:
        if getcurrent() is self.hub:
            self.now += seconds
        else:
            Waiter(self).wait(seconds)

    def wait_for(self, work: Coroutine[Any, Any, Any], context: Context | None = None) -> Any:
        task, waiter = self.create_task(work, context=context), Waiter(self)
        task.add_done_callback(waiter.wake)
        waiter.wait()
        return task.result()

    def close(self) -> None:
        self._closed = True
        self.hub.throw()
        asyncio._set_running_loop(None)
        self._ready.clear()
        self._timers.clear()

    # asyncio's interface

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        self._ready.append(handle := Callback(callback, args, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        heapq.heappush(self._timers, (when, next(self._serial), handle := Callback(callback, args, context)))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(coro, loop=self, **options)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        """Every call gets a thread. A worker's state machine is what limits the number of its tasks."""
        future, context = self.create_future(), Context()
        context.run(owner.set, owner.get())

        def run() -> None:
            try:
                outcome, value = future.set_result, func(*args)
            except Exception as error:
                outcome, value = future.set_exception, error
            if not future.done():
                outcome(value)

        Thread(self, run, context)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "exception" in context:
            self.unhandled.append(context["exception"])

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def get_debug(self) -> bool:
        return False


def running() -> Loop:
    assert Loop.current, "no virtual cluster is open"
    return Loop.current
