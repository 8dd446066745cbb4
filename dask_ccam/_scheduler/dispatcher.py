"""Route the scheduler's events to the parts of the plugin that act on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.holds import Hold
from dask_ccam._compat.scheduler import (
    QUEUE,
    UNFINISHED,
    Placement,
    came_from_its_worker,
    failure_from,
    has_run,
)
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Findings, Orders
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.effects.repeats import Repeats
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.observer import Interval, Observer, computing
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import RACE, Races
from dask_ccam._scheduler.rescue.comebacks import Comebacks
from dask_ccam._scheduler.rescue.copies import Copies
from dask_ccam._scheduler.rescue.late import LateTasks
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.routes import Routes
from dask_ccam._scheduler.rescue.stacks import Stacks
from dask_ccam._scheduler.rescue.versions import Versions
from dask_ccam._scheduler.tasks import Submission, TaskAttempt, TaskRecord


@dataclass(eq=False)
class Dispatcher(Part):
    """Decides in what order the parts hear of an event. No part calls it."""

    races: Races
    placer: Placer
    observer: Observer
    copies: Copies
    rescuer: Rescuer
    late: LateTasks
    comebacks: Comebacks
    stacks: Stacks
    routes: Routes
    versions: Versions
    permits: Permits
    repeats: Repeats

    def __post_init__(self) -> None:
        self._next_review = 0.0
        # These run for every task, so extensions that do not care are left out.
        self._receiving, self._accounting, self._admitting = map(
            self._with, ("receive", "open_account", "admit")
        )
        self._placing, self._listening, self._weighing = map(self._with, ("place", "transition", "made"))
        self._releasing = self._with("last_client_leaves")

    def _with(self, hook: str) -> list[Extension]:
        return [e for e in self.extensions if getattr(type(e), hook) is not getattr(Extension, hook)]

    @property
    def busy(self) -> bool:
        return bool(self.tasks.active or self.routes.busy)

    # From inside the scheduler's transitions

    def admit(self, submitted: Sequence[TaskState], label: str, client: str = "") -> None:
        was_busy, submission = self.busy, Submission(client=client)
        for extension in self._receiving:
            extension.receive(submission, label)
        marked = self.tasks.admit(submitted, submission)
        for extension in self._accounting if client and (marked or submission.whole) else ():
            extension.open_account(submission, submitted)
        for extension in self._admitting:
            extension.admit(submitted, marked)
        self.agents.expects_marks |= bool(marked)
        if (marked or submission.whole) and not was_busy:
            self.agents.review(busy=True)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if ts.state == "queued":
            return self.placer.choose(ts, record) if record.queues else None
        side, race = record.side, record.notes.get(RACE)
        if side and ts.suspicious:  # it gets no second worker to kill
            self.defer(partial(self.adapter.give_up, ts))
            return Hold.DEADLY
        if side and side.pin:
            return Hold.PIN
        if race and self.races.holds(ts, record):
            return Hold.DECODE
        for extension in self._placing if record.followed else ():
            if (placement := extension.place(ts, record)) is not None:
                return placement
        original = self.repeats.original(ts, record)
        if self.repeats.is_barred(ts, record, original):
            self.defer(partial(self.repeats.abandon, ts))
            return Hold.BARRED
        if reason := self._reason_to_wait(ts, record):
            return reason
        repeats = (original and not self.hazards.is_library(original)) or (side and side.repeats)
        if repeats or record.instead or (side and side.identical) or self.versions.lent_to(ts):
            return self.placer.with_agent(ts, record) or Hold.AGENT
        can_queue = record.queues and not (record.urgent or record.destination or race)
        if can_queue and self.adapter.must_wait_for_slot(ts):
            return QUEUE
        choice = self.placer.choose(ts, record)
        if choice is None and record.mark and (eligible := self.adapter.eligible(ts)):
            self.defer(partial(self._refuse, ts, next(iter(eligible)).address))
            return Hold.AGENT
        return choice

    def _reason_to_wait(self, ts: TaskState, record: TaskRecord) -> Hold | None:
        home = self.scheduler.workers.get(record.side.home) if record.side and record.side.home else None
        if home and home in self.adapter.sidelined and self.profiles.state(home.address) == "unresponsive":
            return Hold.HOME
        if self.copies.running and self.copies.is_being_replaced(ts):
            return Hold.COPY
        if self.permits.must_wait(ts):
            return Hold.EARLIER
        if record.mark and not self.agents.ready:
            return Hold.AGENT
        return Hold.INPUT if record.mark and record.rescue and self.rescuer.awaits_input(ts) else None

    def _refuse(self, ts: TaskState, worker: str) -> None:
        """None of the workers that may run a task is able to."""
        if ts.state == "no-worker" and (agent := self.agents.states.get(worker)) and agent.error:
            self.adapter.fail_held(ts, failure_from(ImportError(self.agents.complaint(worker))))

    def brief(self, ts: TaskState, record: TaskRecord) -> Orders:
        orders = Orders()
        assert ts.processing_on and ts.run_id is not None
        if record.attempt:  # it has been stolen, which is no transition
            self.placer.unbook(ts, record.attempt.worker)
        worker = ts.processing_on.address
        record.attempt = attempt = TaskAttempt(worker, ts.run_id, monotonic(), self.agents.is_hired(worker))
        record.old_receipt = None
        self.placer.book(ts, record, attempt.worker)
        if original := self.repeats.original(ts, record):
            self.repeats.brief(record, original, orders)
        elif not record.side:
            self.permits.brief(ts, record, orders)
        self.versions.brief(ts, record, original, orders)
        attempt.checks = "lent" in orders
        if record.adopt_as:
            orders["adopt_as"] = record.adopt_as
            if original:
                orders["offer"] = True
        if record.side and record.side.parts:
            orders["parts"] = list(record.side.parts)
        return orders

    def transition(self, key: Key, start: str, finish: str, details: Mapping[str, Any]) -> None:
        if start == finish == "no-worker":
            return  # held again, which Dask reports too; acting on that could retry the task for ever
        if start == "no-worker":
            self.adapter.holds.discard(self.scheduler.tasks[key])
        span = None
        if start == "processing" and finish == "memory":
            span = computing(details.get("startstops", ()))
            if span and details["worker"] in self.profiles.workers:
                self.profiles.record_latency(details["worker"], span[1] - span[0])
        if not self.tasks.records:
            return
        ts = self.scheduler.tasks[key]
        record = self.tasks.records.get(ts)
        attempt = record.attempt if record and finish != "processing" else None
        if record and attempt and self.placer.unbook(ts, attempt.worker):
            if span:
                self._finished(ts, record, attempt.worker, span)
            else:
                self._interrupted(ts, record, attempt.worker, details.get("stimulus_id", ""))
        elif span:
            self._stranger_finished(ts, details["worker"])
        if finish == "waiting":
            self._waiting(ts, record)
            record = record or self.tasks.records.get(ts)
        if record is None:
            return
        if attempt:
            record.attempt = None
        if finish == "waiting" or (record.owed and finish != "processing") or record.side:
            self.observer.keep_account(ts, record, finish)
        if finish == "processing" and ts in self.tasks.active:
            self.placer.placed(ts, record)
        elif finish not in UNFINISHED:
            self.tasks.deactivate(ts)
        for extension in self._listening if record.followed else ():
            extension.transition(ts, record, start, finish)
        if start == "memory":
            record.old_receipt, record.receipt = record.lasting_receipt, None
        if record.side:
            self.side.transition(key, record, start, finish)
        if finish != "processing" and RACE in record.notes:
            self.races.transition(ts, record)
        if finish != "processing" and self.copies.running and ts in self.copies.running:
            self.defer(partial(self.copies.reconsider, ts))
        if finish == "forgotten":
            if self.versions.lent:
                self.versions.lent.discard(ts)
            self.tasks.forget(ts)

    def _waiting(self, ts: TaskState, record: TaskRecord | None) -> None:
        self.tasks.deactivate(ts)
        if record is None or record.side is None:
            self.tasks.waiting(ts, record)
            return
        target = self.scheduler.tasks.get(race.targets[0]) if (race := self.races.of(ts)) else None
        rescue = target is None or self.tasks.record(target).rescue
        self.tasks.activate(
            ts, record.submission, rescue, urgent=bool(record.adopt_as or record.side.repeats)
        )

    def _finished(self, ts: TaskState, record: TaskRecord, worker: str, span: Interval) -> None:
        # Left there, a receipt would outlive its result.
        findings = (ts.metadata or {}).pop(messages.NAME, {})
        if "confined" in findings:
            self.repeats.came_out_pure(ts, record)
        self.observer.finished(ts, record, worker, span, steered="steered" in findings)
        if record.side and record.side.adopt_as:
            record.side.findings = findings
            return
        self._accept(ts, record, findings)
        if record.side:
            return
        self.versions.made(ts, record, worker, findings.get("digest"))
        self.versions.read(ts, record.submission, ts.dependencies)
        if record.attempt and not record.attempt.watched:
            self.versions.catch_up(ts, worker)
        for extension in self._weighing:
            extension.made(ts, record, span[1] - span[0])

    def _interrupted(self, ts: TaskState, record: TaskRecord, worker: str, stimulus_id: str) -> None:
        self.permits.left_worker(ts, record, stimulus_id)
        if came_from_its_worker(stimulus_id):
            record.avoid |= {worker}
        record.hit |= self.copies.overtaken(ts)
        self.observer.interrupted(ts, record, worker)

    def _stranger_finished(self, ts: TaskState, worker: str) -> None:
        """One that the plugin does not look after."""
        self.versions.read(ts, None, ts.dependencies)
        if record := self.tasks.records.get(ts):
            record.version, record.seen_made = None, False
        if agent := self.agents.states.get(worker):
            agent.strangers.discard(ts.key)

    def _accept(self, ts: TaskState, record: TaskRecord, findings: Findings) -> None:
        for name, amount in findings.get("counts", {}).items():
            self.job_of(ts).count(name, amount)
        record.receipt = findings.get("receipt", record.receipt)

    def last_client_leaves(self, tasks: Sequence[TaskState], client: str) -> None:
        for extension in self._releasing:
            extension.last_client_leaves(tasks, client)

    # From outside them

    def adopted(
        self, worker: str, source: Key, filed: Iterable[tuple[Key, Mapping[str, Any] | None]]
    ) -> None:
        for key, stored in filed:
            self._adopt(worker, source, key, stored)
        self.adapter.retry_held(self.adapter.holds.polled())
        self.routes.review()

    def _adopt(self, worker: str, source: Key, key: Key, stored: Mapping[str, Any] | None) -> None:
        ws = self.scheduler.workers.get(worker)
        task, target = self.scheduler.tasks.get(source), self.scheduler.tasks.get(key)
        first = target is not None and not has_run(target)
        if ws is None or not self.side.adopted(ws, source, key, stored):
            return
        side = self.tasks.side(task)
        assert task and target and side
        if record := self.tasks.records.get(target):
            inputs, findings, race = target.dependencies, side.findings or {}, self.races.of(target)
            if race and race.credit(task, key):  # it has read the whole group, by way of parity
                inputs = {ts for key in race.inputs if (ts := self.scheduler.tasks.get(key))}
            else:
                self.copies.credit(task, target)
            self._accept(target, record, findings)
            record.seen_made |= first
            if not record.side:
                self.versions.adopted(target, findings.get("digest"), side.identical)
                self.versions.read(target, record.submission, inputs)
                for extension in () if side.identical else self._weighing:
                    extension.made(target, record, self.costs.seconds(target))

    def changed(self, worker: str, key: Key) -> None:
        if (ts := self.scheduler.tasks.get(key)) is None:
            return
        for discard in filter(None, [extension.input_changed(ts) for extension in self.extensions]):
            self.copies.clear()  # they start again, from results that are made afresh
            discard()
        self.versions.changed(ts)

    def spoiled(self, worker: str, key: Key, run_id: int, reason: str, final: bool, raised: bool) -> None:
        # A suspect's mishap says nothing of the task.
        trial = worker in self.comebacks.trials and self.comebacks.trials[worker].key == key
        if final or not trial:
            self.repeats.spoiled(worker, key, run_id, reason, final)
        if trial:
            self.comebacks.spoiled(worker, raised)

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        """Returns the tasks that its end is not held against."""
        spared = [ts for extension in self.extensions for ts in extension.worker_leaving(ws, expected)]
        if any(map(self.tasks.side, ws.processing)):  # one of ours may have caused it
            records = ((ts, self.tasks.active.get(ts)) for ts in ws.processing)
            spared += [
                ts for ts, record in records if record and not (record.side or record.submission.whole)
            ]
        return spared

    def worker_removed(self, address: str) -> None:
        self.history.note(address, "left the cluster", lasting=True)
        self.agents.remove(address)
        self.adapter.sideline(frozenset(ws for ws in self.adapter.sidelined if ws.address != address))
        self.permits.worker_removed(address)
        self.side.worker_removed(address)
        self.routes.worker_removed(address)

    def tick(self) -> None:
        now, before = monotonic(), self.adapter.sidelined
        self.agents.review(self.busy)
        self.versions.ask_for_digests()
        for extension in self.extensions:
            extension.tick()
        if not self.busy:
            self.rescuer.clear()
            self.comebacks.clear()
            self.races.review_all()
            self.adapter.retire_owner()
        elif now >= self._next_review or before != self.adapter.sidelined:
            self._review(bool(before or self.adapter.sidelined))
            self._next_review = now + (monotonic() - now) / tuning.REVIEW_SHARE

    def _review(self, troubled: bool) -> None:
        adapter, active = self.adapter, self.tasks.active
        adapter.excuse_held()
        if troubled:
            self.races.review_all()
            adapter.redo([ts for ts, record in active.items() if record.urgent and ts.state == "queued"])
        self.rescuer.review(self.routes.gathered)
        self.late.review()
        self.comebacks.review()
        self.stacks.review()
        self.adapter.retry_held(self.adapter.holds.polled())
        # A queued task may have gone to the worker that has its inputs, and left the free slot open.
        adapter.fill_slots()
        self.placer.rebalance()
        self.routes.review()

    def stand_down(self) -> None:
        """Leave the jobs that are running to Dask."""
        self.tasks.stand_down()
        self.versions.lent.clear()
        self.placer.clear()
        try:
            for extension in self.extensions:
                extension.stand_down()
            self.races.clear()
            self.rescuer.clear()
            self.comebacks.clear()
        finally:
            self.adapter.retry_all_held()

    def leftovers(self) -> list[object]:
        return [
            *self.tasks.records, *self.races, *self.placer.load, *self.copies.running,
            *self.adapter.holds.reasons, *self.versions.lent, *self.routes.gathered, *self.permits.earlier,
        ]  # fmt: skip
