"""What a client keeps between its steps on one data set."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from distributed import Client

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._resident.shares import Habit
from dask_ccam._resident.spec import EncodingView
from dask_ccam._resident.steps.kinds import DirectStep
from dask_ccam._resident.steps.links import links_of
from dask_ccam._resident.steps.messages import Route
from dask_ccam._resident.steps.race import StepRace


class StepSource:
    """A data set, by the name that the scheduler has for it."""

    def __init__(self, client: Client, name: str) -> None:
        self.client, self.name = client, name
        self.routes: dict[EncodingView | None, tuple[Route, float]] = {}  # and when each was fetched
        self._habits: defaultdict[str, Habit] = defaultdict(Habit)

    async def take(self, step: DirectStep) -> np.ndarray | None:
        """None if it is left to a graph."""
        links = links_of(self.client)
        route, fetched = self.routes.get(step.view, (None, 0.0))
        if route is None or (age := monotonic() - fetched) > tuning.LAPSE:
            route = await self._fetch_route(step.view)
        elif age > tuning.SLOW_TICK:
            self.routes[step.view] = route, monotonic()
            links.start(self._fetch_route(step.view))
        result = await self._race(step, route)
        if result is None and route:
            tried, route = route, await self._fetch_route(step.view)
            if route and route.blocks.keys() != tried.blocks.keys():  # a repair has moved them
                result = await self._race(step, route)
        if result is None:
            self.routes.pop(step.view, None)
            await links.tell()  # of a refusal, so that the graph need not find that out again
        return result

    async def _race(self, step: DirectStep, route: Route | None) -> np.ndarray | None:
        if route is None:
            return None
        return await StepRace(links_of(self.client), self.name, step, route, self._habits[step.like]).run()

    async def _fetch_route(self, view: EncodingView | None) -> Route | None:
        route = await links_of(self.client).route(self.name, view)
        if route and route.is_lasting:
            self.routes[view] = route, monotonic()
        else:
            self.routes.pop(view, None)
        return route
