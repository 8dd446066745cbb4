"""Wait for a peer only as long as it is there. Dask would go on knocking for 30 s, or for minutes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from dask_ccam import _tuning as tuning

T = TypeVar("T")


class Gone(Exception):
    """The other end of a call is given up."""


async def unless_gone(call: Awaitable[T], is_gone: Callable[[], Awaitable[bool]]) -> T:
    task = asyncio.ensure_future(call)
    try:
        while not (await asyncio.wait([task], timeout=tuning.SLOW_TICK))[0]:
            if await is_gone():
                raise Gone
        return task.result()
    finally:
        task.cancel()
