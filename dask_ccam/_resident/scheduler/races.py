"""The races that answer placeholders: a block for each worker, and a decode of the first to suffice."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from dask.typing import Key

from dask_ccam._clock import monotonic
from dask_ccam._codes.storage import restore_stripe
from dask_ccam._compat.task_spec import GraphNode, List, TaskRef
from dask_ccam._protocol.marks import Mark, MarkedTask
from dask_ccam._protocol.race import Race
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.memory import step_bytes
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.layout import WorkerSets, runs_within
from dask_ccam._resident.scheduler.replicas import Replicas
from dask_ccam._resident.scheduler.rows import RowBlocks
from dask_ccam._resident.shares import Bases, Holding, bases_among, first_shares, lateness, whole_teams
from dask_ccam._resident.spec import ProductRequest, ReadRequest, ReduceRequest
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.race.running import RunningRace

Share = list[tuple[int, int]]  # (group, block index) of the resident blocks that one task reads


class ResidentRace(Race):
    """A race over the blocks that exist when it is made. Unresponsive workers are left out."""

    k: int  # the fewest blocks that may suffice

    def __init__(self, stored: RowBlocks, key: Key, mark: Mark, name: str) -> None:
        self.stored, self.targets = stored, [key]
        self.blocks: list[Key] = []
        self.homes: dict[Key, str] = {}
        self._mark, self._name = mark, name
        self._tasks: dict[Key, GraphNode] = {}
        self._shares: list[Share] = []

    @abstractmethod
    def _choose(self, arrived: Sequence[int]) -> list[int] | None:
        """Those of the blocks that decoding would read, or None if they are too few."""

    @abstractmethod
    def _decoder(self, chosen: list[int]) -> tuple[bool, Callable[..., Any], tuple[Any, ...]]:
        """Whether it stands in for a missing block, and the function and its arguments after the blocks."""

    def tasks(self) -> Mapping[Key, GraphNode]:
        return self._tasks

    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        if (chosen := self._choose(arrived)) is None:
            return None
        healthy = self.stored.context.store.workers().healthy
        chosen = self._choose([i for i in arrived if self.homes[self.blocks[i]] in healthy]) or chosen
        solves, func, args = self._decoder(chosen)
        mark = replace(
            self._mark, role="decode", solves=solves, flops=2.0 * len(chosen) * prod(self._mark.shape)
        )
        return MarkedTask.of(key, mark, func, List(*(TaskRef(self.blocks[i]) for i in chosen)), *args)

    def can_finish(self, workers: frozenset[str], running: RunningRace | None = None) -> bool:
        """Whether the blocks of these workers suffice. Once it is `running`, some may have left home."""
        places = (running.whereabouts(key) if running else [self.homes[key]] for key in self.blocks)
        return (
            self._choose([i for i, place in enumerate(places) if not workers.isdisjoint(place)]) is not None
        )

    def _refs(self, share: Share) -> List:
        return List(*(self.stored.ref(group, index) for group, index in share))

    def _add(
        self, kind: str, home: str, share: Share, part: float, func: Callable[..., Any], *args: Any
    ) -> None:
        """Add a block that does that part of the placeholder's work."""
        key = (f"ccam-{kind}-{self._name}", len(self.blocks))
        rows, *others = self._mark.shape or (1,)
        shape = (max(1, round(rows * part)), *others)
        mark = replace(self._mark, role="parity", final=False, flops=self._mark.flops * part, shape=shape)
        self._tasks[key] = MarkedTask.of(key, mark, func, *args)
        self.blocks.append(key)
        self.homes[key] = home
        self._shares.append(share)


class StripeRace(ResidentRace):
    """A race that needs k blocks of each of some stripes."""

    def __init__(self, encoding: Encoding, key: Key, mark: Mark, name: str, stripes: range) -> None:
        super().__init__(encoding, key, mark, name)
        self.stripes = stripes
        self.encoding = encoding
        self._plain_only = False
        self._codes = {stripe: code for stripe in stripes if (code := encoding.groups[stripe].code)}
        self._is_coded = len(self._codes) == len(stripes)
        self.k = min((code.k for code in self._codes.values()), default=1)

    def insist_on_plain(self) -> None:
        """Decode nothing, since the guard has refused, and have stand-ins made where they are needed."""
        self._plain_only = True
        for stripe in self.stripes:
            self.encoding.need_plain(stripe)

    def _bases(self, arrived: Sequence[int]) -> Bases | None:
        blocks = (block for i in arrived for block in self._shares[i])
        return bases_among(blocks, self._codes, self._plain_only) if self._is_coded else None

    def _choose(self, arrived: Sequence[int]) -> list[int] | None:
        if (bases := self._bases(arrived)) is None:
            return None
        return [i for i in arrived if any(index in bases[stripe][1] for stripe, index in self._shares[i])]

    def _decoder(self, chosen: list[int]) -> tuple[bool, Callable[..., Any], tuple[Any, ...]]:
        bases = self._bases(chosen)
        assert bases
        solves = any(code.piece_of(basis[-1]) is None for code, basis in bases.values())
        return solves, *self._call(bases)

    @abstractmethod
    def _call(self, bases: Bases) -> tuple[Callable[..., Any], tuple]: ...


