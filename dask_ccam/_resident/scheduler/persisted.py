"""One persisted collection: group its chunks into stripes, keep those spread, and keep their parity.

A stripe cannot change its chunks. When it no longer fits the cluster, or the user releases a part of it, it
retires: its chunks join new stripes, and its parity stays until those are coded.
"""

from __future__ import annotations

from collections import Counter
from operator import getitem

import numpy as np

from dask_ccam._clock import monotonic
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import List, TaskRef
from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.memory import BLOCK_COPIES, CHUNK_COPIES, parity_bytes, widest_stripe
from dask_ccam._resident.packing import pack
from dask_ccam._resident.parity import encode_parity, fetch
from dask_ccam._resident.scheduler.blocks import ATTEMPTS, BlockSet
from dask_ccam._resident.scheduler.chunks import ChunkStripe, PersistedChunk, PersistedChunks
from dask_ccam._resident.scheduler.condition import Condition, domain_views, judge
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import (
    WorkerSets,
    distinct_homes,
    group_chunks,
    plan_stripe,
    spare_domains,
    stripe_shape,
)
from dask_ccam._resident.scheduler.rebuilds import Rebuilder, has_room
from dask_ccam._resident.spec import PersistedSpec, PersistProgress
from dask_ccam._resident.worker import export

_GATHER_SECONDS = 0.25  # for more chunks to come loose, or to be released, before new stripes are formed
_AUDIT_SECONDS = 1.0
_AUDIT_SECONDS_PER_STRIPE = 0.005
_WORK_SECONDS = 0.02  # of the scheduler's at a time


