"""Write resident blocks: a few side tasks whose results are kept only if all of them arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, new_id
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import GraphNode, List, Task, TaskRef
from dask_ccam._resident.memory import BLOCK_COPIES
from dask_ccam._resident.room import after, make_room
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.reservations import Reservations
from dask_ccam._resident.scheduler.store import KeyStore
from dask_ccam._resident.worker import export, store_block
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.side import SideTasks


@dataclass(frozen=True)
class DatasetContext:
    """What the parts of one data set share."""

    name: str
    store: KeyStore
    side: SideTasks
    reservations: Reservations
    wake: Callable[[], None]  # have the data set looked after soon
    redundancy: int = 0
    patience: float = 0.0  # seconds to wait for a worker that is gone or silent
    job: JobAccount | None = None  # that pays for it; otherwise that of the results which are read

    @property
    def owner(self) -> str:
        """The client in whose name the blocks are wanted."""
        return f"ccam-{self.name}"

    def is_leased(self) -> bool:
        """A client wants a key of the data set's name for as long as it can still use the data."""
        return self.store.is_wanted(self.name)


@dataclass(eq=False)
class WriteJob:
    """The side tasks that write some blocks of one group."""

    context: DatasetContext
    code: StripeCode | None = None  # of the blocks
    builder: str | None = None  # the worker that holds a whole stripe for it
    tasks: dict[Key, GraphNode] = field(default_factory=dict)
    homes: dict[Key, str] = field(default_factory=dict)
    results: dict[int, Key] = field(default_factory=dict)
    inputs: list[Key] = field(default_factory=list)  # stored keys without which it cannot finish
    errands: list[Key] = field(default_factory=list)  # tasks that must finish too, but are not kept
    needs: Counter[str] = field(default_factory=Counter)  # the bytes that it takes on each worker
    revives: bool = False  # it computes its source again, if it has to
    failed: bool = False
    error: dict[str, Any] | None = None
    shortage: str = ""  # why it failed, if for want of memory
    _own: list[Key] = field(default_factory=list)  # its tasks, without those that recompute a source
    _created: float = field(default_factory=monotonic)
    _token: str = field(default_factory=new_id)

    @property
    def _wanted(self) -> list[Key]:
        return [*self.results.values(), *self.errands]

    def destinations(self) -> list[str]:
        return [self.homes[key] for key in self._wanted]

    def add(self, kind: str, home: str | None, func: Callable[..., Any], *args: Any) -> TaskRef:
        # Keys are never reused: a worker may wait forever for one that it was fetching from a frozen peer.
        key = (f"ccam-{kind}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, func, *args)
        self._own.append(key)
        if home is not None:
            self.homes[key] = home
        return TaskRef(key)

    def need(self, worker: str | None, nbytes: float) -> None:
        if worker and nbytes >= 1:
            self.needs[worker] += int(nbytes)

    def reader(self, key: Key, workers: WorkerSets, copies: int) -> str | None:
        """Where a block is worked on: where it is. A paused or retiring worker can only send it."""
        holder = min(self.context.store.holders(key), key=workers.rank)
        home = holder if holder in workers.responsive else self.builder
        if home != self.builder:  # whose need includes its inputs
            self.need(home, copies * self.context.store.nbytes(key))
        return home

    def read(
        self, key: Key, workers: WorkerSets, func: Callable[[Any], Any] = export, copies: int = 1
    ) -> TaskRef:
        """`func` of a block."""
        self.inputs.append(key)
        return self.add("export", self.reader(key, workers, copies), func, TaskRef(key))

    def distribute(self, kind: str, encode: Task, homes: Mapping[int, str], nbytes: float) -> None:
        """Have the builder `encode` a dict of blocks by their index, of `nbytes` each, and send them out."""
        stays = list(homes.values()) == [self.builder]
        blocks = encode if stays else self.add("encode", self.builder, encode.func, *encode.args)
        for i, home in homes.items():
            block: GraphNode | TaskRef = Task(None, getitem, blocks, i)
            if home != self.builder:
                if nbytes > tuning.TINY_RESULT:
                    block = self.add("pick", self.builder, getitem, blocks, i)
                self.need(home, BLOCK_COPIES * nbytes)
            self.results[i] = self.add(kind, home, store_block, block).key
        if not homes:  # its inputs are checked all the same
            self.errands.append(blocks.key)

    def fits(self) -> bool:
        """Whether its workers can take it now, beside their other jobs."""
        return self.context.reservations.allows(self.context.name, self.needs)

    def _reserve(self) -> None:
        """Nothing moves until each crowded worker has made room."""
        if crowded := self.context.reservations.take(self, self.context.name, self.needs):
            own = set(self._own)
            first = [key for key in self._own if own.isdisjoint(self.tasks[key].dependencies)]
            rooms = [self.add("room", w, make_room, self.needs[w], others) for w, others in crowded.items()]
            for key in first:
                self.tasks[key] = Task(key, after, List(*rooms), self.tasks[key])

    def start(self, **options: Any) -> None:
        self._reserve()
        options = {"on_done": self.on_done, "homes": self.homes, "for_user": self.revives, **options}
        self.context.side.submit(self.tasks, self._wanted, job=self.context.job, **options)
        self.tasks = {}

    def on_done(self, key: Key, ok: bool) -> None:
        if not ok:
            self.failed = True
            self.error = self.error or self.context.store.error(key)
            self.shortage = self.shortage or self.context.store.shortage(key)
        if self.failed or self.is_complete():
            self.context.reservations.release(self)
        self.context.wake()

    def is_complete(self) -> bool:
        return not self.failed and all(map(self.context.store.holders, self._wanted))

    def is_held_up(self, workers: WorkerSets, patience: float = 0.0) -> bool:
        homes = set(self.homes.values())
        if not homes <= workers.present or not all(map(self.context.store.holders, self.inputs)):
            return True
        return not homes <= workers.responsive and monotonic() - self._created >= patience

    def keep(self) -> dict[int, Key]:
        keys = list(self.results.values())
        self.context.store.hold(self.context.owner, keys)
        self.context.store.cut_lineage(keys)
        return self.results

    def cancel(self) -> None:
        self.context.reservations.release(self)
        self.context.side.release(self._wanted)