class ProductRace(StripeRace):
    """Multiplies blocks of some stripes by `x`, and decodes their product.

    Given the workers' `speeds`, it starts with k blocks of each large stripe, and keeps the others as spares.
    """

    def __init__(
        self,
        encoding: Encoding,
        key: Key,
        mark: Mark,
        name: str,
        request: ProductRequest,
        x: Any,
        workers: WorkerSets,
        speeds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(encoding, key, mark, name, request.stripes)
        self._request, self._x = request, x
        self._started = monotonic()
        self._half_done: float | None = None  # the seconds that half of the first shares took
        held = encoding.locate(self.stripes, workers)
        # Stand-ins, and blocks saved from a retiring worker, share a worker with another of their stripe.
        doubled = len(held) - len({(holding.worker, holding.stripe) for holding in held})
        self.k = self._fewest = max(1, self.k - doubled)
        first = first_shares(request.view, self._codes, held, speeds) if speeds and self._is_coded else None
        self._multiply(first or held)
        spares = sorted(set(held).difference(first or held), key=lambda holding: holding[:3])
        self.spares = {h: encoding.groups[h.stripe].blocks[h.block] for h in spares}
        if self.spares:
            self.k = len(self.blocks)

    def call_spares_if_late(self, workers: WorkerSets, costs: Costs) -> bool:
        """Once a share is late, add the spares of every stripe that still waits for a block."""
        if not self.spares:
            return False
        store, elapsed = self.stored.context.store, monotonic() - self._started
        out = [i for i, key in enumerate(self.blocks) if workers.healthy.isdisjoint(store.holders(key))]
        if self._half_done is None and 2 * len(out) <= len(self.blocks):
            self._half_done = elapsed
        keys = [self.blocks[i] for i in out]
        troubled = any(self.homes[key] not in workers.healthy or not store.has(key) for key in keys)
        if not out or not (troubled or elapsed > lateness(self._half_done, costs.mark_seconds(self._mark))):
            return False
        awaited = {stripe for i in out for stripe, _ in self._shares[i]}
        # A repair may have given a spare's index to a block of another code.
        current = set(self.stored.keys())
        intact = [h for h, key in self.spares.items() if key in current and store.holders(key)]
        self._multiply([h for h in intact if h.stripe in awaited and h.worker in workers.responsive])
        self.spares, self.k = {}, min(self.k, self._fewest)
        return True

    def _multiply(self, held: list[Holding]) -> None:
        shares: defaultdict[str, Share] = defaultdict(list)
        for holding in held:
            shares[holding.worker].append((holding.stripe, holding.block))
        for worker, share in sorted(shares.items(), key=lambda item: item[1]):
            stripes = [stripe for stripe, _ in share]
            part = sum(1 / self._codes[stripe].k for stripe in stripes) / len(self.stripes)
            call = resident_tasks.multiply, stripes, self._refs(share), self._x, self._request.dtype
            self._add("multiply", worker, share, part, *call)

    def _call(self, bases: Bases) -> tuple[Callable[..., Any], tuple]:
        return resident_tasks.decode, (self._request, bases, self._mark.shape)


class ReadRace(StripeRace):
    """Gives back one stripe as it was encoded."""

    def __init__(
        self, encoding: Encoding, key: Key, task: MarkedTask, name: str, workers: WorkerSets
    ) -> None:
        request: ReadRequest = task.arguments[1]
        super().__init__(encoding, key, task.mark, name, range(request.stripe, request.stripe + 1))
        for worker, stripe, index, _ in sorted(encoding.locate(self.stripes, workers), key=lambda h: h.block):
            if index < self._codes[stripe].n:
                block = encoding.ref(stripe, index)
                self._add("export", worker, [(stripe, index)], 1 / self.k, resident_tasks.export, block)

    def _call(self, bases: Bases) -> tuple[Callable[..., Any], tuple]:
        return restore_stripe, (self._codes[self.stripes[0]], self._mark.shape[0])


class ReduceRace(ResidentRace):
    """Maps every copy of the partitions, and adds up the first team that is complete."""

    def __init__(
        self, replicas: Replicas, key: Key, task: MarkedTask, name: str, workers: WorkerSets
    ) -> None:
        super().__init__(replicas, key, task.mark, name)
        _, request, *args = task.arguments
        self._request: ReduceRequest = request
        held = replicas.locate(range(len(replicas.groups)), workers)
        members: defaultdict[int, defaultdict[str, Share]] = defaultdict(lambda: defaultdict(list))
        for worker, partition, team, _ in held:
            members[team][worker].append((partition, team))
        self._teams: list[range] = []
        for team in whole_teams(held, len(replicas.groups)):
            first = len(self.blocks)
            for worker, share in members[team].items():
                # A task has all of its inputs in memory at once.
                sizes = [len(replicas.groups[i].rows) * replicas.spec.row_bytes for i, _ in share]
                budget = step_bytes(replicas.context.store.memory([worker]).values())
                for run in runs_within(sizes, budget):
                    call = resident_tasks.map_partitions, request, self._refs(share[run]), *args
                    self._add("map", worker, share[run], 1, *call)
            self._teams.append(range(first, len(self.blocks)))
        self.k = min(map(len, self._teams), default=1)

    def _choose(self, arrived: Sequence[int]) -> list[int] | None:
        return next((list(team) for team in self._teams if set(team).issubset(arrived)), None)

    def _decoder(self, chosen: list[int]) -> tuple[bool, Callable[..., Any], tuple[Any, ...]]:
        first_team = self._shares[chosen[0]][0][1] == 0
        return not first_team, resident_tasks.add_up, (self._request.dtype,)
