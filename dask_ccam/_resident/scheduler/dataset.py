"""One resident data set, in any code: how long it lives, and what is reported of it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.scheduler.blocks import BlockSet
from dask_ccam._resident.scheduler.condition import Condition
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.spec import DatasetSpec, DatasetStatus, EncodingView


class Dataset:
    """What one call of `encode`, `replicate` or `persist` keeps on the workers. `original` is its code."""

    def __init__(self, original: BlockSet, spec: DatasetSpec, client: str) -> None:
        self.original, self.context = original, original.context
        self.derived: dict[EncodingView, Encoding] = {}
        self._kind, self._shape = spec.kind, spec.shape
        self._client = client  # that is to lease it, if any
        self._was_leased = False
        self._told = "encoding"  # the state in the last event

    @property
    def block_sets(self) -> list[BlockSet]:
        return [self.original, *self.derived.values()]

    def is_abandoned(self) -> bool:
        leased = self.context.is_leased()
        self._was_leased |= leased
        return (self._was_leased and not leased) or (self.original.is_empty() and not self.original.groups)

    def client_removed(self, client: str) -> None:
        """Stop waiting for a lease that the client left too early to take."""
        self._was_leased |= client == self._client

    def close(self) -> None:
        for blocks in self.block_sets:
            blocks.close()
        self.context.store.release_all(self.context.owner)

    def news(self, workers: WorkerSets) -> str | None:
        """What to tell of a change of its state since the last call, if anything."""
        condition = self._condition(workers)
        message = condition.event(self.context.name, self._told)
        if condition.state != "encoding":
            self._told = condition.state
        return message

    def row(self, workers: WorkerSets) -> ResidentRow:
        condition, n = self._condition(workers), self.original.width()
        nbytes, size = self._bytes_by_worker().total(), self.context.store.nbytes
        keys = (key for blocks in self.block_sets for key in blocks.own_keys())
        once = sum(size(key) for key in keys if self.context.store.holders(key))
        row = ResidentRow(
            name=self.context.name,
            kind=self._kind,
            shape=list(self._shape),
            k=max(1, n - self.context.redundancy),
            n=n,
            nbytes=nbytes,
            data_bytes=min(once, sum(map(size, self.original.data_keys()))),
            copied_bytes=nbytes - once,
            job=self.context.job.id if self.context.job else 0,
            spare=condition.spare,
            spare_hosts=condition.spare_hosts,
            state=condition.state,
        )
        if note := condition.note(self.context.redundancy, workers):
            row["note"] = note
        return row

    def status(self, workers: WorkerSets) -> DatasetStatus:
        progress = self.original.progress()
        return DatasetStatus(
            row=self.row(workers),
            total=progress["total"],
            bytes_by_worker=dict(self._bytes_by_worker()),
            encodings=[f"{'transposed ' * view.transposed}{view.dtype}" for view in self.derived],
            loss=progress["loss"],
        )

    def _bytes_by_worker(self) -> Counter[str]:
        store, found = self.context.store, Counter[str]()
        for blocks in self.block_sets:
            for key in blocks.own_keys():
                found.update(dict.fromkeys(store.holders(key), store.nbytes(key)))
        return found

    def _condition(self, workers: WorkerSets) -> Condition:
        redundancy = self.context.redundancy
        ready = [blocks for blocks in self.derived.values() if all(group.coded for group in blocks.groups)]
        spare, spare_hosts = (
            min(blocks.spare(replace(workers, by_host=by_host)) for blocks in (self.original, *ready))
            for by_host in (False, True)
        )
        if phase := self.original.phase():
            state = phase
        elif len(ready) < len(self.derived):
            state = "encoding"
        elif (spare_hosts if workers.surviving(redundancy).by_host else spare) >= redundancy:
            state = "healthy"
        else:
            state = "repairing" if any(blocks.is_working() for blocks in self.block_sets) else "degraded"
        return Condition(state, max(0, spare), max(0, spare_hosts))
