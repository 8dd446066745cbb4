"""The chunks of persisted collections, and what keeps Dask from giving one up.

A chunk is the user's own key. When its last holder dies, Dask would recompute it, or cancel it and its
readers. So at that moment it becomes a task with no inputs, which is held back until its value is adopted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from dask.typing import Key
from distributed import Status
from distributed.scheduler import TaskState

from dask_ccam._compat.resident import Lineage
from dask_ccam._compat.scheduler import UNFINISHED, failure_from
from dask_ccam._compat.task_spec import Task
from dask_ccam._resident.parity import lost_chunk
from dask_ccam._resident.scheduler.blocks import BlockGroup
from dask_ccam._resident.scheduler.jobs import DatasetContext
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.store import KeyStore
from dask_ccam._resident.spec import DataLost
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.versions import Versions
from dask_ccam._scheduler.tasks import Submission, TaskRecord

# The client that wants a chunk after the user has released it, until the rest of its stripe can do without.
KEEPER = "ccam-persisted"


class ChunkOwner(Protocol):
    """The persisted data set that a chunk or a stripe belongs to."""

    context: DatasetContext

    def review(self, group: ChunkStripe) -> None: ...

    def regroup(self, chunk: PersistedChunk) -> None: ...

    def disown(self, chunk: PersistedChunk) -> None: ...

    def keep_together(self, chunks: list[PersistedChunk], workers: WorkerSets) -> None: ...


class Borrower(Protocol):
    """Another data set, to which some chunks are blocks."""

    def give_back(self, key: Key) -> None:
        """The chunk is lost, or let go."""

    def relies_on(self, key: Key, worker: str) -> bool: ...


@dataclass(eq=False, kw_only=True)
class ChunkStripe(BlockGroup):
    """Blocks 0 to k - 1 are the user's chunks, and the others their parities."""

    owner: ChunkOwner
    chunks: list[PersistedChunk]
    retired: bool = False  # it only serves until its chunks are in other stripes
    place: int = 0  # of its parities in their bundles
    bundled: int = 1  # the stripes that those had when they were written

    def others(self, chunk: PersistedChunk) -> dict[int, Key]:
        """The blocks that can give this chunk. One that was made anew is no longer among them."""
        out = {i for i, other in enumerate(self.chunks) if other is chunk or self not in other.coded_in}
        return {i: key for i, key in self.blocks.items() if i not in out}


@dataclass(eq=False)
class PersistedChunk:
    """One key of a persisted collection."""

    ts: TaskState
    owner: ChunkOwner
    rescue: bool
    stripe: ChunkStripe | None = None  # that which is kept in repair
    coded_in: list[ChunkStripe] = field(default_factory=list)  # those that can rebuild it, the newest last
    home: str | None = None  # whose replica keeps the stripe spread
    lineage: Lineage | None = None  # set aside while it is lost
    loss: str = ""  # why it could not be rebuilt

    @property
    def key(self) -> Key:
        return self.ts.key


