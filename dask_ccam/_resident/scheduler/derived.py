"""A resident matrix transposed, or in another type. Its source is the original encoding."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._resident.memory import stripe_copies
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.jobs import WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.rows import RowBlocks, RowGroup
from dask_ccam._resident.spec import ChunkGrid, EncodingView, overlaps


class RestoredStripes(RowBlocks):
    """Stripes of an encoding, each whole on one worker. `on_change` hears when one arrives or fails."""

    def __init__(self, original: Encoding, on_change: Callable[[], None]) -> None:
        super().__init__(original.context, original.view.stripes, None)
        self._original, self._on_change = original, on_change
        self._code = StripeCode("replication", 1, 1, original.view.dtype)
        self._requested: set[int] = set()

    def request(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self._requested:
                self._requested.add(index)
                self.review(self.groups[index])

    def home(self, index: int, workers: WorkerSets) -> str | None:
        held = self.holders(self.groups[index]).get(0, ())
        return min(workers.responsive.intersection(held), key=workers.rank, default=None)

    def _repair(self, group: RowGroup, workers: WorkerSets, settled: bool) -> WriteJob | None:
        original, source = self._original, self._original.groups[group.index]
        if group.index not in self._requested or self.home(group.index, workers):
            return None
        if not (source.code and workers.responsive):
            return None
        copies = stripe_copies(source.code.k, source.code.n, original.view.dtype)
        nbytes = copies * original.stripe_bytes(group.index)
        builders = self._idlest(workers.healthy or workers.responsive, nbytes, workers)
        job = WriteJob(self.context, self._code, min(builders, key=self._loads.__getitem__))
        job.need(job.builder, nbytes)
        if (stripe := original.restore(source, job, workers)) is None:
            return None
        job.results[0] = stripe.key
        return job

    def _on_written(self, group: RowGroup, job: WriteJob) -> None:
        self._on_change()

    def _on_failed(self, group: RowGroup) -> None:
        super()._on_failed(group)
        self._on_change()


class DerivedEncoding(Encoding):
    """A transposed stripe has a part of every original one, so those are all restored once and shared."""

    def __init__(self, original: Encoding, view: EncodingView) -> None:
        super().__init__(original.context, original.spec, view, None)
        self._original = original
        self._restored: RestoredStripes | None = None

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        if self._restored:
            self._restored.advance(workers, settled)
        super().advance(workers, settled)
        if self._restored and all(map(self.is_whole, self.groups)):
            self._restored.close()
            self._restored = None

    def close(self) -> None:
        super().close()
        if self._restored:
            self._restored.close()

    def _sparse_source_bytes(self, index: int) -> int:
        return sum(map(self._original.stripe_bytes, range(len(self._original.groups)))) // len(self.groups)

    def _gather(self, group: RowGroup, job: WriteJob, workers: WorkerSets) -> TaskRef | None:
        original = self._original
        restored = self._restored = self._restored or RestoredStripes(original, self.audit_within)
        heights = tuple(len(stripe.rows) for stripe in original.groups)
        needed = (
            range(len(heights)) if self.view.transposed else [i for i, _ in overlaps(heights, group.rows)]
        )
        if lost := [i for i in needed if original.groups[i].lost or restored.groups[i].lost]:
            group.lost, group.shortage = True, restored.groups[lost[0]].shortage
            return None
        restored.request(needed)
        keys = [[stripe.blocks.get(0, "")] for stripe in restored.groups]
        homes = {keys[i][0]: home for i in needed if (home := restored.home(i, workers))}
        if len(homes) < len(needed):
            return None
        return self._assemble(group.rows, job, ChunkGrid(keys, (heights, original.view.shape[1:])), homes)
