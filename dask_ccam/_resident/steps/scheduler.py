"""Tell clients where the blocks are, pass on what they cannot send themselves, and record their steps."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from dask_ccam._clock import monotonic, time
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.scheduler.rows import RowBlocks
from dask_ccam._resident.spec import EncodingView
from dask_ccam._resident.steps import messages
from dask_ccam._resident.steps.messages import Diary, Route
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.durations import Work
from dask_ccam._scheduler.part import Part

_WORKER = "dask_ccam._resident.steps.worker"


@dataclass(eq=False)
class StepRoutes(Part, Extension):
    """It takes no part in a step, so a scheduler that is busy slows none."""

    residents: ResidentRegistry

    worker_modules = (_WORKER,)
    worker_handlers = MappingProxyType(
        {messages.SHARE: f"{_WORKER}:do_share", messages.CANCEL: f"{_WORKER}:cancel"}
    )

    def __post_init__(self) -> None:
        self.handlers = {messages.ROUTE: self.boundary.handler(self._answer), messages.RELAY: self._relay}

    async def _relay(self, worker: str, request: str, fields: dict[str, Any]) -> Any:
        try:
            return await self.adapter.ask(worker, request, **fields)
        except OSError:
            return None

    def _answer(self, diaries: bytes, wanted: bytes | None = None) -> bytes:
        client, sent, by_job = pickle.loads(diaries)
        self.scheduler.idle_since = None  # or `idle-timeout` would close the cluster under a solver
        for (name, blocks), diary in by_job.items():
            self._record(self.history.job(name, client, blocks), diary, time() - sent)
        stored = self._stored(*pickle.loads(wanted)) if wanted else None
        return pickle.dumps(self._route(stored) if stored else None)

    def _stored(self, name: str, view: EncodingView | None) -> RowBlocks | None:
        if (dataset := self.residents.datasets.get(name)) is None:
            return None
        original = dataset.original
        assert isinstance(original, RowBlocks)
        is_derived = view and isinstance(original, Encoding) and view != original.view
        return dataset.derived.get(view) if view and is_derived else original

    def _route(self, stored: RowBlocks) -> Route | None:
        """None leaves a step to a graph, which waits for what is being made or tells of what is lost."""
        codes = {group.index: group.code for group in stored.groups if group.code and not group.lost}
        if len(codes) < len(stored.groups):
            return None
        store = self.residents.store
        held = [h for h in stored.locate(list(codes), store.workers()) if self.agents.is_hired(h.worker)]
        ids = {h.worker: self.scheduler.workers[h.worker].server_id for h in held}
        speeds = {worker: speed for worker, speed in store.speeds().items() if worker in ids}
        plain = isinstance(stored, Encoding) and stored.refusals.is_paused(monotonic())
        return Route(codes, {h: stored.ref(h.stripe, h.block) for h in held}, ids, speeds, plain)

    def _record(self, job: JobAccount, diary: Diary, shift: float) -> None:
        for row in diary.steps:
            row["started"], row["job"] = row["started"] + shift, job.id
            row["reached_k"] = row["reached_k"] and row["reached_k"] + shift
            self.history.groups.append(row)
            job.count("decoded_blocks", row["decoded"])
            job.progress.started = min(job.progress.started, row["started"])
            job.progress.add()
            job.progress.settle("memory", essential=True)
        for share in diary.shares:
            span = share.start + shift, share.stop + shift
            self.history.add_span(job, share.worker, share.name, share.kind, *span)
            job.count("parity_blocks", int(share.kind == "parity"))
            if share.blocks and share.worker in self.profiles.workers:
                seconds = share.stop - share.start
                self.profiles.record_latency(share.worker, seconds)
                work = Work(share.like, share.blocks, share.counted)
                self.profiles.record_work(monotonic(), share.worker, work, seconds)
        for name, view in diary.refusals:
            job.count("refused_decodes")
            if isinstance(encoding := self._stored(name, view), Encoding):
                encoding.refusals.note(monotonic())
