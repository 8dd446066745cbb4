"""Notice when a recomputed input differs, and redo what was made from the old one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.metrics import time
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._protocol.messages import Findings
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks, Version

MAX_RESTARTS = 3  # of one input


@dataclass(eq=False)
class Versions:
    """Compares the fingerprints that workers take of shared inputs."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    races: Races
    costs: Costs
    history: History
    defer: Defer

    def _version(self, key: Key) -> Version | None:
        """An input's version, as far as jobs that are still running have read it."""
        ts = self.adapter.scheduler.tasks.get(key)
        record = self.tasks.records.get(ts) if ts else None
        if record is None or record.version is None:
            return None
        readers = record.version.readers
        if over := [submission for submission in readers if not submission.unfinished]:
            for submission in over:
                del readers[submission]
            if not readers:
                record.version = Version()
        return record.version

    def is_witnessed(self, key: Key) -> bool:
        return self._version(key) is not None

    def to_witness(self, ts: TaskState) -> list[Key]:
        """The inputs that other tasks read too; only through those can versions mix."""
        keys = []
        for dep in ts.dependencies:
            if len(dep.dependents) > 1 and dep.run_spec is not None:
                record = self.tasks.record(dep)
                if not (record.side or record.mark):
                    record.version = self._version(dep.key) or Version()
                    keys.append(dep.key)
        return keys

    def finished(self, ts: TaskState, record: TaskRecord, worker: str, findings: Findings) -> None:
        """Check the inputs and the result of a task that has entered the graph."""
        for source, digest in findings.get("inputs", ()):
            if (version := self._version(source)) is None:
                continue
            if version.digest in (None, digest) or not version.recomputed:
                version.digest = digest
                version.readers.setdefault(record.submission, set()).add(ts.key)
            else:
                self.defer(partial(self._read_stale, ts.key, source, worker))
        if "result" in findings and (version := self._version(ts.key)):
            if version.digest not in (None, findings["result"]):
                self.history.note(time(), worker, f"{ts.key} came out differently")
                self.defer(partial(self._redo, ts.key, set().union(*version.readers.values())))
                version.readers = {submission: set() for submission in version.readers}
            version.digest, version.recomputed = findings["result"], True

    def derived(self, ts: TaskState, record: TaskRecord, sources: Iterable[Key]) -> None:
        """A decoded block has read these inputs, by way of its parity."""
        for source in sources:
            if version := self._version(source):
                version.readers.setdefault(record.submission, set()).add(ts.key)

    def _read_stale(self, reader: Key, source: Key, worker: str) -> None:
        ts, version = self.adapter.scheduler.tasks.get(source), self._version(source)
        if version is None or version.restarts >= MAX_RESTARTS:
            return
        # Two versions are about. Starting afresh is the one sure way to be left with one.
        if ts and any(ws.address == worker for ws in ts.who_has or ()):
            version.restarts += 1
            self._redo(source, [source, reader])
        else:
            self._redo(source, [reader])

    def spoils(self, ts: TaskState, findings: Findings) -> bool:
        """Whether a second copy differs from a result that has gone into something which cannot be redone."""
        version = self._version(ts.key)
        if version is None or version.digest is None or findings.get("result") in (None, version.digest):
            return False
        return self._tainted(set().union(*version.readers.values())) is None

    def _tainted(self, keys: Iterable[Key]) -> list[TaskState] | None:
        """These tasks and their descendants. None if redoing them would repeat an effect."""
        tainted = [ts for key in keys if (ts := self.adapter.scheduler.tasks.get(key))]
        seen = set(tainted)
        for ts in tainted:
            fresh = ts.dependents - seen
            seen |= fresh
            tainted += [dependent for dependent in fresh if not self.tasks.side(dependent)]
            begun = ts.state == "memory" or (ts.processing_on and not self.tasks.record(ts).awaits_permit)
            if begun and self.costs.redo_seconds(ts) is None:
                return None
        return tainted

    def _redo(self, source: Key, keys: Iterable[Key]) -> None:
        for race in self.races:
            if source in race.inputs:
                self.races.stop(race)
        if (tainted := self._tainted(keys)) is None:
            self.adapter.warn(
                f"{source} came out differently when it was computed again. Tasks with effects have used the "
                "first version and are not repeated, so this job mixes the two, as plain Dask would."
            )
        for ts in tainted or ():
            if ts.state == "memory":
                self.adapter.redo([ts])
