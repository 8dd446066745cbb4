"""One encoding of a resident matrix.

Every change to a stripe is the same job: put the whole stripe on one worker, encode it there, and send
out the blocks. The stripe comes from k of its blocks if they exist, and otherwise from its source.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._codes.storage import restore_stripe
from dask_ccam._codes.storage_code import StripeCode, stripe_code
from dask_ccam._compat.task_spec import List, Task, TaskRef
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.memory import stripe_copies
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, may_recode, plan_stripe
from dask_ccam._resident.scheduler.rows import RowBlocks, RowGroup, SourceKeys
from dask_ccam._resident.spec import ChunkGrid, CodedSpec, EncodingView, overlaps


@dataclass
class Refusals:
    """The guard's latest refusals. Where they keep coming, decoding pauses, each time for twice as long."""

    streak: int = 0
    paused_until: float = float("-inf")

    def note(self, now: float) -> None:
        if not self.is_paused(now):
            self.streak = self.streak + 1 if now - self.paused_until < tuning.REFUSAL_STREAK else 1
            pause = min(tuning.LONGEST_PAUSE, 2.0 ** min(self.streak, 10))
            self.paused_until = now + pause * (self.streak > 1)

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

    def need_plain(self, stripe: int) -> None:
        """See to it that healthy workers hold every piece of the stripe uncoded."""
        if stripe not in self._plain_needed:
            self.review(self.groups[stripe])
        self._plain_needed[stripe] = monotonic()

    def width(self) -> int:
        return super().width() if any(group.coded for group in self.groups) else self.spec.width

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
        reachable = {i: held for i, held in self.holders(group).items() if workers.responsive & set(held)}
        if len(reachable) < group.code.k:
            return None
        basis = workers.best_first(reachable)[: group.code.k]
        blocks = List(*(self.as_block(group, i, job.read(group.blocks[i], workers)) for i in basis))
        return job.add("restore", job.builder, restore_stripe, blocks, group.code, len(group.rows))

    def _repair(self, group: RowGroup, workers: WorkerSets, settled: bool) -> WriteJob | None:
        if not workers.responsive or (planned := self._plan(group, workers, settled)) is None:
            return None
        (code, homes), size = planned, self.stripe_bytes(group.index)
        nbytes = size * max(stripe_copies(c.k, c.n, self.view.dtype) for c in (code, group.code) if c)
        builders = self._idlest(workers.healthy or workers.responsive, nbytes, workers)
        job = WriteJob(self.context, code, self._choose_builder(group, homes, builders))
        job.need(job.builder, nbytes)
        get_stripe = self.restore if self.is_whole(group) else self._gather
        if (stripe := get_stripe(group, job, workers)) is None:
            return None
        encode = Task(None, resident_tasks.encode, stripe, code, list(homes))
        job.distribute("block", encode, homes, size / code.k)
        return job

    def _choose_builder(self, group: RowGroup, homes: Mapping[int, str], builders: Collection[str]) -> str:
        """The worker to which the least has to move."""
        store, at_hand = self.context.store, Counter[str]()
        if self.source and not self.is_whole(group):
            for key in self.source.inputs[group.index]:
                at_hand.update(dict.fromkeys(store.holders(key), store.nbytes(key)))
        return min(builders, key=lambda w: (-at_hand[w], w not in homes.values(), w))

    def _plan(
        self, group: RowGroup, workers: WorkerSets, settled: bool
    ) -> tuple[StripeCode, dict[int, str]] | None:
        """The code of the blocks to write, and their homes."""
        spec, holders = self.spec, self.holders(group)
        code = group.code if self.is_whole(group) else None
        full_width = self._full_width(group)
        if code is None:
            change = plan_stripe({}, 0, full_width, workers, self._loads, recode=True)
        else:
            recode = may_recode(holders, code.k, code.n, workers, settled)
            change = plan_stripe(holders, code.n, full_width, workers, self._loads, recode)
        if change is None:
            homes = self._plan_stand_ins(group, workers) if code else None
            return (code, homes) if code and homes else None
        if code and change.width == code.n:
            return code, change.homes
        # Workers take turns at holding the mixes, so that the plain pieces alone give each an even share.
        turn = group.index * spec.redundancy
        turned = {(i - turn) % change.width: home for i, home in change.homes.items()}
        return stripe_code(spec.code, change.width, spec.redundancy, self.view.dtype), turned

    def _full_width(self, group: RowGroup) -> int:
        most_pieces = -(-len(group.rows) // (self.spec.piece_rows or 1))
        return min(self.spec.width, most_pieces + self.spec.redundancy)

    def _plan_stand_ins(self, group: RowGroup, workers: WorkerSets) -> dict[int, str]:
        code, index = group.code, group.index
        if code is None or index not in self._plain_needed:
            return {}
        good = workers.healthy or workers.responsive
        placed = {i: good.intersection(self.context.store.holders(key)) for i, key in group.blocks.items()}
        plain = {i: held for i, held in placed.items() if held and code.piece_of(i) is not None}
        if code.is_systematic and not all(placed.get(j) for j in range(code.k)):
            self.need_plain(index)
        if monotonic() - self._plain_needed[index] > tuning.STAND_IN_LINGER:
            del self._plain_needed[index]
            self._drop(group, range(code.n, code.n + code.k))
            return {}
        occupied: Collection[str] = set().union(*plain.values())
        order = sorted(good, key=lambda w: (w in occupied, self._loads[w], w))
        missing = set(range(code.k)) - {code.piece_of(i) for i in plain}
        return {code.n + j: order[turn % len(order)] for turn, j in enumerate(sorted(missing))}

    def _gather(self, group: RowGroup, job: WriteJob, workers: WorkerSets) -> TaskRef | None:
        """Add tasks that put the stripe on the job's builder from its source, if that is at hand."""
        return self._assemble(group.rows, job, self.spec.source, {}) if self._revive(group, job) else None

    def _assemble(self, span: range, job: WriteJob, grid: ChunkGrid, homes: Mapping[Key, str]) -> TaskRef:
        view = self.view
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
