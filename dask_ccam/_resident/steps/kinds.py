"""The two kinds of step: which blocks each starts with, and which answers suffice. They only decide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_ccam._protocol.blocks import Blocks
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.shares import Holding, bases_among, first_shares, whole_teams
from dask_ccam._resident.spec import EncodingView, ProductRequest, ReduceRequest
from dask_ccam._resident.steps.messages import Fold, Route, StepJob

Holdings = tuple[Holding, ...]  # the blocks of one share


def _grouped(held: Iterable[Holding], by_team: bool) -> list[Holdings]:
    shares = defaultdict(list)
    for holding in held:
        shares[holding.worker, holding.block * by_team].append(holding)
    return sorted(map(tuple, shares.values()), key=lambda share: (share[0].block, share[0].stripe))


class DirectStep(ABC):
    """One operation on resident data, whose operands are all on the client."""

    name: str
    like: str
    view: EncodingView | None  # of a product
    fold: Fold
    title: str  # for its job
    blocks: Blocks = ()  # in which it is taken

    @property
    def job(self) -> StepJob:
        return StepJob(self.title, self.blocks)

    @abstractmethod
    def shares(self, held: Iterable[Holding], route: Route) -> list[Holdings]:
        """Those of the blocks that are of any use, by worker."""

    def first(
        self, held: Sequence[Holding], route: Route, speeds: Mapping[str, float]
    ) -> list[Holding] | None:
        """The blocks to start with, if that is not all of them."""
        return None

    @abstractmethod
    def choose(self, shares: Collection[Holdings], route: Route) -> list[Holdings] | None:
        """Those of the shares that the result is made of, or None if they are too few."""

    @abstractmethod
    def result(self, answers: Mapping[Holdings, Any], route: Route) -> np.ndarray:
        """From the answers to the chosen shares. It may raise `InaccurateDecode`."""

    @abstractmethod
    def decodes(self, chosen: Collection[Holdings], route: Route) -> bool:
        """Whether redundant blocks stand in for missing ones."""


@dataclass
class ProductStep(DirectStep):
    """All stripes times `x`."""

    name: str
    request: ProductRequest
    x: np.ndarray = field(repr=False)
    shape: tuple[int, ...]  # of the result

    def __post_init__(self) -> None:
        self.view, dtype = self.request.view, self.request.dtype
        self.like, self.title = f"{self.view} {self.x.shape} {dtype}", "matmul"
        self.fold = partial(resident_tasks.multiply_one_more, self.x, dtype)

    def shares(self, held: Iterable[Holding], route: Route) -> list[Holdings]:
        return _grouped((h for h in held if not route.plain or h.piece is not None), by_team=False)

    def first(
        self, held: Sequence[Holding], route: Route, speeds: Mapping[str, float]
    ) -> list[Holding] | None:
        return None if route.plain else first_shares(self.request.view, route.codes, held, speeds)

    def _bases(self, shares: Collection[Holdings], route: Route) -> Any:
        return bases_among(((h.stripe, h.block) for share in shares for h in share), route.codes, route.plain)

    def choose(self, shares: Collection[Holdings], route: Route) -> list[Holdings] | None:
        if (bases := self._bases(shares, route)) is None:
            return None
        return [share for share in shares if any(h.block in bases[h.stripe][1] for h in share)]

    def result(self, answers: Mapping[Holdings, Any], route: Route) -> np.ndarray:
        out = resident_tasks.decode(
            list(answers.values()), self.request, self._bases(answers, route), self.shape
        )
        assert isinstance(out, np.ndarray)
        return out

    def decodes(self, chosen: Collection[Holdings], route: Route) -> bool:
        return any(code.piece_of(basis[-1]) is None for code, basis in self._bases(chosen, route).values())


@dataclass
class ReduceStep(DirectStep):
    """The sum of a function over all partitions. A block's index is its team."""

    name: str
    request: ReduceRequest
    args: Sequence[Any] = field(repr=False)

    def __post_init__(self) -> None:
        self.view, self.like = None, funcname(self.request.func)
        self.title = f"{self.like}, map_reduce"
        self.fold = partial(resident_tasks.map_one_more, self.request, self.args)

    def shares(self, held: Iterable[Holding], route: Route) -> list[Holdings]:
        teams = whole_teams(held := list(held), len(route.codes))
        return _grouped((h for h in held if h.block in teams), by_team=True)

    def choose(self, shares: Collection[Holdings], route: Route) -> list[Holdings] | None:
        teams = whole_teams((h for share in shares for h in share), len(route.codes))
        return [share for share in shares if share[0].block == teams[0]] if teams else None

    def result(self, answers: Mapping[Holdings, Any], route: Route) -> np.ndarray:
        return resident_tasks.add_up(answers.values(), self.request.dtype)

    def decodes(self, chosen: Collection[Holdings], route: Route) -> bool:
        return any(share[0].block for share in chosen)
