"""All that Spark's Python workers import. It starts a new one for each task that it has killed."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.fleet import devices


def executor_number(folder: str) -> int:
    """Each executor works in a folder of that name."""
    return int(Path(folder).name)


def trial(call: tuple[int, float]) -> int:
    number, seconds = call
    devices.use(executor_number(os.getcwd()), seconds)
    return number
