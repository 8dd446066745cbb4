"""A worker's part in a step: work through some blocks on one of its threads, and keep nothing."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from typing import Any

from distributed.protocol import to_serialize

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, process_time
from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._compat.worker import WorkerAdapter, result_of
from dask_ccam._resident.steps.messages import Answer, BlockRef, Fold, Share

logger = logging.getLogger(__name__)

_wanted: set[str] = set()  # the names of the shares that have arrived, and are neither done nor cancelled


def _fold_in(fold: Fold, total: Any, group: int, ref: BlockRef, stored: dict[Any, Any]) -> Any:
    return fold(total, group, stored[ref.key] if isinstance(ref, TaskRef) else ref(stored))


async def _hangs(work: asyncio.Future[Any], name: str) -> bool:
    """Returns once the work is done, or has been cancelled and only waits."""
    while True:
        before = process_time()
        if (await asyncio.wait([work], timeout=tuning.LATE_FLOOR))[0]:
            return False
        if name not in _wanted and process_time() - before < tuning.WAITING_THREADS * tuning.LATE_FLOOR:
            return True


async def do_share(adapter: WorkerAdapter, name: str, share: Share) -> Any:
    """One block at a time, so that the others can stay on disk."""
    total, done, started, hung = None, 0, monotonic(), None
    _wanted.add(name)
    try:
        async with adapter.borrowed_thread(lambda: name in _wanted):
            started = monotonic()
            for group, ref in share.blocks:
                if name not in _wanted:
                    break
                keys = [ref.key] if isinstance(ref, TaskRef) else ref.dependencies
                stored = {key: adapter.worker.data[key] for key in keys}
                work = adapter.in_thread(name, partial(_fold_in, share.fold, total, group, ref), stored)
                if await _hangs(work, name):
                    adapter.replace_thread(hung := work)
                    break
                total, done = result_of(work), done + 1
        if hung:  # while the answer is owed, its client sends few more
            await hung
            total, done = result_of(hung), done + 1
    except Exception:  # unless others make up for it, a graph runs, which tells the user
        logger.debug("The share %s has failed", name, exc_info=True)
    finally:
        _wanted.discard(name)
    answer = Answer(total if done == len(share.blocks) else None, done, monotonic() - started)
    return [to_serialize(answer)]  # within one process, Dask would not unwrap a bare one


async def cancel(adapter: WorkerAdapter, name: str) -> None:
    _wanted.discard(name)
