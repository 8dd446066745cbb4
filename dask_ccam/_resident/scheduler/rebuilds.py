"""Rebuild persisted chunks that are lost or stranded, under their own keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import UNFINISHED, failure_of
from dask_ccam._compat.task_spec import List
from dask_ccam._resident.memory import BLOCK_COPIES, parity_bytes
from dask_ccam._resident.packing import split
from dask_ccam._resident.parity import rebuild_chunk, unbundle
from dask_ccam._resident.scheduler.chunks import ChunkStripe, PersistedChunk, PersistedChunks
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, choose_builder
from dask_ccam._scheduler.part import Part


@dataclass(eq=False)
class Rebuild:
    """The attempts at one chunk."""

    start_at: float
    demanded: float = 0.0
    job: WriteJob | None = None
    errors: int = 0
    reason: str = ""
    retry_at: float = 0.0


@dataclass(eq=False)
class Rebuilder(Part):
    """Runs one job at a time for each chunk that is asked for, until a worker in good standing has it."""

    context: DatasetContext
    chunks: PersistedChunks

    def __post_init__(self) -> None:
        self.pending: dict[PersistedChunk, Rebuild] = {}
        self._vetoes: list[Callable[[PersistedChunk], bool]] = []

    def postpone_while(self, can_wait: Callable[[PersistedChunk], bool]) -> None:
        """For a feature whose tasks decode what they read: a chunk is not rebuilt while this holds."""
        self._vetoes.append(can_wait)

    def request(self, chunk: PersistedChunk, delay: float = 0.0) -> None:
        now = monotonic()
        if chunk not in self.pending:
            self.pending[chunk] = Rebuild(now + delay)
            self.context.wake()
        rebuild = self.pending[chunk]
        rebuild.start_at, rebuild.demanded = min(rebuild.start_at, now + delay), now

    def rescue(self, ts: TaskState) -> bool:
        """Rebuild what a straggler's task or result needs. True if `ts` is itself a chunk."""
        silent = self.context.store.workers().silent
        if (chunk := self.chunks.by_key.get(ts.key)) and chunk.coded_in and ts.who_has:
            # A slow worker may yet send one chunk sooner than its peers send k.
            fetching = len(chunk.coded_in[-1].chunks) * ts.get_nbytes() / self.costs.bandwidth
            self.request(chunk, 0.0 if silent.issuperset(self._holders(ts.key)) else fetching)
            return True
        side = self.tasks.side(ts)
        seen, pending = {ts}, [] if side and side.home else [ts]
        while pending and len(seen) < tuning.MAX_LINEAGE:
            for dep in pending.pop().dependencies - seen:
                seen.add(dep)
                if dep.state in UNFINISHED or not silent.issuperset(self._holders(dep.key)):
                    continue
                if (chunk := self.chunks.by_key.get(dep.key)) and chunk.coded_in:
                    self.request(chunk)
                else:
                    pending.append(dep)
        return False

    def advance(self, workers: WorkerSets) -> None:
        now = monotonic()
        for chunk, rebuild in list(self.pending.items()):
            done = not self._is_missing(chunk, rebuild, workers, now)
            if (job := rebuild.job) and (done or job.failed or job.is_held_up(workers)):
                rebuild.job = None
                # After the word of an adoption that has just happened, or that would go uncounted.
                self.defer(job.cancel)
            if done:
                del self.pending[chunk]
        builders = Counter(rebuild.job.builder or "" for rebuild in self.pending.values() if rebuild.job)
        idle = [(c, r) for c, r in self.pending.items() if not r.job and now >= max(r.start_at, r.retry_at)]
        for chunk, rebuild in sorted(idle, key=lambda item: not item[0].ts.waiters):
            if reason := self._hopeless(chunk, rebuild):
                if chunk.lineage and chunk.ts.state == "no-worker":
                    self.chunks.give_up(chunk, reason)
                    del self.pending[chunk]
            elif any(veto(chunk) for veto in self._vetoes):
                continue
            elif job := self._job_for(chunk, rebuild, workers, builders):
                if not job.fits():
                    return
                builders[job.builder or ""] += 1
                self._start(chunk, rebuild, job)

    def clear(self) -> None:
        while self.pending:
            if job := self.pending.popitem()[1].job:
                job.cancel()

    def _holders(self, key: Key) -> list[str]:
        return self.context.store.holders(key)

    def _is_missing(self, chunk: PersistedChunk, rebuild: Rebuild, workers: WorkerSets, now: float) -> bool:
        if not self.chunks.is_current(chunk) or not chunk.coded_in:
            return False
        if not (holders := self._holders(chunk.key)):
            return chunk.lineage is not None and chunk.ts.state in UNFINISHED
        wanted = rebuild.job is not None or now < max(rebuild.demanded, rebuild.start_at) + tuning.LAPSE
        return wanted and workers.healthy.isdisjoint(holders)

    def _others(self, chunk: PersistedChunk, stripe: ChunkStripe) -> dict[int, list[str]]:
        """Who has each other block of the stripe."""
        return {i: held for i, key in stripe.others(chunk).items() if (held := self._holders(key))}

    def _hopeless(self, chunk: PersistedChunk, rebuild: Rebuild) -> str:
        if rebuild.errors >= tuning.MAX_ERRORS:
            return rebuild.reason
        if any(len(self._others(chunk, stripe)) >= len(stripe.chunks) for stripe in chunk.coded_in):
            return ""
        stripe = chunk.coded_in[-1] if chunk.coded_in else None
        if stripe is None or stripe.code is None:
            return "it has no parity"
        left = len(self._others(chunk, stripe))
        return f"{left} of the {stripe.code.n} blocks of its stripe are left, and {stripe.code.k} are needed"

    def _job_for(
        self, chunk: PersistedChunk, rebuild: Rebuild, workers: WorkerSets, builders: Counter[str]
    ) -> WriteJob | None:
        """None unless enough blocks can be reached."""
        for stripe in reversed(chunk.coded_in):
            k, others = len(stripe.chunks), self._others(chunk, stripe)
            reachable = {i: held for i, held in others.items() if not workers.silent.issuperset(held)}
            if len(reachable) < k or not workers.responsive:
                continue
            basis = workers.best_first(reachable)[: None if rebuild.errors else k]
            store, domains = self.context.store, workers.surviving(chunk.owner.context.redundancy)
            nbytes = parity_bytes(max(store.nbytes(stripe.blocks[i]) for i in basis), len(basis), 1)
            if able := store.with_capacity(workers.responsive, nbytes):
                domains = replace(domains, responsive=able, healthy=workers.healthy & able)
            job = WriteJob(self.context, builder=choose_builder(others, domains, builders))
            job.need(job.builder, nbytes)
            if job.builder in self._holders(chunk.key):
                return None  # every worker is as bad as its holder
            parity = partial(unbundle, stripe.place)
            blocks = List(
                *(
                    job.read(stripe.blocks[i], workers, split if i < k else parity, BLOCK_COPIES)
                    for i in basis
                )
            )
            value = job.add("rebuild", job.builder, rebuild_chunk, basis, blocks, stripe.chunks.index(chunk))
            job.errands.append(value.key)
            return job
        return None

    def _start(self, chunk: PersistedChunk, rebuild: Rebuild, job: WriteJob) -> None:
        rebuild.job = job
        job.start(
            on_done=partial(self._on_done, rebuild, job),
            adopt_as=chunk.key,
            identical=True,
            prepare=lambda ts: self.adapter.rank_before(ts, chunk.ts.waiters or ()),
        )

    def _on_done(self, rebuild: Rebuild, job: WriteJob, key: Key, ok: bool) -> None:
        ts = self.scheduler.tasks.get(key)
        if shortage := self.context.store.shortage(key):  # the chunk is not lost for that
            if not rebuild.retry_at:
                self.history.note(job.builder or "", f"a rebuild waits for memory: {shortage}")
            rebuild.retry_at = monotonic() + tuning.RECONSIDER
        elif ts and ts.exception_blame and failure_of(ts):
            rebuild.errors += 1
            rebuild.reason = f"rebuilding it raised {ts.exception_blame.exception_text}"
        self.job_of(ts).count("rebuilt_chunks", int(ok))
        if rebuild.job is job:
            rebuild.job = None
        job.cancel()
        self.context.wake()
