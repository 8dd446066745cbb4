"""One worker's part in a shuffle that keeps its shards."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.protocol import to_serialize

from dask_ccam import _tuning as tuning
from dask_ccam._compat.shuffle_run import RunAdapter, hooks_of, is_undeliverable
from dask_ccam._protect.peers import Gone, unless_gone
from dask_ccam._protect.shards.store import Places, ShardStore
from dask_ccam._worker.fingerprint import fingerprint

ASK = "ccam_shuffle"  # to the scheduler, which answers None once the run is Dask's own again
SHARDS = "ccam_shards"  # to a keeper
TAKE_OVER = "ccam_take_over"  # to the worker that is to keep another's shards
MAX_KEYS = 256  # in one request

T = TypeVar("T")
Batch = Sequence[tuple[Key, Mapping[str, memoryview]]]


class _Busy:
    """Counts the work that has begun and not ended."""

    count = 0

    @contextlib.contextmanager
    def more(self) -> Iterator[None]:
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1

    async def over(self) -> None:
        while self.count:
            await asyncio.sleep(tuning.LATENCY)


@dataclass(eq=False)
class _Inheritance:
    """Another worker's share, as far as it has been fetched."""

    run: RunAdapter
    has: set[Key] = field(default_factory=set)
    whole: bool = False
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


