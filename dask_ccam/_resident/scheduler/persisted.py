"""The code of a persisted collection: its chunks are the plain blocks of stripes, with bytewise parity.

A stripe cannot change its chunks. When it no longer fits the cluster, or the user releases a part of it, it
retires: its chunks join new stripes, and its parity stays until those are coded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np
from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._resident.memory import parity_bytes, step_bytes, widest_stripe
from dask_ccam._resident.scheduler.blocks import BlockSet
from dask_ccam._resident.scheduler.chunks import ChunkStripe, PersistedChunk, PersistedChunks
from dask_ccam._resident.scheduler.coding import ParityJob
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import (
    WorkerSets,
    distinct_homes,
    group_chunks,
    may_recode,
    plan_stripe,
    stripe_shape,
)
from dask_ccam._resident.scheduler.rebuilds import Rebuilder
from dask_ccam._resident.spec import PersistedSpec, PlacingProgress


class ChunkParity(BlockSet[ChunkStripe]):
    """Groups the chunks into stripes, moves them apart, and writes their parities."""

    groups: dict[ChunkStripe, None]

    def __init__(
        self, context: DatasetContext, spec: PersistedSpec, chunks: PersistedChunks, rebuilder: Rebuilder
    ) -> None:
        super().__init__(context)
        self.groups = {}
        self._chunks, self._rebuilder = chunks, rebuilder
        self._members: dict[PersistedChunk, None] = {}
        self._loose: dict[PersistedChunk, None] = {}
        self._bare: set[PersistedChunk] = set()  # not yet coded with this redundancy
        self._unsent: list[ParityJob] = []
        self._sharers = Counter[Key]()  # the stripes that have a parity in each bundle
        self._largest = 0  # of its chunks, in bytes
        self._group_at = 0.0
        self._error: dict[str, object] | None = None
        self._keepers = {self._take(key, spec.rescue) for key in spec.keys if context.store.is_wanted(key)}

    def _take(self, key: Key, rescue: bool) -> str:
        """Returns the data set that has the key. It stays in one that has enough redundancy."""
        chunk = self._chunks.by_key.get(key)
        if chunk is None or chunk.owner.context.redundancy < self.context.redundancy:
            chunk = self.admit(key, rescue)
        return chunk.owner.context.name

    def admit(self, key: Key, rescue: bool) -> PersistedChunk:
        chunk = self._chunks.add(key, self, rescue)
        self._members[chunk] = self._loose[chunk] = None
        self._bare.add(chunk)
        self._largest = max(self._largest, self.context.store.nbytes(key))
        return chunk

    # ChunkOwner

    def regroup(self, chunk: PersistedChunk) -> None:
        if not self._loose:
            self._group_at = monotonic() + tuning.SLOW_TICK
        self._loose[chunk] = None

    def disown(self, chunk: PersistedChunk) -> None:
        self._members.pop(chunk, None)
        self._loose.pop(chunk, None)
        self._bare.discard(chunk)
        self.context.wake()

    def keep_together(self, chunks: list[PersistedChunk], workers: WorkerSets) -> None:
        """Make these a stripe, if they can be one."""
        k, parities = self.shape_for(workers.surviving(self.context.redundancy))
        if len(chunks) <= k and all(chunk.owner is self for chunk in chunks):
            self._add_stripe(chunks, parities)

    # What there is

    def phase(self) -> str:
        bare = [chunk for chunk in self._members if not chunk.coded_in]
        if any(chunk.loss for chunk in bare):
            return "lost"
        if any(not chunk.ts.who_has for chunk in bare):
            return "recomputing"
        return "encoding" if bare and self._bare else ""

    def progress(self) -> PlacingProgress:
        total = len(self._members)
        return PlacingProgress(
            attached=True, placed=total - len(self._bare), total=total, loss="", error=self._error
        )

    def own_keys(self) -> Iterator[Key]:
        yield from self.data_keys()
        yield from self._sharers

    def data_keys(self) -> Iterator[Key]:
        return (chunk.key for chunk in self._members)

    def keepers(self) -> list[str]:
        return sorted(self._keepers)

    def width(self) -> int:
        return max((stripe.code.n for stripe in self.groups if stripe.code and not stripe.retired), default=1)

    def spare(self, workers: WorkerSets) -> int:
        newest = dict.fromkeys(chunk.coded_in[-1] if chunk.coded_in else None for chunk in self._members)
        return min((self._spare_of(stripe, workers) if stripe else -1 for stripe in newest), default=-1)

    def is_working(self) -> bool:
        rebuilding = any(chunk.owner is self for chunk in self._rebuilder.pending)
        return bool(self.jobs or self._loose or rebuilding)

    def is_empty(self) -> bool:
        return not self._members

    # Forming stripes

    def shape_for(self, workers: WorkerSets) -> tuple[int, int]:
        k, parities = stripe_shape(len(workers.domains(workers.responsive)), self.context.redundancy)
        limited = self.context.store.memory(workers.present).values()
        return widest_stripe(limited, self._largest, k, parities), parities

    def _audit(self, workers: WorkerSets, settled: bool) -> None:
        super()._audit(workers, settled)
        live = [stripe for stripe in self.groups if not stripe.retired]
        if self._loose or not all(stripe.coded for stripe in live):
            return
        k, parities = self.shape_for(workers)
        short = [stripe for stripe in live if len(stripe.chunks) < k]
        fewer = settled and -(-sum(len(stripe.chunks) for stripe in short) // k) < len(short)
        for stripe in live:
            assert stripe.code
            # The rest of its bundle has gone, and would be kept for its sake.
            wasteful = (
                2 * self._sharers.get(stripe.blocks.get(stripe.code.k, ""), stripe.bundled) < stripe.bundled
            )
            if wasteful or stripe.code.n - stripe.code.k < parities or (fewer and stripe.code.k < k):
                self._retire(stripe)

    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None:
        if self._loose and workers.responsive and monotonic() >= self._group_at:
            self._form_stripes(workers)
        super()._start_jobs(workers, settled)
        while self._unsent:
            job = self._unsent.pop(0)
            if job.is_open:  # its last stripe may have found no room
                job.stripes = {s: moves for s, moves in job.stripes.items() if self.jobs.get(s) is job}
                if job.stripes:
                    job.submit()

    def _form_stripes(self, workers: WorkerSets) -> None:
        store, ready = self.context.store, {}
        for chunk in list(self._loose):
            holders = set(store.holders(chunk.key))
            if not self._chunks.is_wanted(chunk):
                del self._loose[chunk]
            elif holders - workers.silent:
                ready[chunk] = workers.domain(min(holders, key=workers.rank)), store.nbytes(chunk.key)
            elif holders and chunk.coded_in:
                self._rebuilder.request(chunk)
        k, parities = self.shape_for(workers)
        for chunks in group_chunks(ready, k):
            self._add_stripe(chunks, parities)
        self._group_at = monotonic() + tuning.SLOW_TICK

    def _add_stripe(self, chunks: list[PersistedChunk], parities: int) -> None:
        code = StripeCode("bytewise", len(chunks), len(chunks) + parities, np.dtype(np.uint8))
        blocks = {i: chunk.key for i, chunk in enumerate(chunks)}
        stripe = ChunkStripe(code=code, blocks=blocks, owner=self, chunks=chunks)
        self.groups[stripe] = None
        self.review(stripe)
        for chunk in chunks:
            if chunk.stripe:
                self.review(chunk.stripe)
            chunk.stripe = stripe
            self._loose.pop(chunk, None)
            self._loads.update(self.context.store.holders(chunk.key))

    def _retire_if_spent(self, group: ChunkStripe) -> bool:
        if not group.retired and all(c.stripe is group and self._chunks.is_wanted(c) for c in group.chunks):
            return False
        if group in self.groups:
            self._retire(group)
        return True

    def _retire(self, stripe: ChunkStripe) -> None:
        stripe.retired = True
        self._cancel(stripe)
        for chunk in stripe.chunks:
            if chunk.stripe is stripe:
                chunk.stripe = None
            if chunk.stripe is None and self._chunks.is_wanted(chunk):
                chunk.owner.regroup(chunk)
        if any(c.coded_in[-1:] == [stripe] and self._chunks.is_needed(c) for c in stripe.chunks):
            self.audit_within(tuning.RECONSIDER)
            return
        del self.groups[stripe]
        self._drop(stripe, [i for i in stripe.blocks if i >= len(stripe.chunks)])
        for chunk in stripe.chunks:
            chunk.coded_in = [other for other in chunk.coded_in if other is not stripe]
            if not chunk.coded_in or self._chunks.is_wanted(chunk):
                self._chunks.let_go(chunk)

    # Keeping them whole

    def _repair(self, group: ChunkStripe, workers: WorkerSets, settled: bool) -> WriteJob | None:
        assert group.code
        k, n, holders = group.code.k, group.code.n, self.holders(group)
        # A chunk keeps its home, so that a reader's passing replica never takes its place.
        at_home = {i: [c.home] for i, c in enumerate(group.chunks) if c.home and c.home in holders.get(i, ())}
        homes = distinct_homes(holders | at_home, workers)
        homes = max(homes, distinct_homes(holders, workers), key=len) if len(homes) < n else homes
        for i, chunk in enumerate(group.chunks):
            chunk.home = homes.get(i)
        if len(homes) == n and group.coded:
            return None
        unreachable = [c for i, c in enumerate(group.chunks) if workers.silent.issuperset(holders.get(i, ()))]
        if unreachable and group.coded:
            for chunk in unreachable:
                if workers.present.isdisjoint(self.context.store.holders(chunk.key)):
                    self._rebuilder.request(chunk)
            return None
        recode = not group.coded or may_recode(holders, k, n, workers, settled)
        change = plan_stripe({i: [home] for i, home in homes.items()}, n, n, workers, self._loads, recode)
        if unreachable or (change and change.width != n):
            self._retire(group)
        elif change:
            return self._write(group, homes, change.homes, workers)
        elif k == n == len(homes):
            self._on_coded(group)
        return None

    def _write(
        self, stripe: ChunkStripe, homes: dict[int, str], new: dict[int, str], workers: WorkerSets
    ) -> WriteJob:
        """Move chunks to their new homes. If a parity is missing, write all that have a home anew."""
        assert stripe.code
        k, n, homes = stripe.code.k, stripe.code.n, homes | new
        moves = {i: home for i, home in new.items() if i < k}
        for i, home in moves.items():
            stripe.chunks[i].home = home
        recodes, occupied = len(moves) < len(new), {home for i, home in homes.items() if i < k}
        job = next((job for job in self._unsent if recodes and job.admits(stripe, occupied)), None)
        if job is None:
            parities = {i: homes[i] for i in range(k, n) if recodes and homes.get(i) in workers.responsive}
            self._unsent.append(
                job := ParityJob(self.context, stripe.code, workers=workers, parities=parities)
            )
            if parities:
                budget = step_bytes(self.context.store.memory(workers.present).values())
                job.room = min(tuning.TINY_RESULT, budget / parity_bytes(1, k, n - k))
                largest = max(self.context.store.nbytes(chunk.key) for chunk in stripe.chunks)
                job.builder = self._idlest(parities.values(), parity_bytes(largest, k, n - k), workers)[0]
        job.join(stripe, moves)
        return job

    def _on_written(self, group: ChunkStripe, job: WriteJob) -> None:
        assert isinstance(job, ParityJob)
        if job.results:
            self._sharers.update(job.results.values())
            group.place, group.bundled = list(job.stripes).index(group), len(job.stripes)
            # Parities of different jobs may order a chunk's parts differently.
            self._drop(group, [i for i in group.blocks if i >= len(group.chunks) and i not in job.results])
            self._on_coded(group)
        if job.stripes[group]:
            for chunk in group.chunks:
                self._chunks.drop_surplus(chunk)

    def _release(self, keys: list[Key]) -> None:
        self._sharers.subtract(keys)
        unused = [key for key in keys if self._sharers[key] <= 0]
        for key in unused:
            del self._sharers[key]
        super()._release(unused)

    def _on_failed(self, group: ChunkStripe) -> None:
        if group.failures >= tuning.MAX_MISHAPS and group.error:
            self._error = group.error

    def _on_coded(self, stripe: ChunkStripe) -> None:
        if stripe.coded:
            return
        stripe.coded = True
        for chunk in filter(self._chunks.is_current, stripe.chunks):
            for older in chunk.coded_in:
                older.owner.review(older)
            chunk.coded_in.append(stripe)
            self._bare.discard(chunk)
