"""An encoded or replicated data set: its blocks, the races that read them, and what is reported of them."""

from __future__ import annotations

from collections import Counter

from dask.typing import Key

from dask_ccam._clock import monotonic
from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.scheduler.condition import Condition, DatasetStatus, domain_views, judge
from dask_ccam._resident.scheduler.encoding import DerivedEncoding, Encoding
from dask_ccam._resident.scheduler.jobs import DatasetContext
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace, ReadRace, ReduceRace, ResidentRace
from dask_ccam._resident.scheduler.replicas import Replicas
from dask_ccam._resident.scheduler.rows import RowBlocks, RowGroup
from dask_ccam._resident.spec import (
    CodedSpec,
    DataLost,
    EncodingView,
    ProductRequest,
    ReadRequest,
    ReplicatedSpec,
)


class RowDataset:
    """What one call of `encode` or `replicate` keeps on the workers."""

    def __init__(
        self, context: DatasetContext, spec: CodedSpec | ReplicatedSpec, client: str, patience: float
    ) -> None:
        self.context, self.spec, self.client, self.patience = context, spec, client, patience
        self.redundancy = spec.redundancy
        self.original = (
            Encoding.original(context, spec) if isinstance(spec, CodedSpec) else Replicas(context, spec)
        )
        self._derived: dict[EncodingView, DerivedEncoding] = {}
        self._was_leased = False

    @property
    def block_sets(self) -> list[RowBlocks]:
        return [self.original, *self._derived.values()]

    def is_abandoned(self) -> bool:
        """The client wants a key of the data set's name for as long as it can still use the data."""
        leased = self.context.store.is_wanted(self.context.name)
        self._was_leased |= leased
        return self._was_leased and not leased

    def lease_ended(self) -> None:
        """Stop waiting for a lease that the client left too early to take."""
        self._was_leased = True

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        for blocks in self.block_sets:
            blocks.advance(workers, settled)

    def close(self) -> None:
        for blocks in self.block_sets:
            blocks.close()
        self.context.store.release_all(self.context.owner)

    def race(self, key: Key, task: MarkedTask, name: str, workers: WorkerSets, plain: bool) -> ResidentRace:
        request, original = task.arguments[1], self.original
        race: ResidentRace
        if isinstance(original, Replicas):
            race, needed = ReduceRace(original, key, task, name, workers), range(len(original.groups))
        elif isinstance(request, ReadRequest):
            needed = range(request.stripe, request.stripe + 1)
            race = ReadRace(original, key, task, name, workers)
        else:
            assert isinstance(request, ProductRequest)
            needed = request.stripes
            encoding, x = self._encoding(original, request.view), task.arguments[2]
            # A refused decode needs the plain pieces, wherever they are.
            speeds = (
                None if plain or encoding.refusals.is_paused(monotonic()) else self.context.store.speeds()
            )
            race = ProductRace(encoding, key, task.mark, name, request, x, workers, speeds)
            if speeds is None:
                race.insist_on_plain()
        if any(race.stored.groups[i].lost for i in needed):
            if isinstance(race.stored, DerivedEncoding):
                self._derived.pop(race.stored.view).close()  # a later product may try again
            if shortage := next((g.shortage for g in race.stored.groups if g.lost and g.shortage), None):
                raise MemoryError(shortage)
            raise DataLost(self._describe_loss())
        return race

    def _encoding(self, original: Encoding, view: EncodingView) -> Encoding:
        if view == original.view:
            return original
        if view not in self._derived:
            self._derived[view] = DerivedEncoding(original, view)
            self.context.wake()
        return self._derived[view]

    def _describe_loss(self) -> str:
        lost = [group for group in self.original.groups if group.lost]
        if not lost:
            return f"{self.context.name} could not be transposed or cast; see the workers' logs"
        more = f" and {len(lost) - 5} more" * (len(lost) > 5)
        return (
            f"{self.context.name} has lost {', '.join(map(self._describe_group, lost[:5]))}{more}. "
            f"It was kept with redundancy={self.redundancy}, and Dask could not recompute its source."
        )

    def _describe_group(self, group: RowGroup) -> str:
        rows = f"rows {group.rows.start} to {group.rows.stop - 1}"
        if (code := group.code) is None:
            return f"{rows} (never placed)"
        return f"{rows} ({len(self.original.holders(group))} of {code.n} blocks left, {code.k} needed)"

    def _bytes_by_worker(self) -> Counter[str]:
        store, found = self.context.store, Counter[str]()
        for blocks in self.block_sets:
            for key in blocks.keys():  # noqa: SIM118
                found.update(dict.fromkeys(store.holders(key), store.nbytes(key)))
        return found

    def condition(self, workers: WorkerSets) -> Condition:
        original = self.original
        groups = [group for blocks in self.block_sets for group in blocks.groups]
        placed = [b for b in self.block_sets if b is original or all(group.code for group in b.groups)]
        state = ""
        if any(group.lost for group in original.groups):
            state = "lost"
        elif any(group.code and not original.is_whole(group) for group in original.groups):
            state = "recomputing"
        elif not all(group.code for group in groups):
            state = "encoding"
        spares = [min(blocks.spare(view) for blocks in placed) for view in domain_views(workers)]
        return judge(spares, self.redundancy, workers, any(group.job for group in groups), state)

    def row(self, workers: WorkerSets) -> ResidentRow:
        original = self.original
        if isinstance(original, Replicas):
            kind, shape, n = "replicated", original.spec.shape, sum(map(len, original.teams))
        else:
            widths = (group.code.n for group in original.groups if group.code)
            kind, shape, n = "coded", original.view.shape, max(widths, default=self.spec.width)
        row = ResidentRow(
            name=self.context.name,
            kind=kind,
            shape=list(shape),
            k=max(1, n - self.redundancy),
            n=n,
            nbytes=self._bytes_by_worker().total(),
            spare=0,
            state="",
        )
        return self.condition(workers).fill(row, self.redundancy, workers)

    def status(self, workers: WorkerSets) -> DatasetStatus:
        groups, source = self.original.groups, self.original.source
        lost = [group for group in groups if group.lost]
        return DatasetStatus(
            row=self.row(workers),
            attached=source is not None and source.attach() and not self.is_abandoned() and self._was_leased,
            placed=sum(group.code is not None for group in groups),
            total=len(groups),
            bytes_by_worker=dict(self._bytes_by_worker()),
            encodings=[f"{'transposed ' * view.transposed}{view.dtype}" for view in self._derived],
            loss=self._describe_loss() if lost else "",
            error=next((group.error for group in lost if group.error), None),
        )
