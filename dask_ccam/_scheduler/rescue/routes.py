"""Keep transfers, to workers and to clients, from waiting on a straggler when another holder exists."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._protocol import messages
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.versions import Versions


@dataclass(eq=False)
class Routes(Part):
    """Tells workers and gathers where to fetch from while some workers are sidelined."""

    versions: Versions

    def __post_init__(self) -> None:
        self._gather = self.scheduler.handlers["gather"]
        self._who_has = self.scheduler.handlers["who_has"]
        self.gathered: Counter[TaskState] = Counter()
        self._sent: dict[str, tuple[float, dict[Key, set[str]]]] = {}
        self._until = self._watch_until = 0.0

    def worker_removed(self, address: str) -> None:
        # Dask ends the transfers that have begun. One that was about to would go on knocking for 30 s.
        for peer in filter(self.agents.is_hired, self.agents.states) if self.tasks.active else ():
            self.adapter.send(peer, messages.HANG_UP, peer=address)
        self._until = monotonic() + tuning.AFTERMATH
        self._sent.clear()

    def review(self) -> None:
        """Tell the workers that wait for data where to get it now."""
        now = monotonic()
        if self.adapter.sidelined:
            self._until = now + tuning.AFTERMATH
        if now > self._until:
            self._sent.clear()
            return
        stragglers = [ws.address for ws in self.adapter.sidelined]
        for ws in self.scheduler.running - self.adapter.sidelined:
            needs = [
                ts for ts in self.adapter.awaited(ws) if any(w in self.tasks.active for w in ts.waiters or ())
            ]
            sources = {ts.key: set(self.adapter.sources(ts)) for ts in needs}
            then, before = self._sent.get(ws.address, (0.0, {}))
            if not needs or (now < then + tuning.SLOW_TICK and sources.items() <= before.items()):
                continue
            self._sent[ws.address] = (now, sources)
            self.adapter.refresh_sources(ws, needs)
            if stragglers and self.agents.is_hired(ws.address):
                keys = [ts.key for ts in needs if self.adapter.available(ts)]
                self.adapter.send(ws.address, messages.ABANDON, senders=stragglers, keys=keys)

    def stuck(self, holders: Collection[tuple[Key, Collection[str]]]) -> bool:
        """Whether a client that fetches these results by itself may wait for a sidelined or dead worker."""
        known = self.scheduler.tasks
        ours = [addresses for key, addresses in holders if known.get(key) in self.tasks.records]
        if ours:
            self._watch_until = monotonic() + tuning.LAPSE
        workers = map(self.scheduler.workers.get, {address for addresses in ours for address in addresses})
        return any(ws is None or ws in self.adapter.sidelined for ws in workers)

    def who_has(self, keys: Collection[Key] | None = None) -> Any:
        """A client asks this before it fetches results by itself. So does a worker that misses an input."""
        known = map(self.scheduler.tasks.get, keys or ())
        self.versions.fetched(
            ts for ts in known if ts and ts.who_has and ts.who_wants and ts in self.tasks.records
        )
        return self._who_has(keys=keys)

    @property
    def busy(self) -> bool:
        return bool(self.gathered) or monotonic() < self._watch_until

    async def gather(self, keys: Collection[Key], serializers: list[str] | None = None) -> dict[str, Any]:
        """The scheduler's `gather`, which for our results turns to a second holder once there is one."""
        tasks = [ts for key in keys if (ts := self.scheduler.tasks.get(key)) and ts in self.tasks.records]
        if not tasks:
            return await self._gather(keys=keys, serializers=serializers)
        self.gathered.update(tasks)
        try:
            data = await self._fetch(tasks, serializers)
        except Exception as error:
            self.boundary.failed(error)
            data = {}
        finally:
            self.gathered -= Counter(tasks)
        if rest := [key for key in keys if key not in data]:
            self.versions.fetched(ts for ts in tasks if ts.who_has and ts.key not in data)
            reply = await self._gather(keys=rest, serializers=serializers)
            return {**reply, "data": data | reply["data"]} if reply["status"] == "OK" else reply
        return {"status": "OK", "data": data}

    async def _fetch(self, tasks: list[TaskState], serializers: list[str] | None) -> dict[Key, Any]:
        """As many of the results as can be had; Dask's own `gather` then explains the others."""
        data: dict[Key, Any] = {}
        fetches: dict[asyncio.Future[Any], tuple[str, list[TaskState]]] = {}
        tried: set[tuple[Key, str]] = set()
        try:
            while tasks or fetches:
                batches: defaultdict[str, list[TaskState]] = defaultdict(list)
                for ts in tasks:
                    if source := next(
                        (s for s in self.adapter.sources(ts) if (ts.key, s) not in tried), None
                    ):
                        batches[source].append(ts)
                for source, batch in batches.items():
                    who_has = {ts.key: [source] for ts in batch}
                    fetch = self.adapter.fetch(who_has, serializers)
                    fetches[asyncio.ensure_future(fetch)] = (source, batch)
                tasks = []
                if fetches:
                    await asyncio.wait(fetches, timeout=tuning.TICK)
                for future, (source, batch) in list(fetches.items()):
                    if future.done():
                        # What came from a worker that no longer counts as a holder may be an old version.
                        came = future.result()
                        current = [
                            ts
                            for ts in batch
                            if ts.key in came and any(ws.address == source for ws in ts.who_has or ())
                        ]
                        data.update((ts.key, came[ts.key]) for ts in current)
                        self.versions.fetched(current)
                        tried.update((ts.key, source) for ts in batch)
                    elif all(source in self.adapter.sources(ts) for ts in batch):
                        continue
                    future.cancel()
                    del fetches[future]
                    tasks += [ts for ts in batch if ts.key not in data]
        finally:
            for future in fetches:
                future.cancel()
        return data
