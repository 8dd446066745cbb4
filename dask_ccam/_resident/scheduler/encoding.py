"""One encoding of a resident matrix.

Every change to a stripe is the same job: put the whole stripe on one worker, encode it there, and send
out the blocks. The stripe comes from k of its blocks if they exist, and otherwise from its source.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from operator import getitem
from time import monotonic

from dask_ccam._codes.storage import restore_stripe
from dask_ccam._codes.storage_code import StripeCode, stripe_code
from dask_ccam._compat.task_spec import List, TaskRef
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.scheduler.holding import Holding, Source, Unit
from dask_ccam._resident.scheduler.jobs import Job, Site
from dask_ccam._resident.scheduler.layout import Workers, plan_stripe, spare_workers
from dask_ccam._resident.spec import CodedSpec, Grid, View, overlaps

_STAND_IN_SECONDS = 30.0  # that a stand-in outlives the need for it


class Encoding(Holding):
    """The encoding that the user asked for."""

    def __init__(self, site: Site, spec: CodedSpec, view: View, source: Source | None) -> None:
        super().__init__(site, view.stripes, source)
        self.spec, self.view = spec, view
        self._plain_needed: dict[int, float] = {}  # by stripe, when last

    @classmethod
    def original(cls, site: Site, spec: CodedSpec) -> Encoding:
        grid = spec.source
        touched = (overlaps(grid.chunks[0], span) for span in spec.view.stripes)
        inputs = [[key for i, _ in rows for key in grid.keys[i]] for rows in touched]
        return cls(site, spec, spec.view, Source(site, inputs))

    def need_plain(self, stripe: int) -> None:
        """See to it that healthy workers hold every piece of the stripe uncoded."""
        self._plain_needed[stripe] = monotonic()

    def restore(self, unit: Unit, job: Job, workers: Workers) -> TaskRef | None:
        """Add tasks that put the stripe on the job's builder, if enough of its blocks can be reached."""
        assert unit.code
        ranks = {i: min(map(workers.rank, held))[:2] for i, held in self.holders(unit).items()}
        reachable = sorted((i for i in ranks if not ranks[i][1]), key=lambda i: (ranks[i], i))
        if len(reachable) < unit.code.k:
            return None
        blocks = List(*(job.read(unit.blocks[i], workers) for i in reachable[: unit.code.k]))
        return job.add("restore", job.builder, restore_stripe, blocks, unit.code, len(unit.rows))

    def _start_jobs(self, workers: Workers, settled: bool) -> None:
        loads = Counter(w for key in self.keys() for w in self.site.store.holders(key))
        loads.update(job.homes[key] for u in self.units if (job := u.job) for key in job.results.values())
        # One stripe at a time on a worker bounds the memory that encoding takes.
        builders = set(workers.healthy or workers.responsive) - {u.job.builder for u in self.units if u.job}
        for index, unit in self._idle_units():
            if builders and (planned := self._plan(index, unit, workers, loads, settled)):
                code, homes = planned
                job = Job(self.site, next((w for w in homes.values() if w in builders), min(builders)))
                if self._build(index, job, code, homes, workers):
                    builders.discard(job.builder or "")
                    loads.update(homes.values())

    def _plan(
        self, index: int, unit: Unit, workers: Workers, loads: Mapping[str, int], settled: bool
    ) -> tuple[StripeCode, dict[int, str]] | None:
        spec, holders = self.spec, self.holders(unit)
        code = unit.code if self.is_whole(unit) else None
        full_width = min(spec.width, len(unit.rows) + spec.redundancy)
        if code is None:
            change = plan_stripe({}, 0, full_width, workers, loads, may_recode=True)
        else:
            # A replacement worker is cheaper to fill than a new code, so wait for one while that is safe.
            urgent = len(holders) < code.n and spare_workers(holders, code.k, workers) <= 0
            change = plan_stripe(holders, code.n, full_width, workers, loads, settled or urgent)
        if change:
            return stripe_code(spec.code, change.width, spec.redundancy, self.view.dtype), change.homes
        homes = self._plan_stand_ins(index, unit, workers, loads) if code else None
        return (code, homes) if code and homes else None

    def _plan_stand_ins(
        self, index: int, unit: Unit, workers: Workers, loads: Mapping[str, int]
    ) -> dict[int, str]:
        code = unit.code
        if code is None or index not in self._plain_needed:
            return {}
        good = workers.healthy or workers.responsive
        placed = {i: good.intersection(self.site.store.holders(key)) for i, key in unit.blocks.items()}
        plain = {i: held for i, held in placed.items() if held and code.piece_of(i) is not None}
        if code.is_systematic and not all(placed.get(j) for j in range(code.k)):
            self.need_plain(index)
        if monotonic() - self._plain_needed[index] > _STAND_IN_SECONDS:
            del self._plain_needed[index]
            self._drop(unit, range(code.n, code.n + code.k))
            return {}
        occupied: Collection[str] = set().union(*plain.values())
        order = sorted(good, key=lambda w: (w in occupied, loads.get(w, 0), w))
        missing = set(range(code.k)) - {code.piece_of(i) for i in plain}
        return {code.n + j: order[turn % len(order)] for turn, j in enumerate(sorted(missing))}

    def _build(self, index: int, job: Job, code: StripeCode, homes: dict[int, str], workers: Workers) -> bool:
        unit = self.units[index]
        stripe = (
            self.restore(unit, job, workers) if self.is_whole(unit) else self._gather(index, job, workers)
        )
        if stripe is None:
            return False
        blocks = job.add("encode", job.builder, resident_tasks.encode, stripe, code, list(homes))
        for i, home in homes.items():
            block = job.add("pick", job.builder, getitem, blocks, i)
            job.results[i] = job.add("block", home, resident_tasks.store_block, block).key
        self._start(unit, job, code)
        return True

    def _gather(self, index: int, job: Job, workers: Workers) -> TaskRef | None:
        """Add tasks that put the stripe on the job's builder from its source, if that is at hand."""
        return self._assemble(index, job, self.spec.source, {}) if self._revive(index, job) else None

    def _assemble(self, index: int, job: Job, grid: Grid, homes: Mapping[object, str]) -> TaskRef:
        view, span = self.view, self.units[index].rows
        heights, widths = grid.chunks[::-1] if view.transposed else grid.chunks

        def cut(i: int, rows: slice, j: int) -> TaskRef:
            key = grid.keys[j][i] if view.transposed else grid.keys[i][j]
            where = rows, slice(None), view.transposed, view.dtype
            return job.add("cut", homes.get(key), resident_tasks.cut, TaskRef(key), *where)

        columns = [j for j, width in enumerate(widths) if width]
        parts = List(*(List(*(cut(i, rows, j) for j in columns)) for i, rows in overlaps(heights, span)))
        return job.add("stripe", job.builder, resident_tasks.assemble, parts, (len(span), view.shape[1]))


