"""The job that writes the parities of persisted stripes, and moves their chunks apart."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from dask.typing import Key

from dask_ccam._compat.task_spec import List, Task, TaskRef
from dask_ccam._resident.memory import BLOCK_COPIES, CHUNK_COPIES, parity_bytes
from dask_ccam._resident.parity import encode_bundles, fetch, pack_each
from dask_ccam._resident.scheduler.chunks import ChunkStripe
from dask_ccam._resident.scheduler.jobs import WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets

_MANIFEST_BYTES = 1000  # about what the parity of the least of stripes takes


@dataclass(eq=False)
class ParityJob(WriteJob):
    """A task costs far more than coding tiny chunks, so their stripes share one job, and its keys."""

    workers: WorkerSets = field(kw_only=True)
    parities: dict[int, str] = field(default_factory=dict)  # their homes, by their indices
    stripes: dict[ChunkStripe, dict[int, str]] = field(default_factory=dict)  # with their chunks' new homes
    nbytes: int = 0  # of each of its bundles
    room: float = 0.0  # the most that those may take, unless it has one stripe
    is_open: bool = True  # to more stripes
    _members: int = 0

    def join(self, stripe: ChunkStripe, moves: dict[int, str]) -> None:
        assert stripe.code
        sizes = [self.context.store.nbytes(chunk.key) for chunk in stripe.chunks]
        self.stripes[stripe] = moves
        self.nbytes += max(*sizes, _MANIFEST_BYTES)
        for i, home in moves.items():
            self.need(home, BLOCK_COPIES * sizes[i])
        if self.parities:
            self.need(self.builder, parity_bytes(max(sizes), stripe.code.k, stripe.code.n - stripe.code.k))

    def admits(self, stripe: ChunkStripe, homes: set[str]) -> bool:
        """Whether the stripe, whose chunks have these homes, can have all of its parities here."""
        nbytes = max(self.context.store.nbytes(chunk.key) for chunk in stripe.chunks)
        return (
            self.is_open
            and stripe.code is not None
            and stripe.code == self.code
            and len(self.parities) == stripe.code.n - stripe.code.k
            and self.nbytes + nbytes <= self.room
            and self.workers.domains(homes).isdisjoint(self.workers.domains(self.parities.values()))
        )

    def destinations(self) -> list[str]:
        return [*self.parities.values(), *next(reversed(self.stripes.values())).values()]

    def start(self, **options: object) -> None:
        """One more of its stripes has been taken on. While others may join, the tasks wait for `submit`."""
        self._members += 1
        if 2 * self.nbytes > self.room:
            self.submit()

    def submit(self) -> None:
        self.is_open, workers, moved = False, self.workers, defaultdict(list)
        for stripe, moves in self.stripes.items():
            for i, home in moves.items():
                moved[home].append(TaskRef(stripe.chunks[i].key))
        self.errands += [self.add("fetch", home, fetch, *refs).key for home, refs in moved.items()]
        self.inputs += [chunk.key for stripe in self.stripes for chunk in stripe.chunks]
        if self.parities:
            by_reader: defaultdict[str | None, list[Key]] = defaultdict(list)
            for key in self.inputs:
                by_reader[self.reader(key, workers, CHUNK_COPIES)].append(key)
            packed = [
                self.add("export", home, pack_each, *map(TaskRef, keys)) for home, keys in by_reader.items()
            ]
            places = {key: i for i, key in enumerate(key for keys in by_reader.values() for key in keys)}
            layout = [[places[chunk.key] for chunk in stripe.chunks] for stripe in self.stripes]
            encode = Task(None, encode_bundles, List(*packed), layout, list(self.parities))
            self.distribute("parity", encode, self.parities, self.nbytes)
        super().start()

    def cancel(self) -> None:
        """For one of its stripes."""
        self._members -= 1
        if not self._members:
            super().cancel()
