"""One encoding of a resident matrix.

Every change to a stripe is the same job: put the whole stripe on one worker, encode it there, and send
out the blocks. The stripe comes from k of its blocks if they exist, and otherwise from its source.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import getitem

from dask_ccam._clock import monotonic
from dask_ccam._codes.storage import restore_stripe
from dask_ccam._codes.storage_code import StripeCode, stripe_code
from dask_ccam._compat.task_spec import List, TaskRef
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.memory import BLOCK_COPIES, stripe_copies
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, plan_stripe, spare_domains
from dask_ccam._resident.scheduler.rows import RowBlocks, RowGroup, SourceKeys
from dask_ccam._resident.spec import ChunkGrid, CodedSpec, EncodingView, overlaps

_STAND_IN_SECONDS = 30.0  # that a stand-in outlives the need for it
_STREAK_SECONDS = 5.0
_LONGEST_PAUSE = 60.0


@dataclass
class Refusals:
    """The guard's latest refusals. Where they keep coming, decoding pauses, each time for twice as long."""

    streak: int = 0
    paused_until: float = float("-inf")

    def note(self, now: float) -> None:
        if not self.is_paused(now):
            self.streak = self.streak + 1 if now - self.paused_until < _STREAK_SECONDS else 1
            self.paused_until = now + (min(_LONGEST_PAUSE, 2.0 ** min(self.streak, 10)) * (self.streak > 1))

    def is_paused(self, now: float) -> bool:
        return now < self.paused_until