class DerivedEncoding(Encoding):
    """The same matrix transposed, or in another type. Its source is the original encoding.

    A transposed stripe has a part of every original one, so those are all restored once and shared.
    """

    def __init__(self, original: Encoding, view: View) -> None:
        super().__init__(original.site, original.spec, view, None)
        self._original = original
        self._restored: dict[int, Job] = {}
        self._failures = 0

    def advance(self, workers: Workers, settled: bool) -> None:
        for index, job in list(self._restored.items()):
            if job.failed or self._is_stranded(job, workers):
                self._failures += job.failed
                self._restored.pop(index).cancel()
        super().advance(workers, settled)
        if self._restored and all(map(self.is_whole, self.units)):
            self._release_restored()

    def close(self) -> None:
        super().close()
        self._release_restored()

    def _release_restored(self) -> None:
        self._failures = 0
        while self._restored:
            self._restored.popitem()[1].cancel()

    @staticmethod
    def _is_stranded(job: Job, workers: Workers) -> bool:
        return job.builder not in workers.responsive if job.is_complete() else job.is_held_up(workers)

    def _gather(self, index: int, job: Job, workers: Workers) -> TaskRef | None:
        originals, unit = self._original.units, self.units[index]
        heights = tuple(len(original.rows) for original in originals)
        needed = range(len(heights)) if self.view.transposed else [i for i, _ in overlaps(heights, unit.rows)]
        if any(originals[i].lost for i in needed) or self._failures > 4 * len(originals):
            unit.lost = True
            return None
        if not all([self._restore_original(i, workers) for i in needed]):
            return None
        keys = [[self._restored[i].results[0] if i in self._restored else ""] for i in range(len(heights))]
        homes: dict[object, str] = {done.results[0]: done.builder or "" for done in self._restored.values()}
        return self._assemble(index, job, Grid(keys, (heights, self._original.view.shape[1:])), homes)

    def _restore_original(self, index: int, workers: Workers) -> bool:
        """Whether that stripe of the original is on a worker. If not, start putting it there."""
        if job := self._restored.get(index):
            return job.is_complete()
        unit = self._original.units[index]
        if self._original.is_whole(unit):
            loads = Counter(job.builder for job in self._restored.values())
            job = Job(self.site, min(workers.healthy or workers.responsive, key=lambda w: (loads[w], w)))
            if stripe := self._original.restore(unit, job, workers):
                job.results[0] = stripe.key
                self._restored[index] = job
                job.start()
        return False
