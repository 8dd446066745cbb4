"""Choose the results to back up, keep each for as long as later work rests on it, and let it go."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._effects import libraries
from dask_ccam._protect.backups import policy
from dask_ccam._protect.backups.copies import BackupCopies, is_pressed
from dask_ccam._protect.backups.cover import still_needed
from dask_ccam._protect.backups.parity import BackupParity
from dask_ccam._protect.backups.receipts import KeptReceipts
from dask_ccam._protocol.marks import Mark
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.shelf import Shelf
from dask_ccam._scheduler.tasks import Note, TaskRecord

_STAKE = Note[policy.Stake]()


@dataclass(slots=True)
class Backup:
    """One result that has been chosen."""

    job: JobAccount
    at_stake: policy.Stake
    nbytes: int
    maker: WorkerState
    orphan: bool  # no client wants it


@dataclass(eq=False)
class Backups(Part, Extension):
    """A backup outlives its readers on the shelf, until all that follows from it is safe or over."""

    plugin: StragglerPlugin

    def __post_init__(self) -> None:
        self.enabled = False
        self._members: dict[TaskState, Backup] = {}
        self._fresh: dict[TaskState, float] = {}  # chosen then, and nothing is spent on them yet
        self._copies, self._parity = BackupCopies(*self.plugin.basics), BackupParity(self.plugin, self._drop)
        self._receipts = KeptReceipts()
        self._shelf = Shelf(self, self._sweep)
        self._persisted = self.plugin.extension(ResidentRegistry).chunks.by_key
        self._losses: deque[float] = deque(maxlen=tuning.SHORTLIST)
        self._watched_since = self._last_job = self._next_sweep = monotonic()
        self._free_work = self.history.useful_seconds  # up to here, all work has paid for backups
        self._changing: deque[str] = deque(maxlen=tuning.HISTORY)  # kinds of results
        self._bytes = 0

    def at_risk(self, ts: TaskState) -> float:
        """The seconds that it would take to make a result again."""
        at_stake = (
            self._members[ts].at_stake if ts in self._members else self.tasks.peek(ts).notes.get(_STAKE)
        )
        return at_stake.cone if at_stake else self.costs.seconds(ts)

    # Choosing

    def made(self, ts: TaskState, record: TaskRecord, seconds: float) -> None:
        if not (self.enabled and record.submission.whole) or record.lasting_receipt:
            return
        inputs = []
        for dep in ts.dependencies:
            if behind := self.tasks.peek(dep).notes.get(_STAKE):
                inputs.append((behind, len(dep.dependents)))
        if not inputs and seconds < tuning.LATENCY:
            return
        at_stake = policy.stake(seconds, inputs)
        if record.receipt and max(at_stake) * tuning.BACKUP_PRICE >= tuning.BACKUP_BOOKKEEPING:
            self._receipts.keep(record)
            return
        record.notes[_STAKE] = at_stake
        if record.receipt or max(at_stake) * tuning.BACKUP_PRICE < tuning.BACKUP_SECONDS:
            return
        calm = policy.calm_seconds(monotonic(), self._watched_since, self._losses)
        if record.has_effects or policy.is_dear(at_stake, ts.nbytes, self.scheduler.total_nthreads, calm):
            self.defer(partial(self._choose, ts, record, at_stake))

    def _choose(self, ts: TaskState, record: TaskRecord, at_stake: policy.Stake) -> None:
        if ts in self._members or not (ts.who_has and self._can_copy(ts, record) and self._has_room(ts)):
            return
        work = policy.price(ts.nbytes) / tuning.BACKUP_SHARE
        if self._free_work + work > self.history.useful_seconds:
            return
        self._free_work += work
        self.tasks.follow(ts).notes.pop(_STAKE, None)
        job = self.job_of(ts)
        self._members[ts] = Backup(job, at_stake, ts.nbytes, next(iter(ts.who_has)), orphan=not ts.who_wants)
        job.hold(ts.nbytes)  # its copy, or itself once its readers are done
        self._fresh[ts] = monotonic()
        self._bytes += ts.nbytes
        if ts.dependents:
            self._shelf.put(ts)

    def _can_copy(self, ts: TaskState, record: TaskRecord) -> bool:
        """It must be known to pickle, and any change that a reader makes to it must show."""
        hazard = self.hazards.of(ts)
        if not record.rescue or record.mark or sends_shards(ts) or ts.key in self._persisted:
            return False
        if (hazard and hazard.kind == "fixed") or ts.prefix.name in self._changing:
            return False
        module, _, name = (ts.type or "").rpartition(".")
        by_libraries = all(map(self.hazards.is_library, (ts, *ts.dependents)))
        return self.plugin.versions.digest(ts) is not None or (
            by_libraries and libraries.holds_data(module, name)
        )

    def _has_room(self, ts: TaskState) -> bool:
        workers = len(self.scheduler.running)
        room = tuning.BACKUP_MEMORY * self.scheduler.total_memory or tuning.REPAIR_BYTES * workers
        return (
            workers > 1
            and 2 * (self._bytes + ts.nbytes) <= room
            and not any(map(is_pressed, ts.who_has or ()))
        )

    # Keeping

    def review(self, jobs_run: bool) -> None:
        now = monotonic()
        if jobs_run:
            self._last_job = now
        elif now > self._last_job + tuning.LISTEN_LINGER:
            self._shelf.clear()
            self._receipts.clear()
            self._free_work = self.history.useful_seconds
        if self._members and now >= self._next_sweep:
            self._sweep()
            self._give_way()
            self._next_sweep = now + max(tuning.SLOW_TICK, (monotonic() - now) / tuning.UPKEEP_SHARE)
        redundancy = policy.burst(list(self._losses))
        # Many results are over by then, or have been fetched by a reader on another host.
        for ts in [ts for ts, chosen in self._fresh.items() if now > chosen + tuning.SLOW_TICK]:
            del self._fresh[ts]
            self._members[ts].job.count("backed_up_results")
            self._copies.add(ts, redundancy) if ts.nbytes <= tuning.TINY_RESULT else self._parity.add(ts)
        self._copies.advance()
        self._parity.advance(redundancy)

    def _is_covered(self, reader: TaskState, source: TaskState) -> bool:
        record = self.tasks.peek(reader)
        if record.side or reader.state in UNFINISHED:
            return bool(record.side)
        if (
            record.receipt
            or record.old_receipt
            or self._copies.is_safe(reader)
            or self._parity.is_safe(reader)
        ):
            return not sends_shards(reader)
        # A shuffle keeps its shards, and only the lost worker's inputs are needed again.
        return source.nbytes > tuning.TINY_RESULT and sends_shards(reader)

    def _sweep(self) -> None:
        shelved = self._shelf.results
        needed = still_needed(shelved, self._is_covered)
        self._shelf.take([ts for ts in shelved if ts not in needed and needed.isdisjoint(self._partners(ts))])

    def _partners(self, ts: TaskState) -> list[TaskState]:
        return self._parity.partners(ts) if len(ts.dependents) > 1 else []

    def _give_way(self) -> None:
        """To the user's data on a worker that is short of memory, and to `persist`."""
        pressed = set(filter(is_pressed, self.scheduler.workers.values()))
        blocks = any(self._parity.is_block(ts) for ws in pressed for ts in ws.has_what)
        for ts in list(self._members) if pressed or self._persisted else ():
            coded = blocks and ts.nbytes > tuning.TINY_RESULT
            if coded or ts.key in self._persisted or not pressed.isdisjoint(ts.who_has or ()):
                self._drop(ts)

    def _drop(self, ts: TaskState) -> None:
        if (backup := self._members.pop(ts, None)) is None:
            return
        if self._fresh.pop(ts, None):
            self._free_work -= policy.price(backup.nbytes) / tuning.BACKUP_SHARE
        self._bytes -= backup.nbytes
        backup.job.hold(-backup.nbytes)
        self._copies.remove(ts)
        self._shelf.take([ts])
        self._parity.remove(ts)

    def input_changed(self, ts: TaskState) -> Callable[[], None] | None:
        return partial(self._give_up_on, ts.prefix.name) if ts in self._members else None

    def _give_up_on(self, kind: str) -> None:
        self.history.note("", f"tasks change the results of {kind} in place, so those get no backups")
        self._changing.append(kind)
        for ts, backup in list(self._members.items()):
            if ts.prefix.name == kind:
                self._drop(ts)
                for ws in (ts.who_has or set()) - {backup.maker}:
                    self.adapter.drop_replica(ts, ws)

    def must_keep(self, key: Key, worker: str) -> bool:
        ts = self.scheduler.tasks.get(key)
        if ts is None or ts not in self._members:
            return False
        return self._copies.must_keep(ts, worker) or self._parity.chunks.must_keep(key, worker)

    # The user's own use of them

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if ts not in self._members:
            return
        rebuilding = self._parity.is_being_rebuilt(ts)
        self._parity.chunks.transition(ts, record, start, finish)
        awaited = rebuilding and (ts.waiters or ts.who_wants)
        if rebuilding and finish == "memory":
            self.job_of(ts).count("restored_results")
        elif finish == "forgotten" or (finish == "released" and not awaited):
            self.defer(partial(self._drop, ts))

    def last_client_leaves(self, tasks: Sequence[TaskState], client: str) -> None:
        for backup in filter(None, map(self._members.get, tasks)) if self._members else ():
            backup.orphan = True

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        for ts in filter(self._members.__contains__, submitted) if self._members else ():
            if self._is_only_ours(ts):
                self.plugin.versions.lent.add(ts)
                self.defer(partial(self._discard, ts))
            else:
                self._members[ts].orphan = not ts.who_wants
                self.defer(partial(self._shelve, ts))

    def _is_only_ours(self, ts: TaskState) -> bool:
        return self._members[ts].orphan and all(map(self.tasks.side, ts.waiters or ()))

    def _shelve(self, ts: TaskState) -> None:
        if ts in self._members and ts.dependents:
            self._shelf.put(ts)

    def _discard(self, ts: TaskState) -> None:
        """Plain Dask would have released it, and so computes it afresh for a new graph."""
        self._drop(ts)
        if ts.state == "memory":
            self.adapter.redo([ts])

    # Losses

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        if not expected:
            self._losses.append(monotonic())
        self._parity.worker_leaving(ws)
        held = [ts for ts in ws.has_what if ts in self._members]
        saved = [ts for ts in held if self._members[ts].maker is ws or ts.who_has == {ws}]
        self.plugin.versions.lent.update(saved, filter(self._is_only_ours, self._members))
        self._copies.recount(held)
        for ts in saved:
            if ts.who_has != {ws}:
                self.job_of(ts).count("restored_results", int(ts in self._copies.members))
            elif self._parity.is_safe(ts) and ts.key not in self._persisted:
                self._parity.chunks.last_replica_lost(ts)
            else:
                self._drop(ts)
        return []

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if ts in self._members and self._parity.is_being_rebuilt(ts):
            self._parity.rebuilder.request(self._parity.chunks.by_key[ts.key])
            return HOLD
        return None

    def rescue(self, ts: TaskState) -> bool:
        """A second copy may race the rebuild, as other chunks of its stripe may be out of reach too."""
        if self._parity.chunks.by_key:
            self._parity.rebuilder.rescue(ts)
        return False

    def survives(self, ts: TaskState, workers: Collection[WorkerState]) -> bool | None:
        return True if self._parity.is_block(ts) or self._parity.is_being_rebuilt(ts) else None

    def stand_down(self) -> None:
        self._shelf.clear()
        for ts in list(self._members):
            self._drop(ts)
        self._parity.clear()
        self._receipts.clear()

    def leftovers(self) -> list[object]:
        return [*self._members, *self._shelf.results, *self._parity.leftovers()]
