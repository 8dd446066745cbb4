"""Route the scheduler's events to the parts of the plugin that act on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from dask.typing import Key
from distributed.metrics import monotonic, time
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import HOLD, QUEUE, UNFINISHED, Placement, failure_from
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.streams import Streams
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Findings, Orders
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.placeholders import Gates
from dask_ccam._resident.scheduler.registry import Residents
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.observer import Observer, computing
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.routes import Routes
from dask_ccam._scheduler.rescue.versions import Versions
from dask_ccam._scheduler.tasks import Charge

RESIDENT_TICK = 0.2
REVIEW_SHARE = 0.1  # of the scheduler's time that reviewing a large job may take


class Director:
    def __init__(self, context: Context) -> None:
        self._c = c = context
        self.residents = Residents(c.side, c.profiles)
        self.routes = Routes(c)
        self._races = Races(c)
        self._observer = Observer(c, self._races)
        self._groups = Groups(c, self._races)
        self._gates = Gates(c, self._races, self.residents)
        self._streams = Streams(c)
        self._placer = Placer(c, self._races, self._streams)
        self._rescuer = Rescuer(c, self._races, self._gates, self._placer)
        self._versions = Versions(c, self._races, self._placer)
        self._postponed: set[TaskState] = set()  # held until a worker can take them
        self._findings: dict[Key, Findings] = {}  # of side tasks that await adoption
        self._deadly: set[str] = set()  # workers that died under a coded task
        self._victims: dict[str, list[TaskState]] = {}
        self._next_review = self._next_resident_tick = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._c.protection.charges or self.routes.gathered)

    # From inside the scheduler's transitions

    def admit(self, submitted: Iterable[TaskState]) -> None:
        c = self._c
        marked = c.protection.admit(ts for ts in submitted if ts.key not in c.side.tasks)
        self._streams.admit(marked)
        for ts, mark in marked:
            if ts.state in UNFINISHED:
                self._groups.waiting(ts, mark)
        if marked and not self.busy:
            c.fleet.review(busy=True)

    def place(self, ts: TaskState) -> Placement:
        c = self._c
        charge = c.protection.charges.get(ts)
        if charge is None:
            return None
        if ts.state == "queued":
            return self._placer.choose(ts, charge) if ts in self._streams.panels else None
        side, mark = c.side.tasks.get(ts.key), charge.mark
        if mark and mark.role == "gate":
            self._gates.request(ts)
            return HOLD
        if (side and side.pin) or self._races.holds(ts):
            return HOLD
        if mark and mark.role == "panel" and not side and self._groups.panel_ready(ts, mark):
            return HOLD
        home = c.scheduler.workers.get(side.home) if side and side.home else None
        if (mark and not c.fleet.ready) or (
            home in c.adapter.sidelined and c.profiles.state(home.address) == "unresponsive"
        ):
            self._postponed.add(ts)
            return HOLD
        if mark and charge.rescue and self._rescuer.awaits_input(ts):
            self._postponed.add(ts)
            return HOLD
        if self._can_wait(ts, charge) and c.adapter.must_wait_for_slot(ts):
            return QUEUE
        choice = self._placer.choose(ts, charge)
        if choice is None and mark and (eligible := c.adapter.eligible(ts)):
            c.defer(partial(self._refuse, ts, next(iter(eligible)).address))
            return HOLD
        return choice

    def _can_wait(self, ts: TaskState, charge: Charge) -> bool:
        return ts in self._streams.panels and not (
            charge.urgent or ts in self._placer.destinations or self._races.of(ts)
        )

    def _refuse(self, ts: TaskState, worker: str) -> None:
        """None of the workers that may run a task has the package."""
        post = self._c.fleet.posts.get(worker)
        if ts.state != "no-worker":
            return
        if post and post.error:
            self._c.adapter.fail_held(ts, failure_from(ImportError(self._c.fleet.complaint(worker))))
        else:
            self._postponed.add(ts)

    def brief(self, ts: TaskState) -> Orders | None:
        if ts not in self._c.protection.charges:
            return None
        orders, side = Orders(), self._c.side.tasks.get(ts.key)
        if witness := self._versions.to_witness(ts):
            orders["witness"] = witness
        if side and side.adopt_as:
            orders["adopt_as"] = side.adopt_as
        if orders.get("adopt_as", ts.key) in self._versions.known:
            orders["witness_result"] = True
        return orders

    def may_steal(self, ts: TaskState, thief: WorkerState) -> bool:
        return ts not in self._c.protection.charges or thief not in self._c.adapter.sidelined

    def transition(self, key: Key, start: str, finish: str, details: Mapping[str, Any]) -> None:
        if start == finish == "no-worker":
            return  # held again, which Dask reports too; acting on that could retry the task for ever
        c, span = self._c, None
        if start == "processing" and finish == "memory":
            span = computing(details.get("startstops", ()))
            if span and details["worker"] in c.profiles.workers:
                c.profiles.record_latency(details["worker"], span[1] - span[0])
        if not (c.protection.downstream or c.protection.charges or c.side.tasks):
            return
        ts, side = c.scheduler.tasks[key], c.side.tasks.get(key)
        if finish == "waiting":
            self._waiting(ts)
        elif charge := c.protection.charges.get(ts):
            self._advance(ts, charge, start, finish, span, details)
        if start == "memory":
            self._rescuer.receipts.pop(ts, None)
        if finish == "forgotten":
            # Task states are equal by key, so whatever kept this one would mistake a successor for it.
            c.protection.downstream.pop(ts, None)
            self._gates.open.pop(ts, None)
            self._groups.decided.discard(ts)
            self._placer.destinations.pop(ts, None)
            self._streams.panels.pop(ts, None)
            self._findings.pop(key, None)
        if side:
            c.side.transition(key, start, finish)
        if finish != "processing":
            self._races.transition(ts)
            if ts in self._rescuer.copies:
                c.defer(partial(self._rescuer.reconsider, ts))

    def _waiting(self, ts: TaskState) -> None:
        c = self._c
        c.protection.discharge(ts)
        self._placer.unbook(ts)
        if side := c.side.tasks.get(ts.key):
            c.protection.protect(ts, rescue=self._may_rescue(ts), urgent=side.adopt_as is not None)
            return
        c.protection.waiting(ts)
        if (charge := c.protection.charges.get(ts)) and charge.mark:
            self._groups.waiting(ts, charge.mark)

    def _may_rescue(self, side_task: TaskState) -> bool:
        heat = self._races.of(side_task)
        target = self._c.scheduler.tasks.get(heat.targets[0]) if heat else None
        return target is None or self._c.protection.downstream.get(target, True)

    def _advance(
        self,
        ts: TaskState,
        charge: Charge,
        start: str,
        finish: str,
        span: tuple[float, float] | None,
        details: Mapping[str, Any],
    ) -> None:
        c, side = self._c, self._c.side.tasks.get(ts.key)
        if worker := self._placer.unbook(ts):
            if span:
                worker = details["worker"]
                findings = (details.get("metadata") or {}).get(messages.NAME, {})
                self._observer.finished(ts, charge, worker, span)
                self._streams.finished(ts, worker)
                if side and side.adopt_as:
                    self._findings[ts.key] = findings
                else:
                    self._accept(ts.key, worker, findings)
            else:
                charge.hit |= self._rescuer.overtaken(ts)
                self._observer.interrupted(ts, charge, worker)
                if worker not in c.scheduler.workers:
                    self._victims.setdefault(worker, []).append(ts)
                    if side:
                        self._deadly.add(worker)
        if finish == "processing":
            self._placer.book(ts)
            if charge.mark or side:
                c.adapter.keep_from_thieves(ts)
        elif finish not in UNFINISHED:
            c.protection.discharge(ts)
            self._postponed.discard(ts)
            if charge.mark and not side:
                self._groups.finished(ts, charge.mark)

    def _accept(self, key: Key, worker: str, findings: Findings) -> None:
        self._c.history.totals.update(findings.get("counts", {}))
        self._versions.finished(key, worker, findings)
        if "receipt" in findings and (ts := self._c.scheduler.tasks[key]) in self._c.protection.downstream:
            self._rescuer.receipts[ts] = findings["receipt"]

    # From outside them

    def adopted(self, worker: str, source: Key, key: Key, stored: Mapping[str, Any] | None) -> None:
        c = self._c
        ws = c.scheduler.workers.get(worker)
        task, target = c.scheduler.tasks.get(source), c.scheduler.tasks.get(key)
        if ws is None or not c.side.adopted(ws, source, key, stored):
            return
        assert task and target
        self._groups.decided.discard(target)
        heat = self._races.of(target)
        if heat and heat.credit(task, key):
            self._versions.derived(key, heat.inputs)
        else:
            self._rescuer.credit(task, target)
        self._accept(key, worker, self._findings.pop(source, {}))
        self._retry_postponed()
        self.routes.review()

    def _retry_postponed(self) -> None:
        postponed, self._postponed = self._postponed, set()
        self._c.adapter.retry_held(postponed)

    def worker_added(self, ws: WorkerState) -> None:
        self._c.fleet.add(ws)
        self._c.defer(partial(self.residents.worker_added, ws.address))

    def worker_removed(self, address: str) -> None:
        c = self._c
        c.history.note(time(), address, "left the cluster")
        c.fleet.remove(address)
        c.adapter.sideline(frozenset(ws for ws in c.adapter.sidelined if ws.address != address))
        # The user's tasks are not to answer for a death that one of ours may have caused.
        victims = self._victims.pop(address, ())
        if address in self._deadly:
            self._deadly.discard(address)
            for ts in victims:
                if ts.key not in c.side.tasks:
                    c.adapter.acquit(ts)
        c.side.worker_removed(address)
        self.routes.disturb()
        self.residents.worker_removed(address)

    def tick(self) -> None:
        c, now = self._c, monotonic()
        before = c.adapter.sidelined
        c.fleet.review(self.busy)
        if now >= self._next_resident_tick:
            self._next_resident_tick = now + RESIDENT_TICK
            self.residents.tick()
        self._gates.tick()
        if not self.busy:
            self._rescuer.clear()
            self._versions.known.clear()
            self._races.review_all()
            c.adapter.retire_owner()
        elif now >= self._next_review or before != c.adapter.sidelined:
            self._review(bool(before or c.adapter.sidelined))
            self._next_review = now + (monotonic() - now) / REVIEW_SHARE

    def _review(self, troubled: bool) -> None:
        c = self._c
        c.adapter.excuse_held(ts for ts in list(c.scheduler.unrunnable) if self._held_on_purpose(ts))
        if troubled:
            self._races.review_all()
            c.adapter.redo(
                [ts for ts, charge in c.protection.charges.items() if charge.urgent and ts.state == "queued"]
            )
        self._rescuer.review(self.routes.gathered)
        self._retry_postponed()
        # A queued panel may have gone to the worker that has its inputs, and left the free slot open.
        c.adapter.fill_slots()
        self._placer.rebalance()
        self.routes.review()

    def _held_on_purpose(self, ts: TaskState) -> bool:
        return ts in self._c.protection.charges and bool(self._c.adapter.eligible(ts))

    def stand_down(self) -> None:
        """Leave the jobs that are running to Dask. Only gates stay, which nobody else can deliver."""
        c = self._c
        gates = [
            ts for ts, charge in c.protection.charges.items() if charge.mark and charge.mark.role == "gate"
        ]
        sides = [ts for ts in c.protection.charges if ts.key in c.side.tasks]
        c.protection.clear()
        self._placer.clear()
        self._groups.clear()
        self._streams.panels.clear()
        self._postponed.clear()
        self._versions.known.clear()
        self._rescuer.receipts.clear()
        c.protection.admit(gates)
        for ts in sides:
            c.protection.charges[ts] = Charge(None, rescue=False)
        try:
            self._races.clear()
            self._rescuer.clear()
        finally:
            c.adapter.retry_held(list(c.scheduler.unrunnable))

    def snapshot(self) -> Snapshot:
        result = self._c.history.snapshot(self._c.profiles, self._observer.running())
        result["residents"] = self.residents.rows()
        return result

    def leftovers(self) -> list[object]:
        """State that belongs to a job, of which there is none once all jobs are gone."""
        c = self._c
        return [
            *c.protection.charges, *c.protection.downstream, *c.side.tasks, *self._races, *self._gates.open,
            *self._groups.undecided, *self._groups.decided, *self._placer.leftovers(), *self._rescuer.copies,
            *self._versions.known, *self._postponed, *self._findings, *self._victims, *self.routes.gathered,
            *self._rescuer.receipts, *self._streams.panels, *self.residents.leftovers(),
        ]  # fmt: skip
