"""A device for each worker process, whose condition is set from outside through a shared file."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np

from benchmarks.fleet.weather import BROKEN, STALL_FACTOR

VARIABLE = "CCAM_FLEET_DEVICES"
CONDITION = np.dtype([("speed", float), ("stall_chance", float)])
HEALTHY = 1.0, 0.0
STEP = 0.05  # seconds between two looks at the condition


@contextlib.contextmanager
def shared(count: int) -> Iterator[np.ndarray]:
    """The conditions, for the processes that are started in the block."""
    with tempfile.NamedTemporaryFile() as file, mock.patch.dict(os.environ, {VARIABLE: file.name}):
        conditions = np.memmap(file.name, CONDITION, "w+", shape=count)
        conditions[:] = HEALTHY
        yield conditions


@functools.cache
def _conditions() -> np.ndarray:
    return np.memmap(os.environ[VARIABLE], CONDITION, "r")


def use(device: int, seconds: float) -> None:
    luck, done = random.SystemRandom().random(), 0.0
    while done < seconds:
        speed, stall_chance = _conditions()[device].item()
        if speed == BROKEN:
            raise OSError(errno.EIO, "the device has failed")
        rate = speed / STALL_FACTOR if luck < stall_chance else speed
        start = time.monotonic()
        time.sleep(STEP if rate * STEP <= seconds - done else (seconds - done) / rate)
        done += rate * min(time.monotonic() - start, 2 * STEP)  # none is done while the process is stopped