@dataclass(eq=False)
class PersistedChunks(Part, Extension):
    """Every persisted chunk of one scheduler, by its key."""

    store: KeyStore
    versions: Versions
    on_loss: Callable[[PersistedChunk], None]

    def __post_init__(self) -> None:
        self.by_key: dict[Key, PersistedChunk] = {}
        self.borrowers: list[Borrower] = []

    def add(self, key: Key, owner: ChunkOwner, rescue: bool) -> PersistedChunk:
        if chunk := self.by_key.get(key):
            self._unsettle(chunk)
            chunk.owner.disown(chunk)
            chunk.owner, chunk.rescue = owner, rescue
        else:
            chunk = self.by_key[key] = PersistedChunk(self.scheduler.tasks[key], owner, rescue)
        self.tasks.follow(chunk.ts)
        self.track(chunk)
        return chunk

    def track(self, chunk: PersistedChunk) -> None:
        """Have the core look after whatever follows from the chunk, as it does after a product."""
        self.tasks.protect(chunk.ts, Submission(), chunk.rescue)

    def is_current(self, chunk: PersistedChunk) -> bool:
        return self.by_key.get(chunk.key) is chunk

    def is_wanted(self, chunk: PersistedChunk) -> bool:
        return self.is_current(chunk) and not chunk.loss and self.store.is_wanted(chunk.key, but=KEEPER)

    def is_needed(self, chunk: PersistedChunk) -> bool:
        """Whether a client wants it, or a task of the user's is still to read it."""
        if not self.is_current(chunk) or chunk.loss:
            return False
        return self.is_wanted(chunk) or any(not self.tasks.side(ts) for ts in chunk.ts.waiters or ())

    def let_go(self, chunk: PersistedChunk) -> None:
        """No stripe needs the chunk. If its user has released it, it now goes when Dask sees fit."""
        if self.is_current(chunk):
            if not self.store.is_wanted(chunk.key, but=KEEPER):
                self.remove(chunk)
            self.store.release(KEEPER, [chunk.key])

    def give_up(self, chunk: PersistedChunk, reason: str) -> None:
        """A lost chunk that is held back cannot be rebuilt. Have Dask recompute it, or fail it."""
        ts, lineage = chunk.ts, chunk.lineage
        assert lineage
        self._unsettle(chunk)
        chunk.lineage, chunk.coded_in = None, []
        if self.store.can_recompute(lineage):
            self.store.restore_lineage(ts, lineage)
            self.adapter.redo([ts])
            chunk.owner.regroup(chunk)
            return
        chunk.loss = (
            f"the persisted chunk {ts.key!r} is lost: {reason}. It was kept with "
            f"redundancy={chunk.owner.context.redundancy}, and Dask cannot recompute it."
        )
        self.adapter.fail_held(ts, failure_from(DataLost(chunk.loss)))
        self.store.discard_lineage(lineage)

    def stand_down(self) -> None:
        """They stay, since nobody else can rebuild them."""
        for chunk in self.by_key.values():
            self.tasks.follow(chunk.ts)
            self.track(chunk)

    def drop_all(self) -> None:
        for chunk in list(self.by_key.values()):
            if chunk.lineage and self.store.is_current(chunk.ts) and chunk.ts.state == "no-worker":
                self.give_up(chunk, "dask_ccam was uninstalled before it had been rebuilt")
            self.resume(chunk)
        self.by_key.clear()
        self.store.release_all(KEEPER)

    # From inside the scheduler's handlers and transitions

    def last_replica_lost(self, ts: TaskState) -> None:
        if (chunk := self.by_key.get(ts.key)) and chunk.coded_in:
            if not chunk.lineage:
                stand_in = Task(ts.key, lost_chunk, f"the persisted chunk {ts.key!r} is lost")
                chunk.lineage = self.store.suspend_lineage(ts, stand_in)
            self.defer(partial(self.on_loss, chunk))

    def last_client_leaves(self, tasks: Sequence[TaskState], client: str) -> None:
        keys = [ts.key for ts in tasks] if self.by_key and client != KEEPER else ()
        for chunk in filter(None, map(self.by_key.get, keys)):
            if chunk.coded_in:
                self.store.hold(KEEPER, [chunk.key])
                self._review(chunk)
            else:
                self.remove(chunk)

    def must_keep(self, key: Key, worker: str) -> bool:
        chunk = self.by_key.get(key)
        # A paused worker can spill its chunk. One that retires has to be rid of it.
        if chunk is None or self.scheduler.workers[worker].status not in (Status.running, Status.paused):
            return False
        if chunk.home != worker:
            return any(borrower.relies_on(key, worker) for borrower in self.borrowers)
        self.defer(partial(self.drop_surplus, chunk))
        return True

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if (chunk := self.by_key.get(ts.key)) is None:
            return
        if start == "memory" and finish != "memory":
            self._take_back(chunk)
        if finish == "forgotten":
            self.remove(chunk)
        elif finish == "memory":
            self._review(chunk)
        if chunk.lineage and finish not in UNFINISHED:
            self.defer(partial(self.resume, chunk))

    # Helpers

    def drop_surplus(self, chunk: PersistedChunk) -> None:
        """Drop the replicas that are neither being read nor keep the stripe spread."""
        home = self.scheduler.workers.get(chunk.home or "")
        if home and home in (chunk.ts.who_has or ()) and self.is_current(chunk):
            self.adapter.drop_idle_replicas(chunk.ts, keep=[home])

    def resume(self, chunk: PersistedChunk) -> None:
        """Give the chunk its own lineage back once it is no longer held, or no longer to be rebuilt."""
        if (lineage := chunk.lineage) and not (chunk.ts.state in UNFINISHED and self.is_current(chunk)):
            chunk.lineage = None
            self.store.resume_lineage(chunk.ts, lineage)

    def _take_back(self, chunk: PersistedChunk) -> None:
        for borrower in self.borrowers:
            self.defer(partial(borrower.give_back, chunk.key))

    def _review(self, chunk: PersistedChunk) -> None:
        for stripe in filter(None, (chunk.stripe, *chunk.coded_in)):
            stripe.owner.review(stripe)

    def _unsettle(self, chunk: PersistedChunk) -> None:
        self._review(chunk)
        chunk.stripe = None

    def remove(self, chunk: PersistedChunk) -> None:
        self._unsettle(chunk)
        self._take_back(chunk)
        del self.by_key[chunk.key]
        chunk.owner.disown(chunk)
        if chunk.lineage:
            self.defer(partial(self.resume, chunk))
