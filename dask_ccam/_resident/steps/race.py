"""One step, on the client: send its shares, call in spares, and decode the first answers that suffice."""

from __future__ import annotations

import asyncio
import logging
import math
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, new_id
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._protocol.snapshot import GroupRow, SpanKind
from dask_ccam._resident.shares import Habit, Holding, lateness
from dask_ccam._resident.steps import messages
from dask_ccam._resident.steps.kinds import DirectStep, Holdings
from dask_ccam._resident.steps.links import WorkerLinks
from dask_ccam._resident.steps.messages import Answer, Packed, Route, ShareRow, pack, unpack

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    """One share that has been sent."""

    name: str
    share: Holdings
    needed: bool  # it is part of the work that a plain step would do
    ended: bool = False
    value: Any = None

    @property
    def worker(self) -> str:
        return self.share[0].worker


class StepRace:
    """It gives up on anything that only a repair can get past. A graph then does the step."""

    def __init__(
        self, links: WorkerLinks, dataset: str, step: DirectStep, route: Route, habit: Habit
    ) -> None:
        self._links, self._dataset, self._step = links, dataset, step
        self._route, self._habit = route, habit
        self._id, self._started = new_id(), monotonic()
        self._requests: list[_Request] = []
        self._answering = route.ids.keys()  # workers
        self._news = asyncio.Event()
        self._half_done: float | None = None
        self._held = [h for h in route.blocks if len(links.owed.get(h.worker, ())) < tuning.MOST_IN_FLIGHT]
        self._spares: list[Holding] = []
        self._k = 0

    async def run(self) -> np.ndarray | None:
        try:
            return await self._finish() if self._start() else None
        finally:
            self._habit.seconds = monotonic() - self._started
            self._abandon()

    def _start(self) -> bool:
        step, route, held, owed = self._step, self._route, self._held, self._links.owed
        speeds = self._habit.speeds(self._started, route.speeds)
        prompt = {w: speed for w, speed in speeds.items() if not any(owed.get(w, {}).values())}
        first = step.first(held, route, prompt)
        if first is None and len(prompt) < len(speeds):
            first = step.first(held, route, speeds)
        shares = step.shares(first or held, route)
        if (needed := step.choose(shares, route)) is None:
            return False
        self._k, self._spares = len(needed), sorted(set(held).difference(first or held), key=lambda h: h[:3])
        self._send(shares, set(needed))
        return True

    def _send(self, shares: Iterable[Holdings], needed: set[Holdings]) -> None:
        for share in shares:
            request = _Request(f"ccam-step-{self._id}-{len(self._requests)}", share, share in needed)
            self._requests.append(request)
            self._links.start(self._ask(request))

    @cached_property
    def _fold(self) -> Packed:
        return pack(self._step.fold)

    async def _ask(self, request: _Request) -> None:
        links, step, worker = self._links, self._step, request.worker
        sent, answer = monotonic(), None
        try:
            blocks = pickle.dumps([(h.stripe, self._route.blocks[h]) for h in request.share])
            reply = await links.ask(worker, messages.SHARE, name=request.name, fold=self._fold, blocks=blocks)
            if reply:
                answer = Answer(reply["value"] and unpack(reply["value"]), reply["blocks"], reply["seconds"])
        except Exception:  # the graph will meet the same, and tell the user
            logger.debug("The share %s has failed", request.name, exc_info=True)
        request.ended, request.value = True, answer and answer.value
        self._news.set()
        links.owed[worker].pop(request.name, None)
        if not links.owed[worker]:
            del links.owed[worker]
        if answer:
            kind: SpanKind = "cancelled" if answer.value is None else "plain" if request.needed else "parity"
            like, now = f"{self._dataset} {step.like}", monotonic()
            if request.needed and now > sent:
                self._habit.record(now, worker, answer.blocks, now - sent)
            links.diary(step.job).shares.append(
                ShareRow(
                    worker, step.name, kind, like, answer.blocks, bool(step.view), now - answer.seconds, now
                )
            )

    async def _finish(self) -> np.ndarray | None:
        refresh_at, refreshing = self._started + tuning.SLOW_TICK, None
        while True:
            self._news.clear()
            answers = {each.share: each.value for each in self._requests if each.value is not None}
            # The first shares of a step with spares have no block too many.
            is_due = len(answers) == len(self._requests) or not self._spares or self._route.plain
            if is_due and (chosen := self._step.choose(answers, self._route)):
                if (result := await self._decode({share: answers[share] for share in chosen})) is not None:
                    return result
                continue
            pending = [r.share for r in self._requests if not r.ended and r.worker in self._answering]
            intact = len(answers) + len(pending) == len(self._requests) and not self._route.plain
            hopeless = not intact and self._step.choose([*answers, *pending], self._route) is None
            now, late_at = monotonic(), self._late_at(len(answers))
            if self._spares and (hopeless or now >= late_at):
                self._call_spares()
                continue
            if hopeless or now >= late_at:
                return None
            if now >= refresh_at:
                refresh_at = now + tuning.SLOW_TICK
                if refreshing is None or refreshing.done():
                    refreshing = self._links.start(self._refresh())
            timer = asyncio.get_running_loop().call_later(min(late_at, refresh_at) - now, self._news.set)
            await self._news.wait()
            timer.cancel()

    async def _refresh(self) -> None:
        route = await self._links.route(self._dataset, self._step.view)
        self._answering = (route.ids if route else {}).keys()
        self._news.set()

    def _late_at(self, arrived: int) -> float:
        """When to call in the spares or, if nothing may be decoded, to have a graph make stand-ins."""
        if self._half_done is None and arrived and 2 * arrived >= self._k:
            self._half_done = monotonic() - self._started
        if self._spares:
            out = (each for each in self._requests if not each.ended)
            usual = max((self._habit.expected(each.worker, len(each.share)) for each in out), default=0.0)
            # A worker that is always behind is not late, unless the spares would be far quicker.
            excused = min(tuning.LATE_FACTOR * usual, 3 * (self._half_done or 0.0))
            return self._started + max(lateness(self._half_done, self._habit.seconds), excused)
        if self._route.plain and self._half_done is not None:
            return self._started + tuning.STALL + tuning.OVERDUE_FACTOR * self._half_done
        return math.inf

    def _call_spares(self) -> None:
        awaited = {h.stripe for each in self._requests if each.value is None for h in each.share}
        spares = [h for h in self._spares if h.stripe in awaited or self._route.plain]
        self._spares = []
        self._send(self._step.shares(spares, self._route), set())

    async def _decode(self, answers: dict[Holdings, Any]) -> np.ndarray | None:
        """None if the guard refuses. Only plain blocks count from then on."""
        step, route, reached_k = self._step, self._route, monotonic()
        try:
            if sum(value.__sizeof__() for value in answers.values()) < tuning.MIN_BLOCK_BYTES:
                result = step.result(answers, route)
            else:
                result = await asyncio.to_thread(step.result, answers, route)
        except InaccurateDecode:
            self._links.diary(step.job).refusals.append((self._dataset, step.view))
            self._route, asked = replace(route, plain=True), {h for r in self._requests for h in r.share}
            self._spares = [h for h in self._held if h not in asked and h.piece is not None]
            return None
        row = GroupRow(
            name=step.name, k=len(answers), n=len(self._requests),
            arrived=sum(each.value is not None for each in self._requests),
            decoded=int(step.decodes(answers, route)),
            started=self._started, reached_k=reached_k, running=False, job=0,
        )  # fmt: skip
        self._links.diary(step.job).steps.append(row)
        return result

    def _abandon(self) -> None:
        """A worker that owes a needed share is only a spare for later steps, or nothing if it owes many."""
        for request in self._requests:
            if not request.ended:
                self._links.owed[request.worker][request.name] = request.needed
                self._links.start(self._cancel(request))
            request.value = None

    async def _cancel(self, request: _Request) -> None:
        """Not at once in a short step, whose last shares are done sooner than another message is read."""
        await asyncio.sleep(self._started + tuning.LATE_SHARE_FLOOR - monotonic())
        if not request.ended:
            await self._links.ask(request.worker, messages.CANCEL, name=request.name)
