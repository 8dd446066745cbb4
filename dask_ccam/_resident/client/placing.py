"""Ask the scheduler for a data set, and wait until it is in place."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from typing import cast

from distributed import Client
from distributed.core import clean_exception

from dask_ccam._protocol import blocks
from dask_ccam._resident.client.progress import Progress
from dask_ccam._resident.spec import DataLost, DatasetSpec, PlacingProgress

_LONGEST_POLL = 0.1


async def place(
    client: Client,
    name: str,
    spec: DatasetSpec,
    patience: float,
    verb: str,
    check_sources: Callable[[bool], Awaitable[None]],
    lessee: str = "",
) -> None:
    """`check_sources` hears whether the scheduler holds the inputs, and raises if one of them is gone."""
    names = await client.scheduler.ccam_resident_create(
        name=name, spec=pickle.dumps(spec), client=lessee, patience=patience, blocks=blocks.current()
    )
    pause = 0.005
    with Progress(verb) as bar:
        while True:
            found = await client.scheduler.ccam_resident_progress(names=names or []) or []
            for each in found:
                _raise_if_failed(each)
            attached = all(each["attached"] for each in found)
            await check_sources(attached)
            if not found:
                raise DataLost(f"the cluster was restarted, or its plugin failed, before {name} was in place")
            placed, total = sum(each["placed"] for each in found), sum(each["total"] for each in found)
            bar.show(placed, max(1, total))
            if attached and placed == total:
                return
            await asyncio.sleep(pause := min(_LONGEST_POLL, 1.05 * pause))


def _raise_if_failed(progress: PlacingProgress) -> None:
    if progress["error"]:
        _, error, traceback = clean_exception(**progress["error"])
        raise cast(BaseException, error).with_traceback(traceback)
    if progress["loss"]:
        raise DataLost(progress["loss"])