class KeepingRun:
    """Stands around Dask's run, and falls back on it for whatever the scheduler does not answer."""

    def __init__(self, dask: RunAdapter, address: str) -> None:
        """`address` is the one by which the scheduler knows the worker."""
        self._dask, self._address = dask, address
        self.store = ShardStore(
            os.path.join(dask.worker.local_directory, f"ccam-shards-{dask.id}-{dask.run_id}")
        )
        self._shed: set[str] = set()
        self._inherited: dict[str, _Inheritance] = {}
        self.delivering, self._receiving = _Busy(), _Busy()
        self._watching = asyncio.ensure_future(self._watch_the_disk())

    async def _ask(self, question: str, **fields: Any) -> Any:
        run = {"shuffle": self._dask.id, "run_id": self._dask.run_id, "worker": self._address}
        return await getattr(self._dask.worker.scheduler, ASK)(question=question, **run, **fields)

    async def _unless_given_up(self, work: Awaitable[T], peer: str, verdict: str) -> T:
        async def is_gone() -> bool:
            self._dask.raise_if_closed()
            return bool(await self._ask(verdict, peer=peer))

        return await unless_gone(work, is_gone)

    # Sending

    def add_partition(self, key: Key, shards: dict[str, Any]) -> None:
        """In a task's thread."""
        try:
            places = self.store.index.get(key) or self.store.write(shards)
        except Exception:  # a full disk, or objects that only Dask's own way can send
            if not self._dask.in_loop(self._stop_keeping):
                raise
            places = {}
        self._dask.in_loop(self._deliver, key, places, shards, "claim", {"digest": fingerprint(shards)})

    async def _deliver(
        self, key: Key, places: Places, shards: Mapping[str, Any], question: str, fields: dict[str, Any]
    ) -> None:
        with self.delivering.more():
            answer = await self._ask(question, key=key, **fields)
            if answer is None:
                self.store.close()
            elif answer[0] == "again":
                raise Reschedule
            elif answer[0] == "skip":
                return
            else:
                self.store.index[key] = places
                self._shed.update(answer[1])
            if answer is None or answer[0] == "send":
                await self._dask.push({to: shard for to, shard in shards.items() if to not in self._shed})

    async def send(self, share: str, send: Callable[[], Awaitable[None]]) -> None:
        if share in self._shed:
            return
        try:
            await self._unless_given_up(send(), share, "is_shed")
        except Gone:
            self._shed.add(share)
        except Exception as error:
            self._dask.raise_if_closed()  # then it is not the receiver's doing
            if not (is_undeliverable(error) and await self._ask("undeliverable", peer=share)):
                raise
            self._shed.add(share)

    async def inputs_done(self) -> None:
        await self.delivering.over()

    async def barrier(self) -> bool:
        """False leaves it to Dask."""
        if (answer := await self._ask("barrier")) == "again":
            raise Reschedule
        return answer is not None

    # Keeping

    async def _watch_the_disk(self) -> None:
        with contextlib.suppress(OSError):  # the worker is closing
            while not self.store.closed:
                await asyncio.sleep(tuning.RECONSIDER if self._dask.is_sent else tuning.SLOW_TICK)
                await asyncio.to_thread(self.store.spare_the_cache)
                if self.store.is_in_the_way():
                    await self._stop_keeping()

    async def _stop_keeping(self) -> bool:
        """Unless the run depends on what is kept."""
        if allowed := not await self._ask("must_keep"):
            self.store.close()
        return allowed

    async def _fetch(self, keeper: str, keys: Sequence[Key], share: str | None) -> Batch:
        run = {"shuffle": self._dask.id, "run_id": self._dask.run_id}
        request = getattr(self._dask.worker.rpc(keeper), SHARDS)(keys=keys[:MAX_KEYS], share=share, **run)
        contents, buffer = await self._unless_given_up(request, keeper, "is_silent")
        return [
            (key, {name: buffer[start : start + length] for name, (start, length) in places.items()})
            for key, places in contents
        ]

    async def take_over(self, keeper: str, keys: Sequence[Key]) -> None:
        while keys:
            for key, pickled in (batch := await self._fetch(keeper, keys, None)):
                places = await self._dask.offload(self.store.write, pickled, True)
                shards = {share: pickle.loads(shard) for share, shard in pickled.items()}
                await self._deliver(key, places, shards, "take_over", {})
            keys = keys[len(batch) :]

    # Receiving

    def receiving(self) -> contextlib.AbstractContextManager[None]:
        return self._receiving.more()

    async def source(self, share: str, key: Key) -> RunAdapter | None:
        """The run from which this worker reads an output. None leaves it to Dask."""
        whole = share in self._inherited and self._inherited[share].whole
        if (answer := await self._ask("route", key=key, share=share, whole=whole)) is None:
            return None
        if answer == "own":
            await self._receiving.over()  # a dead sender's last shards, which a second sending has skipped
            return self._dask
        if answer == "again":
            raise Reschedule
        try:
            return await self._inherit(share, answer)
        except Gone:
            raise Reschedule from None
        except Exception:
            self._dask.raise_if_closed()
            if failed := self._inherited.pop(share, None):
                await failed.run.close()
            if await self._ask("failed", share=share):
                raise
            raise Reschedule from None

    async def _inherit(self, share: str, keepers: Mapping[str, Sequence[Key]]) -> RunAdapter:
        if share not in self._inherited:
            self._inherited[share] = _Inheritance(self._dask.for_another_share())
        mine = self._inherited[share]
        async with mine.fetching:
            if self._inherited.get(share) is not mine:
                raise Gone
            for keeper, keys in keepers.items():
                keys = [key for key in keys if key not in mine.has]
                while keys:
                    batch = await self._fetch(keeper, keys, share)
                    await mine.run.absorb([pickle.loads(each[share]) for _, each in batch if each])
                    mine.has.update(key for key, _ in batch)
                    keys = keys[len(batch) :]
            mine.whole = True
        return mine.run

    async def close(self) -> None:
        self._watching.cancel()
        self.store.close()
        while self._inherited:
            await self._inherited.popitem()[1].run.close()


async def serve(worker: Worker, shuffle: str, run_id: int, keys: Sequence[Key], share: str | None) -> Any:
    run: KeepingRun = await hooks_of(worker, shuffle, run_id)
    if not run.store.index.keys() >= set(keys):
        await run.delivering.over()
    contents, buffer = await asyncio.to_thread(run.store.read, keys, share)
    # A frame of its own is not copied. Within one process, Dask would not unwrap it in a tuple.
    return [contents, to_serialize(buffer)]


async def take_over(worker: Worker, shuffle: str, run_id: int, keeper: str, keys: Sequence[Key]) -> None:
    run: KeepingRun = await hooks_of(worker, shuffle, run_id)
    with contextlib.suppress(Gone, Reschedule):
        await run.take_over(keeper, keys)
