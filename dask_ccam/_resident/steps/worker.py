"""A worker's part in a step: work through some blocks on one of its threads, and keep nothing."""

from __future__ import annotations

import asyncio
import logging
import pickle
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, process_time
from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._compat.worker import WorkerAdapter, result_of
from dask_ccam._resident.steps.messages import BlockRef, Fold, Packed, pack, unpack

logger = logging.getLogger(__name__)

_wanted: set[str] = set()  # the names of the shares that have arrived, and are neither done nor cancelled


@dataclass
class _Share:
    """One worker's part of a step, as far as it has got."""

    name: str
    packed_fold: Packed
    blocks: Sequence[tuple[int, BlockRef]]  # each with its stripe or partition
    total: Any = None
    done: int = 0

    @cached_property
    def _fold(self) -> Fold:
        return unpack(self.packed_fold)

    def next_blocks(self, adapter: WorkerAdapter) -> dict[Any, Any]:
        """Their stored values, up to the first that has to be read from disk. The others can stay there."""
        stored: dict[Any, Any] = {}
        for _, ref in self.blocks[self.done :]:
            spilled = not all(map(adapter.in_memory, keys := _keys(ref)))
            stored |= {key: adapter.worker.data[key] for key in keys}
            if spilled:
                break
        return stored

    def work(self, stored: dict[Any, Any]) -> None:
        for group, ref in self.blocks[self.done :]:
            if self.name not in _wanted or not stored.keys() >= _keys(ref):
                return
            block = stored[ref.key] if isinstance(ref, TaskRef) else ref(stored)
            self.total, self.done = self._fold(self.total, group, block), self.done + 1


def _keys(ref: BlockRef) -> Set[Any]:
    return {ref.key} if isinstance(ref, TaskRef) else ref.dependencies


async def _hangs(work: asyncio.Future[Any], name: str) -> bool:
    """Returns once the work is done, or has been cancelled and only waits."""
    while True:
        before = process_time()
        if (await asyncio.wait([work], timeout=tuning.LATE_FLOOR))[0]:
            return False
        if name not in _wanted and process_time() - before < tuning.WAITING_THREADS * tuning.LATE_FLOOR:
            return True


async def do_share(adapter: WorkerAdapter, name: str, fold: Packed, blocks: bytes) -> dict[str, Any]:
    """Returns the fields of an `Answer`."""
    share, started, hung, value = _Share(name, fold, pickle.loads(blocks)), monotonic(), None, None
    _wanted.add(name)
    try:
        async with adapter.borrowed_thread(lambda: name in _wanted):
            started = monotonic()
            while share.done < len(share.blocks) and name in _wanted:
                work = adapter.in_thread(name, share.work, share.next_blocks(adapter))
                if await _hangs(work, name):
                    adapter.replace_thread(hung := work)
                    break
                result_of(work)
        if hung:  # while the answer is owed, its client sends few more
            await hung
        if share.done == len(share.blocks):
            value = pack(share.total)
    except Exception:  # unless others make up for it, a graph runs, which tells the user
        logger.debug("The share %s has failed", name, exc_info=True)
    finally:
        _wanted.discard(name)
    return {"value": value, "blocks": share.done, "seconds": monotonic() - started}


async def cancel(adapter: WorkerAdapter, name: str) -> None:
    _wanted.discard(name)
