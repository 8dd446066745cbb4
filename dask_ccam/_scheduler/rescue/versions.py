"""Notice when a recomputed input differs, and redo what was made from the old one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key
from distributed.metrics import time
from distributed.scheduler import TaskState

from dask_ccam._protocol.messages import Findings
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.purity import repeatable
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import mark_of

MAX_RESTARTS = 3  # of one input


@dataclass
class Version:
    digest: int | None = None
    recomputed: bool = False
    restarts: int = 0
    readers: set[Key] = field(default_factory=set)  # finished, from this version


class Versions:
    def __init__(self, context: Context, races: Races, placer: Placer) -> None:
        self._c = context
        self._races = races
        self._placer = placer
        self.known: dict[Key, Version] = {}

    def to_witness(self, ts: TaskState) -> list[Key]:
        """The inputs that other tasks read too; only through those can versions mix."""
        side = self._c.side.tasks
        keys = [
            dep.key
            for dep in ts.dependencies
            if len(dep.dependents) > 1
            and dep.run_spec is not None
            and dep.key not in side
            and not mark_of(dep)
        ]
        for key in keys:
            self.known.setdefault(key, Version())
        return keys

    def finished(self, key: Key, worker: str, findings: Findings) -> None:
        """Check the inputs and the result of a task that has entered the graph under `key`."""
        for source, digest in findings.get("inputs", ()):
            if (version := self.known.get(source)) is None:
                continue
            if version.digest in (None, digest) or not version.recomputed:
                version.digest = digest
                version.readers.add(key)
            else:
                self._c.defer(partial(self._read_stale, key, source, worker))
        if "result" in findings and (version := self.known.get(key)):
            if version.digest not in (None, findings["result"]):
                self._c.history.note(time(), worker, f"{key} came out differently; redoing what used it")
                self._c.defer(partial(self._redo, key, version.readers))
                version.readers = set()
            version.digest, version.recomputed = findings["result"], True

    def derived(self, key: Key, sources: Iterable[Key]) -> None:
        """A decoded block has read these inputs, by way of its parity."""
        for source in sources:
            if version := self.known.get(source):
                version.readers.add(key)

    def _read_stale(self, reader: Key, source: Key, worker: str) -> None:
        ts, version = self._c.scheduler.tasks.get(source), self.known.get(source)
        if version is None or version.restarts >= MAX_RESTARTS:
            return
        # Two versions are about. Starting afresh is the one sure way to be left with one.
        if ts and any(ws.address == worker for ws in ts.who_has or ()):
            version.restarts += 1
            self._redo(source, [source, reader])
        else:
            self._redo(source, [reader])

    def _redo(self, source: Key, keys: Iterable[Key]) -> None:
        c = self._c
        for heat in self._races:
            if source in heat.inputs:
                self._races.stop(heat)
        tainted = [ts for key in keys if (ts := c.scheduler.tasks.get(key))]
        seen = set(tainted)
        for ts in tainted:
            fresh = ts.dependents - seen
            seen |= fresh
            tainted += [dependent for dependent in fresh if dependent.key not in c.side.tasks]
            # On the same worker a write cannot overlap with its own first attempt.
            if ts.processing_on and not repeatable(ts):
                self._placer.destinations[ts] = ts.processing_on
        for ts in tainted:
            if ts.state == "memory" and ts.run_spec is not None and not ts.actor:
                c.adapter.redo([ts])
