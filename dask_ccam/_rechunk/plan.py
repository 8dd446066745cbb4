"""Which k of a stripe's n blocks a new chunk reads, and what it takes from each. Nothing here acts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from dask.typing import Key

from dask_ccam._rechunk.spec import Assembly, Cut, Mosaic, Recovery, Region, Slot


class Reach(IntEnum):
    """How readily a block gives a piece."""

    HEALTHY = 0
    SLOW = 1
    WHOLE = 2  # no holder runs tasks, so it has to be sent or recomputed whole


class Source(NamedTuple):
    """A block, and the worker that can cut it."""

    key: Key
    reach: Reach
    home: str | None
    nbytes: int


class Stripe(NamedTuple):
    """The blocks, by their indices, of which any k give the chunk with the index `target`."""

    k: int
    target: int
    others: Mapping[int, Key]
    place: int = 0  # of its parities in their bundles


class Detour(NamedTuple):
    """The k blocks that stand in for a chunk."""

    target: int
    basis: dict[int, Source]
    place: int = 0


def choose_route(
    key: Key, stripes: Iterable[Stripe], locate: Callable[[Key], Source | None]
) -> Source | Detour | None:
    """The chunk itself, unless k other blocks are all easier to reach. None if neither can be had."""
    route: Source | Detour | None
    route = own = locate(key)
    reach = own.reach if own else Reach.WHOLE
    for stripe in stripes if reach > Reach.HEALTHY else ():
        better = {i: at for i, other in stripe.others.items() if (at := locate(other)) and at.reach < reach}
        if len(better) >= stripe.k:
            basis = sorted(better, key=lambda i: (better[i].reach, i))[: stripe.k]
            route = Detour(stripe.target, {i: better[i] for i in basis}, stripe.place)
            reach = better[basis[-1]].reach
    return route


def covers(own: Region, other: Region) -> bool:
    """Whether a chunk's own piece starts with all that the chunk has at the places of another's piece."""
    return own[1:] == other[1:] and (
        own[0].start == other[0].start and own[0].stop >= min(other[0].stop, own[0].size)
    )


@dataclass
class Bundle:
    """The pieces that one task cuts for one new chunk."""

    home: str | None
    keys: list[Key] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    reads: int = 0  # the bytes of those blocks, which are all in memory while it runs


class ChunkPlan:
    """A bundle for each worker, and how the new chunk is made of those."""

    def __init__(
        self,
        mosaic: Mosaic,
        routes: Sequence[Source | Detour],
        itemsize: int,
        budget: Callable[[str], float],
    ) -> None:
        """`routes` are those of the mosaic's regions. `budget` is the most that a worker's task may read."""
        self.bundles: list[Bundle] = []
        self._budget = budget
        self._filling: dict[str, int] = {}
        self._slots: dict[tuple[Key, Region, bool, int], Slot] = {}
        tiles = list(zip(mosaic.regions(), routes))
        self._own = {route.key: region for region, route in tiles if isinstance(route, Source)}
        # These come first, so that a piece which serves twice is cut as a checked one.
        recoveries = {
            i: Recovery(
                region,
                route.target,
                {j: self._term(at, region, route.place) for j, at in route.basis.items()},
            )
            for i, (region, route) in enumerate(tiles)
            if isinstance(route, Detour)
        }
        pieces: list[Slot | Recovery] = [
            self._take(route, Cut(region, own=True, checked=False))
            if isinstance(route, Source)
            else recoveries[i]
            for i, (region, route) in enumerate(tiles)
        ]
        self.recovered = list(recoveries)
        self.assembly = Assembly(mosaic.grid, itemsize, pieces)

    def _term(self, source: Source, region: Region, place: int) -> Slot:
        if (own := self._own.get(source.key)) and covers(own, region):
            return self._take(source, Cut(own, own=True, checked=True))
        return self._take(source, Cut(region, own=False, checked=True, place=place))

    def _take(self, source: Source, cut: Cut) -> Slot:
        if (name := (source.key, cut.region, cut.own, cut.place)) not in self._slots:
            bundle = self.bundles[index := self._bundle_for(source)]
            self._slots[name] = index, len(bundle.cuts)
            bundle.keys.append(source.key)
            bundle.cuts.append(cut)
            bundle.reads += source.nbytes
        return self._slots[name]

    def _bundle_for(self, source: Source) -> int:
        if home := source.home:
            index = self._filling.get(home)
            if index is not None and self.bundles[index].reads + source.nbytes <= self._budget(home):
                return index
            self._filling[home] = len(self.bundles)
        self.bundles.append(Bundle(home))
        return len(self.bundles) - 1
