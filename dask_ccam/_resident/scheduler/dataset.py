"""One resident data set: its encodings or replicas, and what is reported of them."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypedDict

from dask.typing import Key

from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.scheduler.encoding import DerivedEncoding, Encoding
from dask_ccam._resident.scheduler.holding import Holding, Unit
from dask_ccam._resident.scheduler.jobs import Site
from dask_ccam._resident.scheduler.layout import Workers
from dask_ccam._resident.scheduler.races import ProductRace, ReadRace, ReduceRace, ResidentRace
from dask_ccam._resident.scheduler.replicas import Replicas
from dask_ccam._resident.spec import CodedSpec, Product, Read, ReplicatedSpec, ResidentDataLost, View


class Status(TypedDict):
    row: ResidentRow
    attached: bool  # the scheduler holds the source, so the client need not
    placed: int  # stripes or partitions
    total: int
    bytes_by_worker: dict[str, int]
    encodings: list[str]  # those made on demand
    loss: str
    error: dict[str, Any] | None  # what a task raised, if that is the cause of the loss


class Dataset:
    def __init__(self, site: Site, spec: CodedSpec | ReplicatedSpec, client: str, patience: float) -> None:
        self.site, self.spec, self.client, self.patience = site, spec, client, patience
        self.original = Encoding.original(site, spec) if isinstance(spec, CodedSpec) else Replicas(site, spec)
        self._derived: dict[View, DerivedEncoding] = {}
        self._was_leased = False

    @property
    def holdings(self) -> list[Holding]:
        return [self.original, *self._derived.values()]

    def is_abandoned(self) -> bool:
        """The client wants a key of the data set's name for as long as it can still use the data."""
        leased = self.site.store.is_wanted(self.site.name)
        self._was_leased |= leased
        return self._was_leased and not leased

    def lease_ended(self) -> None:
        """Stop waiting for a lease that the client left too early to take."""
        self._was_leased = True

    def advance(self, workers: Workers, quiet_seconds: float) -> None:
        for holding in self.holdings:
            holding.advance(workers, settled=quiet_seconds >= self.patience)

    def close(self) -> None:
        for holding in self.holdings:
            holding.close()
        self.site.store.release_all(self.site.owner)

    def race(self, key: Key, gate: MarkedTask, name: str, workers: Workers) -> ResidentRace:
        request, original = gate.arguments[1], self.original
        race: ResidentRace
        if isinstance(original, Replicas):
            race, needed = ReduceRace(original, key, gate, name, workers), range(len(original.units))
        elif isinstance(request, Read):
            race, needed = (
                ReadRace(original, key, gate, name, workers),
                range(request.stripe, request.stripe + 1),
            )
        else:
            assert isinstance(request, Product)
            race, needed = (
                ProductRace(self._encoding(original, request.view), key, gate, name, workers),
                request.stripes,
            )
        if any(race.holding.units[i].lost for i in needed):
            if isinstance(race.holding, DerivedEncoding):
                self._derived.pop(race.holding.view).close()  # a later product may try again
            raise ResidentDataLost(self._describe_loss())
        return race

    def _encoding(self, original: Encoding, view: View) -> Encoding:
        if view == original.view:
            return original
        if view not in self._derived:
            self._derived[view] = DerivedEncoding(original, view)
            self.site.wake()
        return self._derived[view]

    def _describe_loss(self) -> str:
        lost = [unit for unit in self.original.units if unit.lost]
        if not lost:
            return f"{self.site.name} could not be transposed or cast; see the workers' logs"
        listed = ", ".join(map(self._describe_unit, lost[:5])) + (
            f" and {len(lost) - 5} more" * (len(lost) > 5)
        )
        return (
            f"{self.site.name} has lost {listed}. It survives losing {self.spec.redundancy} workers at a "
            "time, and Dask could not recompute the data that it was made from."
        )

    def _describe_unit(self, unit: Unit) -> str:
        rows = f"rows {unit.rows.start} to {unit.rows.stop - 1}"
        if unit.code is None:
            return f"{rows} (never placed)"
        return (
            f"{rows} ({len(self.original.holders(unit))} of {unit.code.n} blocks left, {unit.code.k} needed)"
        )

    def _bytes_by_worker(self) -> Counter[str]:
        store, found = self.site.store, Counter[str]()
        for holding in self.holdings:
            for key in holding.keys():  # noqa: SIM118
                found.update(dict.fromkeys(store.holders(key), store.nbytes(key)))
        return found

    def row(self, workers: Workers) -> ResidentRow:
        original, spec = self.original, self.spec
        units = [unit for holding in self.holdings for unit in holding.units]
        spare = min(h.spare(workers) for h in self.holdings if h is original or all(u.code for u in h.units))
        if any(unit.lost for unit in original.units):
            state = "lost"
        elif not all(unit.code for unit in units):
            state = "encoding"
        elif any(unit.job for unit in units):
            state = "repairing"
        else:
            state = "healthy" if spare >= spec.redundancy else "degraded"
        if isinstance(original, Replicas):
            kind, shape, n = "replicated", original.spec.shape, sum(map(len, original.teams))
        else:
            widths = (unit.code.n for unit in original.units if unit.code)
            kind, shape, n = "coded", original.view.shape, max(widths, default=spec.width)
        return ResidentRow(
            name=self.site.name,
            kind=kind,
            shape=list(shape),
            k=max(1, n - spec.redundancy),
            n=n,
            nbytes=self._bytes_by_worker().total(),
            spare=max(0, spare),
            state=state,
        )

    def status(self, workers: Workers) -> Status:
        units, source = self.original.units, self.original.source
        lost = [unit for unit in units if unit.lost]
        return Status(
            row=self.row(workers),
            attached=source is not None and source.attach() and not self.is_abandoned() and self._was_leased,
            placed=sum(unit.code is not None for unit in units),
            total=len(units),
            bytes_by_worker=dict(self._bytes_by_worker()),
            encodings=[f"{'transposed ' * view.transposed}{view.dtype}" for view in self._derived],
            loss=self._describe_loss() if lost else "",
            error=next((unit.error for unit in lost if unit.error), None),
        )
