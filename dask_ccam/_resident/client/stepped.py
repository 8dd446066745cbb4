"""Lazy results that `compute()` takes as a step, and that are ordinary collections in any graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import get_scheduler
from dask.delayed import Delayed

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.arrays import meta_of
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.spec import EncodingView
from dask_ccam._resident.steps.kinds import DirectStep
from dask_ccam._resident.steps.links import links_of
from dask_ccam._resident.steps.messages import Route
from dask_ccam._resident.steps.race import StepRace


async def _fetch_route(lease: Lease, view: EncodingView | None) -> Route | None:
    route = await links_of(lease.client).route(lease.name, view)
    if route and route.is_lasting:
        lease.routes[view] = route, monotonic()
    else:
        lease.routes.pop(view, None)
    return route


async def take(lease: Lease, step: DirectStep) -> np.ndarray | None:
    """None if it is left to a graph."""
    links, fetch = links_of(lease.client), partial(_fetch_route, lease, step.view)
    route, fetched = lease.routes.get(step.view, (None, 0.0))
    if route is None or (age := monotonic() - fetched) > tuning.LAPSE:
        route = await fetch()
    elif age > tuning.SLOW_TICK:
        lease.routes[step.view] = route, monotonic()
        links.start(fetch())
    started, usual = monotonic(), lease.step_seconds.get(step.like, 0.0)
    result = await StepRace(links, lease.name, step, route, usual).run() if route else None
    lease.step_seconds[step.like] = monotonic() - started
    if result is None:
        lease.routes.pop(step.view, None)
        await links.tell()  # of a refusal, so that the graph need not find that out again
    return result


@dataclass(frozen=True)
class Shortcut:
    """The step that gives a collection's value, but for a last touch."""

    lease: Lease
    step: DirectStep
    finish: Callable[[np.ndarray], Any] = np.asarray

    def compute(self, options: dict[str, Any], by_graph: Callable[..., Any]) -> Any:
        client = self.lease.client
        usable = client.status == "running" and not client.asynchronous and options.keys() <= {"scheduler"}
        if usable and get_scheduler(**options) == client.get:
            result = client.sync(take, self.lease, self.step)
            if result is not None:
                return self.finish(result)
        return by_graph(**options)


class SteppedArray(Array):
    """Whatever is made from it is a plain Dask array."""

    shortcut: Shortcut
    _stands_for: str

    @classmethod
    def of(cls, array: Array, shortcut: Shortcut) -> SteppedArray:
        stepped = cls(array.dask, array.name, array.chunks, meta=meta_of(array))
        stepped.shortcut, stepped._stands_for = shortcut, array.name
        return stepped

    def compute(self, **options: Any) -> Any:
        if self.name != self._stands_for:  # it has been assigned to
            return super().compute(**options)
        return self.shortcut.compute(options, super().compute)


def conjugated(product: Array) -> Array:
    if not isinstance(product, SteppedArray):
        return product.conj()
    return SteppedArray.of(product.conj(), replace(product.shortcut, finish=np.conj))


class SteppedDelayed(Delayed):
    """The same for a sum that is a tuple or a dict."""

    __slots__ = ("_items", "_shortcut")

    def __init__(self, key: str, graph: Any, length: int | None, shortcut: Shortcut) -> None:
        super().__init__(key, graph, length=length)
        self._shortcut, self._items = shortcut, length

    def compute(self, **options: Any) -> Any:
        return self._shortcut.compute(options, super().compute)

    def __reduce__(self) -> tuple[Any, ...]:
        return Delayed, (self.key, self.dask, self._items)
