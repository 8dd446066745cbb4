"""A client's ways to the workers and to the scheduler's routes."""

from __future__ import annotations

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._resident.spec import EncodingView
from dask_ccam._resident.steps import messages
from dask_ccam._resident.steps.messages import Diary, Route, StepJob

_links: WeakKeyDictionary[Client, WorkerLinks] = WeakKeyDictionary()


def links_of(client: Client) -> WorkerLinks:
    if client not in _links:
        _links[client] = WorkerLinks(client)
    return _links[client]


async def tell_of_steps(client: Client) -> None:
    """Returns once the scheduler knows of all that have ended."""
    if client in _links:
        await _links[client].tell()


class WorkerLinks:
    """A request goes by way of the scheduler until its worker has been seen to answer this client."""

    def __init__(self, client: Client) -> None:
        self.owed: defaultdict[str, dict[str, bool]] = defaultdict(
            dict
        )  # shares, and whether each was needed
        self._scheduler, self._pool = client.scheduler, client.rpc
        self._may_go_direct = client.direct_to_workers is not False
        self._direct: set[str] = set()
        self._next_knock: dict[str, float] = {}
        self._client = client.id
        self._diaries: defaultdict[StepJob, Diary] = defaultdict(Diary)
        self._telling = asyncio.Lock()
        self._due = False
        self._background: set[asyncio.Future[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    # To the workers

    async def ask(self, worker: str, request: str, **fields: Any) -> Any:
        """None if there was no answer, for whatever reason."""
        try:
            if worker in self._direct:
                return await getattr(self._pool(worker), request)(**fields)
            return await getattr(self._scheduler, messages.RELAY)(
                worker=worker, request=request, fields=fields
            )
        except Exception:
            self._direct.discard(worker)
            return None

    async def _knock(self, worker: str, server_id: str) -> None:
        """Behind a tunnel, the worker's address may be that of another on the client's own side."""
        with suppress(Exception):
            if (await self._pool(worker).identity())["id"] == server_id:
                self._direct.add(worker)

    def _look_for_direct_ways(self, route: Route) -> None:
        now = monotonic()
        self._next_knock = {worker: due for worker, due in self._next_knock.items() if due > now}
        for worker in sorted(route.ids.keys() - self._direct - self._next_knock.keys()):
            self._next_knock[worker] = now + tuning.LONGEST_PAUSE
            self.start(self._knock(worker, route.ids[worker]))

    # To the scheduler

    def diary(self, job: StepJob) -> Diary:
        """What is written in it reaches the scheduler soon."""
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(tuning.SLOW_TICK, lambda: self.start(self.tell()))
        return self._diaries[job]

    async def tell(self) -> None:
        async with self._telling:
            if self._due:
                await self._exchange()

    async def route(self, name: str, view: EncodingView | None) -> Route | None:
        async with self._telling:
            route = await self._exchange(wanted=pickle.dumps((name, view)))
        if route and self._may_go_direct:
            self._look_for_direct_ways(route)
        return route

    async def _exchange(self, **fields: bytes) -> Route | None:
        diaries, self._diaries, self._due = self._diaries, defaultdict(Diary), False
        told = pickle.dumps((self._client, monotonic(), dict(diaries)))
        try:
            answer = await getattr(self._scheduler, messages.ROUTE)(diaries=told, **fields)
        except Exception:  # the client, the scheduler or the plugin has gone, of which a graph will tell
            return None
        return answer and pickle.loads(answer)
