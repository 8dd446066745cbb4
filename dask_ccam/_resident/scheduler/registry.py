"""Every resident data set of one scheduler, and the survey that keeps them whole."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.resident import Move
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._protocol.blocks import Blocks
from dask_ccam._protocol.marks import find_marked
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.blocks import BlockGroup, BlockSet
from dask_ccam._resident.scheduler.borrowing import encoding_for
from dask_ccam._resident.scheduler.chunks import PersistedChunks
from dask_ccam._resident.scheduler.dataset import Dataset
from dask_ccam._resident.scheduler.jobs import DatasetContext
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.persisted import ChunkParity
from dask_ccam._resident.scheduler.rebuilds import Rebuilder
from dask_ccam._resident.scheduler.replicas import Replicas
from dask_ccam._resident.scheduler.reservations import Reservations
from dask_ccam._resident.scheduler.store import KeyStore
from dask_ccam._resident.spec import PLACEHOLDER, VERBS, DatasetSpec, DatasetStatus, PlacingProgress
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import TaskRecord


class ResidentRegistry(Extension):
    """Creates and drops data sets, and has each start and collect its jobs."""

    worker_modules = ("dask_ccam._resident.worker", "dask_ccam._resident.parity", "dask_ccam._resident.room")

    def __init__(self, plugin: StragglerPlugin) -> None:
        self.store = KeyStore(plugin.scheduler, plugin.profiles)
        self.datasets: dict[str, Dataset] = {}
        self._placing: dict[str, JobAccount] = {}  # data sets that a client waits for
        self._reservations = Reservations(self.store)
        self._context = DatasetContext("rebuilds", self.store, plugin.side, self._reservations, self.wake)
        self._boundary, self._history = plugin.boundary, plugin.history
        self.chunks = PersistedChunks(
            *plugin.basics, self.store, plugin.versions, lambda lost: self.rebuilder.request(lost)
        )
        self.rebuilder: Rebuilder = Rebuilder(*plugin.basics, self._context, self.chunks)
        self._codes: dict[str, Callable[[DatasetContext, Any], BlockSet]] = {
            "coded": partial(encoding_for, chunks=self.chunks),
            "replicated": Replicas,
            "persisted": partial(ChunkParity, chunks=self.chunks, rebuilder=self.rebuilder),
        }
        self._surveyed = self._workers_changed = self._judge_at = monotonic()
        self._silent: dict[str, float] = {}  # since when
        self._wakeup: asyncio.Handle | None = None
        self._hooked = False
        self._groups: dict[Key, tuple[BlockSet, BlockGroup]] = {}  # by block, as of one survey
        self._groups_at = 0.0
        handlers: dict[str, Callable[..., Any]] = {
            "ccam_resident_create": self._create_pickled,
            "ccam_resident_status": self.status,
            "ccam_resident_drop": self.drop,
            "ccam_resident_progress": self._progress,
        }
        self.handlers = {name: self._boundary.handler(handler) for name, handler in handlers.items()}

    # Requests from clients, other features and Dask

    def _create_pickled(
        self, name: str, spec: bytes, client: str, patience: float, blocks: Blocks
    ) -> list[str]:
        wanted = pickle.loads(spec)
        job = self._history.job(VERBS[wanted.kind], client, tuple(blocks))
        job.progress.add()
        self._placing[name] = job
        return self.create(name, wanted, client, patience, job).original.keepers()

    def create(self, name: str, spec: DatasetSpec, client: str, patience: float, job: JobAccount) -> Dataset:
        """`client` is the one that is to lease the data set, if any."""
        if not self._hooked:
            self.store.hook(
                self.chunks.last_replica_lost, self._allowed_moves, self.clear, self._boundary.call
            )
            self._hooked = True
        context = replace(self._context, name=name, redundancy=spec.redundancy, patience=patience, job=job)
        dataset = self.datasets[name] = Dataset(self._codes[spec.kind](context, spec), spec, client)
        self.wake()
        return dataset

    def status(self, name: str) -> DatasetStatus | None:
        return dataset.status(self.store.workers()) if (dataset := self.datasets.get(name)) else None

    def _progress(self, names: Sequence[str]) -> list[PlacingProgress]:
        self.wake()  # its source may have arrived, of which nothing else tells
        found = {name: self.datasets[name].original.progress() for name in names if name in self.datasets}
        for name, each in found.items():
            if each["error"] or each["loss"]:
                self._end_placing(name, "erred")
            elif each["attached"] and each["placed"] == each["total"]:
                self._end_placing(name, "memory")
        return list(found.values())

    def _end_placing(self, name: str, state: str) -> None:
        if job := self._placing.pop(name, None):
            job.progress.settle(state, essential=True)

    def drop(self, name: str) -> None:
        self._groups, self._groups_at = {}, 0.0
        if dataset := self.datasets.pop(name, None):
            self._end_placing(name, "memory" if dataset.original.is_empty() else "forgotten")
            dataset.close()

    def _allowed_moves(self, moves: Sequence[Move]) -> list[Move]:
        """Those moves of a rebalance that put no block in a domain with another of its group."""
        workers, pending, refused = self.store.workers(), {move[0]: move for move in moves}, set()
        for dataset in self.datasets.values():
            domains = workers.surviving(dataset.context.redundancy)
            for blocks in dataset.block_sets:
                for group in blocks.groups:
                    places = {key: set(self.store.holders(key)) for key in group.blocks.values()}
                    for key in filter(pending.__contains__, places):
                        others = (w for other, held in places.items() if other != key for w in held)
                        if blocks.movable and domains.domain(pending[key][2]) not in domains.domains(others):
                            places[key].add(pending[key][2])
                        else:
                            refused.add(key)
        return [move for move in moves if move[0] not in refused]

    # Calls from the core

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if (chunk := self.chunks.by_key.get(ts.key)) and chunk.lineage:
            self.rebuilder.request(chunk)
            return HOLD
        return None

    def rescue(self, ts: TaskState) -> bool:
        return bool(self.chunks.by_key) and self.rebuilder.rescue(ts)

    def tick(self) -> None:
        if self.rebuilder.pending:
            self.rebuilder.advance(self.store.workers())
        if self.datasets and monotonic() - self._surveyed >= tuning.SLOW_TICK:
            self._survey()

    def survives(self, ts: TaskState, workers: Collection[WorkerState]) -> bool | None:
        """Whether the stripe of this block outlives those workers; None if it is no block of ours."""
        if self._groups_at != self._surveyed:
            self._groups_at = self._surveyed
            self._groups = {
                key: (blocks, group)
                for dataset in self.datasets.values()
                for blocks in dataset.block_sets
                for group in blocks.groups
                if group.coded
                for key in group.blocks.values()
            }
        if ts.key not in self._groups:
            return None
        (blocks, group), gone = self._groups[ts.key], {ws.address for ws in workers}
        left = [held for held in blocks.holders(group).values() if not gone.issuperset(held)]
        return group.code is not None and len(left) >= group.code.k

    def worker_added(self, address: str) -> None:
        self._workers_changed = self._judge_at = monotonic()
        self.wake()

    worker_removed = worker_added

    def client_removed(self, client: str) -> None:
        """At once: a client's own cluster closes next, and Dask would log every block left as lost."""
        for dataset in self.datasets.values():
            dataset.client_removed(client)
        self._drop_abandoned()
        for dataset in self.datasets.values():
            dataset.original.retire_spent()

    def clear(self) -> None:
        self.rebuilder.clear()
        self.chunks.drop_all()
        for name in list(self.datasets):
            self.drop(name)

    def close(self) -> None:
        if self._wakeup:
            self._wakeup.cancel()
        self.store.unhook()

    def describe(self, snapshot: Snapshot) -> None:
        workers, datasets = self.store.workers(), self.datasets.values()
        snapshot["residents"] += [each.row(workers) for each in datasets if not each.original.is_empty()]

    def leftovers(self) -> list[object]:
        return [*self.datasets, *self.chunks.by_key, *self.rebuilder.pending, *self._reservations.leftovers()]

    # Upkeep

    def wake(self) -> None:
        if self.datasets and self._wakeup is None:
            self._wakeup = asyncio.get_running_loop().call_later(0.005, self._boundary.call, self._survey)

    def _survey(self) -> None:
        if self._wakeup:
            self._wakeup.cancel()
        if monotonic() - self._surveyed > tuning.EXCUSED_SILENCE:
            self._silent.clear()  # nobody was watching
        self._wakeup, self._surveyed = None, monotonic()
        self._drop_abandoned()
        workers = self.store.workers()
        self.rebuilder.advance(workers)
        self._silent = {w: self._silent.get(w, self._surveyed) for w in workers.present - workers.responsive}
        judging = self._surveyed >= self._judge_at
        spent = 0.0
        for dataset in list(self.datasets.values()):
            context = dataset.context
            planned = self._for_planning(workers, context.patience).surviving(context.redundancy)
            if judging and not dataset.original.is_empty():
                started = monotonic()
                if message := dataset.news(planned):
                    self._history.note("", message)
                spent += monotonic() - started
            quiet = self._surveyed - self._workers_changed >= context.patience
            for blocks in dataset.block_sets:
                blocks.advance(planned, settled=quiet and planned.present.isdisjoint(workers.silent))
        if judging:
            self._judge_at = monotonic() + spent / tuning.UPKEEP_SHARE

    def _for_planning(self, workers: WorkerSets, patience: float) -> WorkerSets:
        """A worker that has just fallen silent counts as well, and one that stays so as gone."""
        silences = {w: self._surveyed - since for w, since in self._silent.items()}
        excused = {w for w, seconds in silences.items() if seconds < tuning.EXCUSED_SILENCE}
        gone = {w for w, seconds in silences.items() if seconds >= patience and w in workers.silent} - excused
        return replace(
            workers,
            present=workers.present - gone,
            responsive=workers.responsive | excused,
            silent=workers.silent - excused,
        )

    def _drop_abandoned(self) -> None:
        if abandoned := [name for name, dataset in self.datasets.items() if dataset.is_abandoned()]:
            tasks = self.store.scheduler.tasks.values()
            marked = (find_marked(ts.run_spec) for ts in tasks if ts.state in UNFINISHED)
            read = {str(task.arguments[0]) for task in marked if task and task.mark.role == PLACEHOLDER}
            for name in abandoned:
                if name not in read:
                    self.drop(name)
