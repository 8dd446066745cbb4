"""Where the blocks of persisted stripes can be cut right now."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._rechunk.plan import Detour, Reach, Source, Stripe, choose_route
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._scheduler.costs import Costs


class Sources:
    """A view of the cluster at one moment. The chunks in `undecodable` are only read as they are."""

    def __init__(self, residents: ResidentRegistry, costs: Costs, undecodable: Collection[Key]) -> None:
        self.workers = residents.store.workers()
        self._scheduler, self._chunks = residents.store.scheduler, residents.chunks.by_key
        self._costs, self._undecodable = costs, undecodable
        self._routes: dict[Key, Source | Detour | None] = {}

    def route(self, key: Key) -> Source | Detour | None:
        if key not in self._routes:
            self._routes[key] = choose_route(key, self._stripes(key), self._locate)
        return self._routes[key]

    def is_held(self, key: Key) -> bool:
        return bool(self._scheduler.tasks[key].who_has)

    def budget(self, worker: str) -> float:
        return tuning.CUT_STEP * self._scheduler.workers[worker].memory_limit or math.inf

    def _stripes(self, key: Key) -> Iterator[Stripe]:
        if (chunk := self._chunks.get(key)) is None or key in self._undecodable:
            return
        for stripe in reversed(chunk.coded_in):
            yield Stripe(len(stripe.chunks), stripe.chunks.index(chunk), stripe.others(chunk), stripe.place)

    def _locate(self, key: Key) -> Source | None:
        if (ts := self._scheduler.tasks.get(key)) is None:
            return None
        if not ts.who_has:
            # Only a result that is stranded can still need a chunk that has been released.
            recomputable = ts.state == "released" and self._costs.redo_seconds(ts) is not None
            return Source(key, Reach.WHOLE, None, ts.get_nbytes()) if recomputable else None
        holders = [ws.address for ws in ts.who_has]
        # Dask may drop a replica at any time, but not that which keeps the stripe spread.
        keeper = chunk.home if (chunk := self._chunks.get(key)) else None
        home = min(holders, key=lambda worker: (self.workers.rank(worker)[:2], worker != keeper, worker))
        if home in self.workers.responsive:
            reach = Reach.HEALTHY if home in self.workers.healthy else Reach.SLOW
            return Source(key, reach, home, ts.get_nbytes())
        silent = self.workers.silent.issuperset(holders)
        return None if silent else Source(key, Reach.WHOLE, None, ts.get_nbytes())
