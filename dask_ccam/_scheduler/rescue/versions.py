"""Keep one version of every result, though a second attempt may differ, or meet a changed input."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import has_run
from dask_ccam._compat.shuffle import is_barrier
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Orders
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import Submission, TaskRecord, Version

DIFFERENT = "it was not shown to come out the same again, and its first result has been used"


@dataclass(eq=False)
class Versions(Part):
    """Has digests taken before results are read, and says whether a new result may replace an old one."""

    races: Races

    def __post_init__(self) -> None:
        self._digesting: dict[str, asyncio.Future[None]] = {}
        self._undigested: defaultdict[str, list[Key]] = defaultdict(list)  # by their holders
        self.lent: set[TaskState] = set()  # results that plain Dask would have had to make afresh

    def of(self, ts: TaskState) -> Version:
        record = self.tasks.record(ts)
        if record.version is None:  # anyone may have read what was made while the plugin did not look
            record.version = Version(escaped=has_run(ts) and not record.seen_made)
        readers = record.version.readers
        for submission in [submission for submission in readers if not submission.unfinished]:
            del readers[submission]
            record.version.escaped = True
        return record.version

    def digest(self, ts: TaskState) -> int | None:
        return version.digest if (version := self.tasks.peek(ts).version) else None

    def watch(self, ts: TaskState) -> int | None:
        """The digest that the result must still have, once a task of the user's may have changed it."""
        version = self.of(ts)
        version.watched = True
        read = version.escaped or version.readers or any(not self.tasks.side(t) for t in ts.waiters or ())
        return version.digest if read else None

    def _is_shared(self, ts: TaskState) -> bool:
        """Only through a result with several readers can versions mix."""
        if ts.who_wants:
            return True
        if len(ts.dependents) < 2:
            return False
        readers = (
            t for t in ts.dependents if not ((side := self.tasks.side(t)) and (side.repeats or side.pin))
        )
        return bool(next(readers, None) and next(readers, None))

    def _is_exposed(self, ts: TaskState) -> bool:
        """Whether a task that has read the result may have changed it."""
        if is_barrier(ts):
            return False
        if self.digest(ts) is None and ts in self.tasks.records and self.of(ts).untouched:
            return False
        return any(map(self.hazards.is_doubtful, ts.dependents))

    def lent_to(self, ts: TaskState) -> list[TaskState]:
        """Those of the task's inputs that are lent, and that a reader may have changed."""
        if has_run(ts):  # so it may be the reader, and only a pin may have kept the input since
            pinned = (dep for dep in ts.dependencies if dep.who_has and self._is_pinned(dep))
            self.lent.update(pinned)
        if not self.lent or self.tasks.side(ts):
            return []
        return [dep for dep in ts.dependencies if dep in self.lent and self._is_exposed(dep)]

    def _is_pinned(self, ts: TaskState) -> bool:
        return len(ts.waiters or ()) <= tuning.SHORTLIST and any(map(self.side.is_pin, ts.waiters or ()))

    def changed(self, ts: TaskState) -> None:
        """An attempt has found that this input no longer has its digest."""
        if ts in self.lent and ts.state == "memory":
            self.lent.discard(ts)
            self.adapter.redo([ts])

    # Orders

    def brief(self, ts: TaskState, record: TaskRecord, original: TaskState | None, orders: Orders) -> None:
        """`original` is the task that this one repeats for the plugin's sake, if it does."""
        if original:
            orders["expect"] = [
                (dep.key, self.digest(dep)) for dep in ts.dependencies if self._is_exposed(dep)
            ]
            orders["lasting"] = [dep.key for dep in ts.dependencies if self._is_shared(dep)]
            if original is ts or record.adopt_as:
                orders["digest"] = "always"
            return
        if record.side:
            target = self.scheduler.tasks.get(record.adopt_as) if record.adopt_as else None
            if target and self.digest(target) is not None and not record.side.parts:
                orders["digest"] = "always"
            return
        if ts.actor:
            return
        library = self.hazards.is_library(ts)
        if lent := self.lent_to(ts):
            orders["expect"] = [(dep.key, self.digest(dep)) for dep in lent]
            orders["lent"] = True
        for dep in () if library else ts.dependencies:
            self.of(dep).untouched = False
        if not library or self.digest(ts) is not None or self._will_need_digest(ts, record):
            orders["digest"] = "if cheap"
        if witness := [dep.key for dep in ts.dependencies if self._lacks_digest(dep, library)]:
            orders["witness"] = witness

    def _will_need_digest(self, ts: TaskState, record: TaskRecord) -> bool:
        """Its reader could take it too, but may fall silent between getting its permit and saying so."""
        if not record.mark and self._is_shared(ts):
            return True
        return len(ts.dependents) == 1 and not self.hazards.is_library(next(iter(ts.dependents)))

    def _lacks_digest(self, dep: TaskState, read_by_library: bool) -> bool:
        if dep.actor or is_barrier(dep) or self.digest(dep) is not None:
            return False
        record = self.tasks.peek(dep)
        if not read_by_library or (record.version and record.version.watched):
            return True
        return dep.run_spec is not None and not (record.mark or record.side) and self._is_shared(dep)

    def witnessed(self, worker: str, digests: Iterable[tuple[Key, int]]) -> None:
        for key, digest in digests:
            if (ts := self.scheduler.tasks.get(key)) and ts.who_has:
                version = self.of(ts)
                version.digest = digest if version.digest is None else version.digest

    async def take_digests(self) -> None:
        """Of the results that clients hold, so that a recomputed one can be shown to be equal."""
        for ts in {ts for client in self.scheduler.clients.values() for ts in client.wants_what}:
            if ts.who_has and ts.run_spec is not None:
                self.catch_up(ts, self.adapter.sources(ts)[0])
        if asked := self.ask_for_digests():
            await asyncio.wait(asked, timeout=tuning.HICCUP)

    def catch_up(self, ts: TaskState, worker: str) -> None:
        """Have the digest taken of a result that was made while no agent looked."""
        if self._lacks_digest(ts, read_by_library=True):
            if not self._undigested[worker]:  # at once, as its worker may fall silent
                self.defer(self.ask_for_digests)
            self._undigested[worker].append(ts.key)

    def ask_for_digests(self) -> list[asyncio.Future[None]]:
        asked: list[asyncio.Future[None]] = []
        for worker in list(self._undigested):
            if (agent := self.agents.states.get(worker)) is None or agent.error:
                del self._undigested[worker]
            elif agent.hired and worker not in self._digesting:
                asked.append(
                    asyncio.ensure_future(self._ask_for_digests(worker, self._undigested.pop(worker)))
                )
                self._digesting[worker] = asked[-1]
        return asked

    async def _ask_for_digests(self, worker: str, keys: list[Key]) -> None:
        try:
            with contextlib.suppress(Exception):  # the worker, or its agent, has left
                self.witnessed(worker, await self.adapter.ask(worker, messages.DIGEST, keys=keys))
        finally:
            del self._digesting[worker]

    # Reading

    def read(self, reader: TaskState, submission: Submission | None, inputs: Iterable[TaskState]) -> None:
        """A task has finished with these. It has no `submission` if the plugin does not look after it."""
        for ts in inputs:
            if ts in self.tasks.records and not self.tasks.side(ts) and self._is_shared(ts):
                if submission:
                    self.of(ts).readers.setdefault(submission, set()).add(reader.key)
                else:
                    self.of(ts).escaped = True

    def fetched(self, tasks: Iterable[TaskState]) -> None:
        """A client has these results, or is about to."""
        for ts in tasks:
            self.of(ts).escaped = True

    # Replacing

    def made(self, ts: TaskState, record: TaskRecord, worker: str, digest: int | None) -> None:
        """A task has finished by itself, perhaps not for the first time."""
        old, record.seen_made = record.version, True
        ours = record.is_repeating
        if self.lent:
            self.lent.discard(ts)
        if (old or ours) and sends_shards(ts):  # its result only names the run of the shuffle
            return
        if old is None:
            differed = ours and not self.costs.is_reproducible(ts)
            record.version = Version(digest, differed=differed) if differed or digest is not None else None
            return
        if digest is not None and digest == old.digest:
            return
        known = None not in (digest, old.digest)
        if known:
            self.history.note(worker, f"{ts.key} came out differently", self.job_of(ts))
        if not known and (not ours or self.costs.is_reproducible(ts)):
            old.digest = digest
        elif not ours:
            self.defer(partial(self._redo_readers, ts, self._readers(ts)))
            record.version = Version(digest, differed=True)
        elif (tainted := self._to_take_back(ts)) is None:
            self.hazards.spoil(ts, DIFFERENT, final=True)
            self.defer(partial(self._drop, ts))
        else:
            record.version = Version(digest, differed=True)
            self.defer(partial(self._take_back, ts, tainted))

    def adopted(self, ts: TaskState, digest: int | None, restored: bool) -> None:
        """What is `restored` may have been saved only after a reader had changed it."""
        version = self.of(ts)
        version.untouched = len(ts.who_has or ()) == 1
        if version.digest is None or not restored:
            version.digest = digest
        if not restored:
            self.lent.discard(ts)

    def allow(self, ts: TaskState, digest: int | None, reproducible: bool) -> bool:
        """Whether a second copy's result may stand for the task's. If so, what that outdates is redone."""
        if not has_run(ts):
            return True
        old = self.of(ts).digest
        if (digest == old) if old is not None else reproducible:
            return True
        if None not in (digest, old):
            self.history.note("", f"{ts.key} came out differently", self.job_of(ts))
        if (tainted := self._to_take_back(ts)) is None:
            return False
        # Releasing it is the one sure way to cancel the transfers of the old version.
        under_way = self._is_shared(ts) and any(reader.processing_on for reader in tainted)
        self.tasks.record(ts).version = Version(digest, differed=True)
        self._take_back(ts, tainted)
        if under_way and ts.who_has:
            self.adapter.redo([ts])
        # Second copies that wait for it have been told to expect the old version.
        self.adapter.redo([t for t in ts.waiters or () if self.tasks.record(t).is_repeating])
        return True

    def _readers(self, ts: TaskState) -> list[TaskState]:
        keys = set().union(*self.of(ts).readers.values())
        return [reader for key in keys if (reader := self.scheduler.tasks.get(key))]

    def _to_take_back(self, ts: TaskState) -> list[TaskState] | None:
        """What was made or is being made from a result. None if some of that cannot be redone."""
        if self.of(ts).escaped:
            return None
        readers = self._readers(ts)
        if self._is_shared(ts) and ts.who_has:
            readers += [t for t in ts.waiters or () if t.processing_on and not self.tasks.side(t)]
        return self._with_descendants(readers, ts)

    def _with_descendants(self, tasks: Collection[TaskState], source: TaskState) -> list[TaskState] | None:
        tainted, seen = list(tasks), set(tasks)
        for ts in tainted:
            fresh = ts.dependents - seen
            seen |= fresh
            tainted += [dependent for dependent in fresh if not self.tasks.side(dependent)]
        begun = [ts for ts in tainted if self.hazards.has_begun(ts)]
        if any(has_run(ts) and self.of(ts).escaped for ts in begun):
            return None
        return tainted if self.costs.is_harmless_to_redo(begun, given=source) else None

    def _take_back(self, source: TaskState, tainted: Iterable[TaskState]) -> None:
        for race in self.races:
            if source.key in race.inputs:
                self.races.stop(race)
        for ts in tainted:
            if ts.state == "memory":
                self.adapter.redo([ts])
            if record := self.tasks.records.get(ts):
                record.old_receipt = None

    def _redo_readers(self, source: TaskState, readers: list[TaskState]) -> None:
        """Dask has computed a lost result again."""
        if (tainted := self._with_descendants(readers, source)) is None:
            self.adapter.warn(
                f"{source.key} came out differently when it was computed again. What has used the first "
                "version is not known to be safe to repeat, so this job mixes the two, as plain Dask does."
            )
        self._take_back(source, tainted or ())

    def _drop(self, ts: TaskState) -> None:
        """Whatever waits for it is then held back, and so fails."""
        if ts.state == "memory":
            self.adapter.redo([ts])