class Encoding(RowBlocks):
    """The encoding that the user asked for."""

    def __init__(
        self, context: DatasetContext, spec: CodedSpec, view: EncodingView, source: SourceKeys | None
    ) -> None:
        super().__init__(context, view.stripes, source)
        self.spec, self.view = spec, view
        self.refusals = Refusals()
        self._plain_needed: dict[int, float] = {}  # by stripe, when last

    @classmethod
    def original(cls, context: DatasetContext, spec: CodedSpec) -> Encoding:
        grid, transposed = spec.source, spec.view.transposed
        keys = list(zip(*grid.keys)) if transposed else grid.keys
        touched = (overlaps(grid.chunks[transposed], span) for span in spec.view.stripes)
        inputs = [[key for i, _ in rows for key in keys[i]] for rows in touched]
        return cls(context, spec, spec.view, SourceKeys(context, inputs))

    def need_plain(self, stripe: int) -> None:
        """See to it that healthy workers hold every piece of the stripe uncoded."""
        self._plain_needed[stripe] = monotonic()

    def stripe_bytes(self, index: int) -> int:
        group, store = self.groups[index], self.context.store
        dense = len(group.rows) * self.view.shape[1] * self.view.dtype.itemsize
        if not self.spec.sparse:
            return dense
        return max(map(store.nbytes, group.blocks.values()), default=0) or self._sparse_source_bytes(index)

    def _sparse_source_bytes(self, index: int) -> int:
        """The stripe's even share of what its source is known to take."""
        assert self.source
        store = self.context.store
        return sum(store.nbytes(key) // self.source.readers(key) for key in self.source.inputs[index])

    def restore(self, group: RowGroup, job: WriteJob, workers: WorkerSets) -> TaskRef | None:
        """Add tasks that put the stripe on the job's builder, if enough of its blocks can be reached."""
        assert group.code
        ranks = {i: min(map(workers.rank, held))[:2] for i, held in self.holders(group).items()}
        reachable = sorted((i for i in ranks if not ranks[i][1]), key=lambda i: (ranks[i], i))
        if len(reachable) < group.code.k:
            return None
        blocks = List(*(job.read(group.blocks[i], workers) for i in reachable[: group.code.k]))
        return job.add("restore", job.builder, restore_stripe, blocks, group.code, len(group.rows))

    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None:
        loads = Counter(w for key in self.keys() for w in self.context.store.holders(key))
        loads.update(job.homes[key] for u in self.groups if (job := u.job) for key in job.results.values())
        # One stripe at a time on a worker spreads the work.
        builders = set(workers.healthy or workers.responsive) - {u.job.builder for u in self.groups if u.job}
        for index, group in self._idle_groups():
            if builders and (planned := self._plan(index, group, workers, loads, settled)):
                code, homes = planned
                copies = (stripe_copies(c.k, c.n, self.view.dtype) for c in (code, group.code) if c)
                nbytes = self.stripe_bytes(index) * max(copies)
                able = self.context.store.with_capacity(builders, nbytes) or builders
                job = WriteJob(self.context, self._choose_builder(index, homes, able))
                job.need(job.builder, nbytes)
                if not self._build(index, job, code, homes, workers):
                    continue
                if not job.fits():
                    return
                self._start(group, job, code)
                builders.discard(job.builder or "")
                loads.update(homes.values())

    def _choose_builder(self, index: int, homes: Mapping[int, str], builders: Collection[str]) -> str:
        """The worker to which the least has to move."""
        store, at_hand = self.context.store, Counter[str]()
        if self.source and not self.is_whole(self.groups[index]):
            for key in self.source.inputs[index]:
                at_hand.update(dict.fromkeys(store.holders(key), store.nbytes(key)))
        return min(builders, key=lambda w: (-at_hand[w], w not in homes.values(), w))

    def _plan(
        self, index: int, group: RowGroup, workers: WorkerSets, loads: Mapping[str, int], settled: bool
    ) -> tuple[StripeCode, dict[int, str]] | None:
        spec, holders = self.spec, self.holders(group)
        code = group.code if self.is_whole(group) else None
        full_width = min(spec.width, len(group.rows) + spec.redundancy)
        if code is None:
            change = plan_stripe({}, 0, full_width, workers, loads, may_recode=True)
        else:
            # A replacement worker is cheaper to fill than a new code, so wait for one while that is safe.
            urgent = len(holders) < code.n and spare_domains(holders, code.k, workers) <= 0
            change = plan_stripe(holders, code.n, full_width, workers, loads, settled or urgent)
        if change:
            # Workers take turns at holding the mixes, so that the plain pieces alone give each an even share.
            turn = 0 if code and change.width == code.n else index * spec.redundancy
            turned = {(i - turn) % change.width: home for i, home in change.homes.items()}
            return stripe_code(spec.code, change.width, spec.redundancy, self.view.dtype), turned
        homes = self._plan_stand_ins(index, group, workers, loads) if code else None
        return (code, homes) if code and homes else None

    def _plan_stand_ins(
        self, index: int, group: RowGroup, workers: WorkerSets, loads: Mapping[str, int]
    ) -> dict[int, str]:
        code = group.code
        if code is None or index not in self._plain_needed:
            return {}
        good = workers.healthy or workers.responsive
        placed = {i: good.intersection(self.context.store.holders(key)) for i, key in group.blocks.items()}
        plain = {i: held for i, held in placed.items() if held and code.piece_of(i) is not None}
        if code.is_systematic and not all(placed.get(j) for j in range(code.k)):
            self.need_plain(index)
        if monotonic() - self._plain_needed[index] > _STAND_IN_SECONDS:
            del self._plain_needed[index]
            self._drop(group, range(code.n, code.n + code.k))
            return {}
        occupied: Collection[str] = set().union(*plain.values())
        order = sorted(good, key=lambda w: (w in occupied, loads.get(w, 0), w))
        missing = set(range(code.k)) - {code.piece_of(i) for i in plain}
        return {code.n + j: order[turn % len(order)] for turn, j in enumerate(sorted(missing))}

    def _build(
        self, index: int, job: WriteJob, code: StripeCode, homes: dict[int, str], workers: WorkerSets
    ) -> bool:
        group = self.groups[index]
        stripe = (
            self.restore(group, job, workers) if self.is_whole(group) else self._gather(index, job, workers)
        )
        if stripe is None:
            return False
        blocks = job.add("encode", job.builder, resident_tasks.encode, stripe, code, list(homes))
        for i, home in homes.items():
            block = job.add("pick", job.builder, getitem, blocks, i)
            job.results[i] = job.add("block", home, resident_tasks.store_block, block).key
            if home != job.builder:
                job.need(home, BLOCK_COPIES * self.stripe_bytes(index) / code.k)
        return True

    def _gather(self, index: int, job: WriteJob, workers: WorkerSets) -> TaskRef | None:
        """Add tasks that put the stripe on the job's builder from its source, if that is at hand."""
        return self._assemble(index, job, self.spec.source, {}) if self._revive(index, job) else None

    def _assemble(self, index: int, job: WriteJob, grid: ChunkGrid, homes: Mapping[object, str]) -> TaskRef:
        view, span = self.view, self.groups[index].rows
        heights, widths = grid.chunks[::-1] if view.transposed else grid.chunks

        store, largest = self.context.store, Counter[str]()

        def cut(i: int, rows: slice, j: int) -> TaskRef:
            key = grid.keys[j][i] if view.transposed else grid.keys[i][j]
            where = rows, slice(None), view.transposed, view.dtype
            # A chunk may have to be read back from disk, but can go again once it is cut.
            for holder in store.holders(key):
                largest[holder] = max(largest[holder], store.nbytes(key))
                if holder != job.builder:
                    job.need(holder, store.nbytes(key) * (rows.stop - rows.start) / heights[i])
            return job.add("cut", homes.get(key), resident_tasks.cut, TaskRef(key), *where)

        columns = [j for j, width in enumerate(widths) if width]
        parts = List(*(List(*(cut(i, rows, j) for j in columns)) for i, rows in overlaps(heights, span)))
        for holder, nbytes in largest.items():
            job.need(holder, nbytes)
        return job.add("stripe", job.builder, resident_tasks.assemble, parts, (len(span), view.shape[1]))


class DerivedEncoding(Encoding):
    """The same matrix transposed, or in another type. Its source is the original encoding.

    A transposed stripe has a part of every original one, so those are all restored once and shared.
    """

    def __init__(self, original: Encoding, view: EncodingView) -> None:
        super().__init__(original.context, original.spec, view, None)
        self._original = original
        self._restored: dict[int, WriteJob] = {}
        self._failures, self._shortage = 0, ""

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        for index, job in list(self._restored.items()):
            if job.failed or self._is_stranded(job, workers):
                self._failures += job.failed
                self._shortage = job.shortage
                self._restored.pop(index).cancel()
        super().advance(workers, settled)
        if self._restored and all(map(self.is_whole, self.groups)):
            self._release_restored()

    def close(self) -> None:
        super().close()
        self._release_restored()

    def _sparse_source_bytes(self, index: int) -> int:
        return sum(map(self._original.stripe_bytes, range(len(self._original.groups)))) // len(self.groups)

    def _release_restored(self) -> None:
        self._failures = 0
        while self._restored:
            self._restored.popitem()[1].cancel()

    @staticmethod
    def _is_stranded(job: WriteJob, workers: WorkerSets) -> bool:
        return job.builder not in workers.responsive if job.is_complete() else job.is_held_up(workers)

    def _gather(self, index: int, job: WriteJob, workers: WorkerSets) -> TaskRef | None:
        originals, group = self._original.groups, self.groups[index]
        heights = tuple(len(original.rows) for original in originals)
        needed = (
            range(len(heights)) if self.view.transposed else [i for i, _ in overlaps(heights, group.rows)]
        )
        if any(originals[i].lost for i in needed) or self._failures > 4 * len(originals):
            group.lost, group.shortage = True, self._shortage
            return None
        if not all([self._restore_original(i, workers) for i in needed]):
            return None
        keys = [[self._restored[i].results[0] if i in self._restored else ""] for i in range(len(heights))]
        homes: dict[object, str] = {done.results[0]: done.builder or "" for done in self._restored.values()}
        return self._assemble(index, job, ChunkGrid(keys, (heights, self._original.view.shape[1:])), homes)

    def _restore_original(self, index: int, workers: WorkerSets) -> bool:
        """Whether that stripe of the original is on a worker. If not, start putting it there."""
        if job := self._restored.get(index):
            return job.is_complete()
        group = self._original.groups[index]
        if self._original.is_whole(group):
            loads = Counter(job.builder for job in self._restored.values())
            job = WriteJob(
                self.context, min(workers.healthy or workers.responsive, key=lambda w: (loads[w], w))
            )
            assert group.code
            copies = stripe_copies(group.code.k, group.code.n, self._original.view.dtype)
            job.need(job.builder, copies * self._original.stripe_bytes(index))
            if (stripe := self._original.restore(group, job, workers)) and job.fits():
                job.results[0] = stripe.key
                self._restored[index] = job
                job.start()
        return False
