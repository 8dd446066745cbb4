"""Turn finished and cancelled tasks into profiles, estimates and the timeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from distributed.metrics import monotonic, time
from distributed.scheduler import TaskState

from dask_ccam._protocol.snapshot import Span, SpanKind
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import Charge

_KINDS: dict[str, SpanKind] = {"encode": "parity", "parity": "parity", "decode": "decode"}


def computing(startstops: Iterable[Mapping[str, Any]]) -> tuple[float, float] | None:
    span = None
    for entry in startstops:
        if entry["action"] == "compute":
            span = entry["start"], entry["stop"]
    return span


class Observer:
    def __init__(self, context: Context, races: Races) -> None:
        self._c = context
        self._races = races

    def _kind(self, ts: TaskState, charge: Charge) -> SpanKind:
        side = self._c.side.tasks.get(ts.key)
        if charge.mark and charge.mark.role == "decode":
            return "decode"
        if side and side.adopt_as:
            return "rescued"
        if charge.mark is None:
            return "other"
        heat = self._races.of(ts)
        if heat and side and side.home and heat.blocks.index(heat.members[ts]) < heat.race.k:
            return "plain"  # the first k blocks of resident data are the work that had to be done anyway
        return _KINDS.get(charge.mark.role, "parity" if side and not side.home else "plain")

    def finished(self, ts: TaskState, charge: Charge, worker: str, span: tuple[float, float]) -> None:
        c, mark, seconds = self._c, charge.mark, span[1] - span[0]
        c.history.add_span(worker, ts.key, self._kind(ts, charge), *span)
        if mark and worker in c.profiles.workers:
            c.profiles.record_throughput(
                monotonic(), worker, (mark.terms.token, mark.role), mark.flops, seconds
            )
            if not charge.hit:
                c.costs.learn(mark, seconds)
        self._learn_weather(charge, charge.hit)

    def interrupted(self, ts: TaskState, charge: Charge, worker: str) -> None:
        """A task has been taken off its worker, or the worker has died."""
        c = self._c
        post = c.fleet.posts.get(worker)
        if post:
            post.ghosts.add(ts.key)
        if post and (since := post.running.pop(ts.key, None)) is not None:
            elapsed = monotonic() - since
            post.clogs.append(max(c.costs.seconds(ts) - elapsed, c.fleet.interval))
            c.history.add_span(worker, ts.key, "cancelled", time() - elapsed, time())
        if charge.hit or c.profiles.state(worker) != "healthy" or worker not in c.scheduler.workers:
            self._learn_weather(charge, True)

    def _learn_weather(self, charge: Charge, hit: bool) -> None:
        if charge.mark and charge.mark.role == "panel":
            self._c.weather.record(monotonic(), hit, charge.progress)

    def running(self) -> list[Span]:
        c, now, clock = self._c, time(), monotonic()
        return [
            Span(
                worker=address, task=str(key), kind=self._kind(ts, c.protection.charges[ts]),
                start=now - (clock - since), stop=now, running=True,
            )
            for address, post in c.fleet.posts.items()
            for key, since in post.running.items()
            if (ts := c.scheduler.tasks.get(key)) in c.protection.charges
        ]  # fmt: skip