class PersistedDataset(BlockSet[ChunkStripe]):
    """It looks only at the stripes that something has happened to, and at all of them now and then."""

    def __init__(
        self, context: DatasetContext, spec: PersistedSpec, chunks: PersistedChunks, rebuilder: Rebuilder
    ) -> None:
        super().__init__(context)
        self.redundancy, self.patience, self._shape = spec.redundancy, spec.patience, spec.shape
        self.members: dict[PersistedChunk, None] = {}
        self._chunks, self._rebuilder = chunks, rebuilder
        self._stripes: dict[ChunkStripe, None] = {}
        self._to_review: dict[ChunkStripe, None] = {}
        self._running: dict[ChunkStripe, int] = {}  # with the bytes that each job reads
        self._loose: dict[PersistedChunk, None] = {}
        self._bare: set[PersistedChunk] = set()  # not yet coded with this redundancy
        self._loads = Counter[str]()
        self._largest = 0  # of its chunks, in bytes
        self._group_at = self._audit_at = 0.0
        self._audited: tuple[WorkerSets, bool] | None = None
        self._error: dict[str, object] | None = None

    def take(self, chunk: PersistedChunk) -> None:
        self.members[chunk] = self._loose[chunk] = None
        self._bare.add(chunk)
        self._largest = max(self._largest, self.context.store.nbytes(chunk.key))

    # ChunkOwner

    def review(self, stripe: ChunkStripe) -> None:
        self._to_review[stripe] = None
        self.context.wake()

    def regroup(self, chunk: PersistedChunk) -> None:
        if not self._loose:
            self._group_at = monotonic() + _GATHER_SECONDS
        self._loose[chunk] = None

    def disown(self, chunk: PersistedChunk) -> None:
        self.members.pop(chunk, None)
        self._loose.pop(chunk, None)
        self._bare.discard(chunk)
        self.context.wake()

    # What the registry asks of every data set

    @property
    def groups(self) -> list[ChunkStripe]:
        return list(self._stripes)

    @property
    def block_sets(self) -> list[BlockSet]:
        return [self]

    def is_abandoned(self) -> bool:
        return not self.members and not self._stripes

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        for stripe in list(self._running):
            self._collect_stripe(stripe, workers)
        if (workers, settled) != self._audited or monotonic() >= self._audit_at:
            self._audit(workers, settled)
        if self._loose and workers.responsive and monotonic() >= self._group_at:
            self._form_stripes(workers)
        self._start_jobs(workers, settled)

    def close(self) -> None:
        for stripe in self._running:
            self._cancel(stripe)
        self.context.store.release_all(self.context.owner)

    def progress(self) -> PersistProgress:
        return PersistProgress(bare=len(self._bare), error=self._error)

    def condition(self, workers: WorkerSets) -> Condition:
        newest = {chunk.coded_in[-1] for chunk in self.members if chunk.coded_in}
        spares = [
            min((spare_domains(self.holders(s), len(s.chunks), view) for s in newest), default=-1)
            for view in domain_views(workers)
        ]
        bare = [chunk for chunk in self.members if not chunk.coded_in]
        state = ""
        if bare:
            spares = [-1, -1]
            unfinished = any(not chunk.ts.who_has for chunk in bare)
            state = "recomputing" if unfinished else "encoding" if self._bare else ""
        if any(chunk.loss for chunk in bare):
            state = "lost"
        rebuilding = any(chunk.owner is self for chunk in self._rebuilder.pending)
        working = bool(self._running or self._loose or rebuilding)
        return judge(spares, self.redundancy, workers, working, state)

    def row(self, workers: WorkerSets) -> ResidentRow:
        store = self.context.store
        codes = [stripe.code for stripe in self._stripes if stripe.code and not stripe.retired]
        parities = (key for s in self._stripes for i, key in s.blocks.items() if i >= len(s.chunks))
        keys = (*(chunk.key for chunk in self.members), *parities)
        row = ResidentRow(
            name=self.context.name,
            kind="persisted",
            shape=list(self._shape),
            k=max((code.k for code in codes), default=1),
            n=max((code.n for code in codes), default=1),
            nbytes=sum(store.nbytes(key) * len(store.holders(key)) for key in keys),
            spare=0,
            state="",
        )
        return self.condition(workers).fill(row, self.redundancy, workers)

    # Forming stripes

    def _shape_for(self, workers: WorkerSets) -> tuple[int, int]:
        k, parities = stripe_shape(len(workers.domains(workers.responsive)), self.redundancy)
        limited = self.context.store.memory(workers.present).values()
        return widest_stripe(limited, self._largest, k, parities), parities

    def _audit(self, workers: WorkerSets, settled: bool) -> None:
        """Retirement and rebalancing move blocks without telling anyone."""
        self._audited = workers, settled
        self._audit_at = monotonic() + _AUDIT_SECONDS + _AUDIT_SECONDS_PER_STRIPE * len(self._stripes)
        self._to_review |= self._stripes
        live = [stripe for stripe in self._stripes if not stripe.retired]
        self._loads = Counter(
            w for s in live for key in s.blocks.values() for w in self.context.store.holders(key)
        )
        if self._loose or not all(stripe.coded for stripe in live):
            return
        k, parities = self._shape_for(workers)
        short = [stripe for stripe in live if len(stripe.chunks) < k]
        fewer = settled and -(-sum(len(stripe.chunks) for stripe in short) // k) < len(short)
        for stripe in live:
            assert stripe.code
            if stripe.code.n - stripe.code.k < parities or (fewer and stripe.code.k < k):
                self._retire(stripe)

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
        k, parities = self._shape_for(workers)
        for chunks in group_chunks(ready, k):
            code = StripeCode("bytewise", len(chunks), len(chunks) + parities, np.dtype(np.uint8))
            blocks = {i: chunk.key for i, chunk in enumerate(chunks)}
            stripe = ChunkStripe(code=code, blocks=blocks, owner=self, chunks=chunks)
            self._stripes[stripe] = self._to_review[stripe] = None
            for chunk in chunks:
                chunk.stripe = stripe
                del self._loose[chunk]
                self._loads.update(store.holders(chunk.key))
        self._group_at = monotonic() + _GATHER_SECONDS

    def _retire(self, stripe: ChunkStripe) -> None:
        stripe.retired = True
        self._cancel(stripe)
        self._running.pop(stripe, None)
        for chunk in stripe.chunks:
            if chunk.stripe is stripe:
                chunk.stripe = None
            if chunk.stripe is None and self._chunks.is_wanted(chunk):
                chunk.owner.regroup(chunk)
        if any(c.coded_in[-1:] == [stripe] and self._chunks.is_needed(c) for c in stripe.chunks):
            self._audit_at = min(self._audit_at, monotonic() + _AUDIT_SECONDS)
            return
        del self._stripes[stripe]
        self._to_review.pop(stripe, None)
        self._drop(stripe, [i for i in stripe.blocks if i >= len(stripe.chunks)])
        for chunk in stripe.chunks:
            chunk.coded_in = [other for other in chunk.coded_in if other is not stripe]
            if not chunk.coded_in or self._chunks.is_wanted(chunk):
                self._chunks.let_go(chunk)

    # Keeping them whole

    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None:
        deadline = monotonic() + _WORK_SECONDS
        while self._to_review and monotonic() < deadline:
            stripe = next(iter(self._to_review))
            if stripe not in self._stripes:
                pass
            elif stripe.retired or not all(
                c.stripe is stripe and self._chunks.is_wanted(c) for c in stripe.chunks
            ):
                self._retire(stripe)
            else:
                full = self._running and not has_room(
                    len(self._running), sum(self._running.values()), workers
                )
                due = not stripe.job and monotonic() >= stripe.retry_at
                if full or (due and not self._mend(stripe, workers, settled)):
                    return
            self._to_review.pop(stripe, None)
        if self._to_review:
            self.context.wake()

    def _mend(self, stripe: ChunkStripe, workers: WorkerSets, settled: bool) -> bool:
        """False if it has to wait for other jobs to free some memory."""
        assert stripe.code
        k, n, holders = stripe.code.k, stripe.code.n, self.holders(stripe)
        # A chunk keeps its home, so that a reader's passing replica never takes its place.
        at_home = {
            i: [c.home] for i, c in enumerate(stripe.chunks) if c.home and c.home in holders.get(i, ())
        }
        homes = distinct_homes(holders | at_home, workers)
        homes = max(homes, distinct_homes(holders, workers), key=len) if len(homes) < n else homes
        for i, chunk in enumerate(stripe.chunks):
            chunk.home = homes.get(i)
        if len(homes) == n and stripe.coded:
            return True
        unreachable = [
            c for i, c in enumerate(stripe.chunks) if workers.silent.issuperset(holders.get(i, ()))
        ]
        if unreachable and not stripe.coded:
            self._retire(stripe)
            return True
        for chunk in unreachable:
            if workers.present.isdisjoint(self.context.store.holders(chunk.key)):
                self._rebuilder.request(chunk)
        if unreachable:
            return True
        # A replacement worker is cheaper to fill than new stripes, so wait for one while that is safe.
        urgent = not stripe.coded or spare_domains(holders, k, workers) <= 0
        placed = {i: [home] for i, home in homes.items()}
        change = plan_stripe(placed, n, n, workers, self._loads, may_recode=settled or urgent)
        if change and change.width != n:
            self._retire(stripe)
        elif change:
            return self._write(stripe, homes, change.homes, workers)
        elif not stripe.coded and k == n == len(homes):
            self._on_coded(stripe)
        return True

    def _write(
        self, stripe: ChunkStripe, homes: dict[int, str], new: dict[int, str], workers: WorkerSets
    ) -> bool:
        """Move chunks to their new homes. If a parity is missing, write all that have a home anew."""
        assert stripe.code
        k, n, homes = stripe.code.k, stripe.code.n, homes | new
        job, sizes = WriteJob(self.context), [self.context.store.nbytes(c.key) for c in stripe.chunks]
        for i, chunk in enumerate(stripe.chunks):
            if i in new:
                job.need(new[i], BLOCK_COPIES * sizes[i])
                job.errands.append(job.add("fetch", new[i], fetch, TaskRef(chunk.key)).key)
        if any(i >= k for i in new):
            parities = {i: homes[i] for i in range(k, n) if homes.get(i) in workers.responsive}
            busy = Counter(other.job.builder for other in self._running if other.job)
            nbytes = parity_bytes(max(sizes), k, n - k)
            able = self.context.store.with_capacity(parities.values(), nbytes)
            job.builder = min(
                parities.values(), key=lambda w: (w not in able, w not in workers.healthy, busy[w])
            )
            job.need(job.builder, nbytes)
            packed = List(*(job.read(chunk.key, workers, pack, CHUNK_COPIES) for chunk in stripe.chunks))
            blocks = job.add("encode", job.builder, encode_parity, packed, n - k)
            for i, home in parities.items():
                block = job.add("parity", job.builder, getitem, blocks, i - k)
                job.results[i] = (
                    block if home == job.builder else job.add("parity", home, export, block)
                ).key
                if home != job.builder:
                    job.need(home, BLOCK_COPIES * max(sizes))
        if not job.fits():
            return False
        for i, chunk in enumerate(stripe.chunks):
            chunk.home = new.get(i, chunk.home)
        self._loads.update(new.values())
        self._running[stripe] = sum(sizes)
        self._start(stripe, job, stripe.code)
        return True

    def _collect_stripe(self, stripe: ChunkStripe, workers: WorkerSets) -> None:
        job = stripe.job
        assert job
        if any(not chunk.ts.who_has for chunk in stripe.chunks) and not job.is_complete():
            self._cancel(stripe)
        elif self._collect(stripe, workers):
            if job.results:
                # Parities of different jobs may order a chunk's parts differently.
                self._drop(
                    stripe, [i for i in stripe.blocks if i >= len(stripe.chunks) and i not in job.results]
                )
                self._on_coded(stripe)
            if job.errands:
                for chunk in stripe.chunks:
                    self._chunks.drop_surplus(chunk)
        elif stripe.failures >= ATTEMPTS and stripe.error:
            self._error = stripe.error
        if not stripe.job:
            del self._running[stripe]
            self._to_review[stripe] = None
            if stripe.failures:
                self._audit_at = min(self._audit_at, stripe.retry_at)

    def _on_coded(self, stripe: ChunkStripe) -> None:
        if stripe.coded:
            return
        stripe.coded = True
        for chunk in filter(self._chunks.is_current, stripe.chunks):
            for older in chunk.coded_in:
                older.owner.review(older)
            chunk.coded_in.append(stripe)
            self._bare.discard(chunk)

    @staticmethod
    def _cancel(stripe: ChunkStripe) -> None:
        if job := stripe.job:
            stripe.job = None
            job.cancel()
