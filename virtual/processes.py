"""A virtual process: its CPU, its device, and the signals that stop and end it."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import random
from collections.abc import Iterator
from contextvars import Context

from benchmarks.fleet.weather import BROKEN as BROKEN
from benchmarks.fleet.weather import STALL_FACTOR
from virtual.loop import Loop, Owner, Waiter, owner, running


class Resource:
    """Something that threads wait for, each at its full speed. A speed of 0 hangs them."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._since = loop, loop.now
        self.speed, self._halted, self.stall_chance = 1.0, False, 0.0
        self._progress = self._used = 0.0  # seconds at full speed: of any one thread, and of all together
        self._users = 0
        self._waiters: dict[Waiter, None] = {}

    @property
    def _rate(self) -> float:
        return 0.0 if self._halted else max(self.speed, 0.0)

    def used(self) -> float:
        gain, self._since = (self._loop.now - self._since) * self._rate, self._loop.now
        self._progress += gain
        self._used += gain * self._users
        return self._used

    def change(self, speed: float | None = None, halted: bool | None = None) -> None:
        self.used()
        self.speed = self.speed if speed is None else speed
        self._halted = self._halted if halted is None else halted
        for waiter in self._waiters:
            waiter.wake()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.used()
        self._users += 1
        try:
            yield
        finally:
            self.used()
            self._users -= 1

    def use(self, seconds: float) -> None:
        if self.stall_chance and random.random() < self.stall_chance:  # the attempt's luck, not the task's
            seconds *= STALL_FACTOR
        with self.busy():
            goal = self._progress + seconds
            while (left := goal - self._progress) > 1e-9:
                if self.speed == BROKEN:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                self._waiters[waiter := Waiter(self._loop)] = None
                try:
                    waiter.wait(left / self._rate if self._rate else math.inf)
                finally:
                    del self._waiters[waiter]
                self.used()


class Process(Owner):
    """Everything that is started in its `context` stops when it does."""

    def __init__(self, loop: Loop, name: str, host: str, pid: int) -> None:
        super().__init__()
        self.name, self.host, self.pid, self._loop = name, host, pid, loop
        self.cpu, self.device = Resource(loop), Resource(loop)
        self.dead = False
        self.seconds_stopped, self._stopped_at = 0.0, 0.0

    def context(self) -> Context:
        context = Context()
        context.run(owner.set, self)
        return context

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        token = owner.set(self)
        try:
            yield
        finally:
            owner.reset(token)

    def seconds_awake(self) -> float:
        return (self._stopped_at if self.stopped else self._loop.now) - self.seconds_stopped

    def stop(self) -> None:
        if not self.stopped:
            self.stopped, self._stopped_at = True, self._loop.now
            for resource in (self.cpu, self.device):
                resource.change(halted=True)

    def resume(self) -> None:
        if self.stopped and not self.dead:
            self.seconds_stopped += self._loop.now - self._stopped_at
            for resource in (self.cpu, self.device):
                resource.change(halted=False)
            self._loop.resume(self)


def current() -> Process:
    process = owner.get()
    assert running() and isinstance(process, Process)
    return process


def compute(seconds: float) -> None:
    """Keep a core of this process busy for so long, if it is healthy."""
    current().cpu.use(seconds)


def use_device(seconds: float) -> None:
    """Wait so long for this process's disk, mount or GPU, if that is healthy."""
    current().device.use(seconds)
