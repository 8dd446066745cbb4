"""Have idle workers do the last rows of a panel that is running late.

The panel's own worker fetches those rows and finishes the block. If they do not come it does them itself,
so nothing depends on a helper.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._kernels import STRIPS
from dask_ccam._products.marks import ProductMark, ProductTask, find_product_task
from dask_ccam._products.scheduler.shares import Volunteer, shares
from dask_ccam._products.worker import multiply_strips
from dask_ccam._protocol import messages
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import TaskRecord


@dataclass(slots=True)
class SharedPanel:
    """The help that one attempt at a panel gets."""

    kept: int = STRIPS  # the strips before this one are still its worker's
    helpers: list[Key] = field(default_factory=list)


@dataclass(eq=False)
class Sharing(Part, Extension):
    """Matches idle workers with running panels, while some worker is behind or has just been lost."""

    races: Races
    placer: Placer

    def __post_init__(self) -> None:
        self.shared: dict[TaskState, SharedPanel] = {}
        self._idle: set[WorkerState] = set()
        self._has_lost = False  # a worker, since the cluster last had no panel to do

    def worker_removed(self, address: str) -> None:
        self._has_lost = True

    def tick(self) -> None:
        self._has_lost &= bool(self.tasks.heavy)
        panels = self._panels() if self.tasks.heavy and (self._has_lost or not self.agents.alike) else []
        # A worker that has only just fallen idle may yet be given a whole task.
        before, self._idle = self._idle, set(self.placer.idle_workers() if panels else ())
        idle = self._idle & before
        panels = sorted(panels, key=lambda panel: sum(panel[2]), reverse=True)[: tuning.SHORTLIST]
        for served, (ts, owner, left) in enumerate(panels):
            if idle:
                idle -= self._share(ts, owner, left, idle, math.ceil(len(idle) / (len(panels) - served)))

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if start == "processing" and (panel := self.shared.pop(ts, None)):
            self.defer(partial(self.side.release, panel.helpers))

    def leftovers(self) -> list[object]:
        return [*self.shared]

    def stand_down(self) -> None:
        self._idle.clear()
        while self.shared:
            self.side.release(self.shared.popitem()[1].helpers)

    def _panels(self) -> list[tuple[TaskState, WorkerState, list[float]]]:
        """Those that may take help, with the seconds that their workers need for each strip they keep."""
        scheduler, sidelined, found = self.scheduler, self.adapter.sidelined, []
        upset = self._has_lost or sidelined or any(each.speed < 1 for each in self.profiles.workers.values())
        for address, agent in self.agents.states.items() if upset else ():
            ws, speed = scheduler.workers[address], self.profiles.workers[address].speed
            if ws in sidelined:
                continue
            for key, left in agent.statuses.items():
                if (ts := scheduler.tasks.get(key)) and ts.processing_on is ws and self._may_share(ts):
                    kept = self.shared[ts].kept if ts in self.shared else STRIPS
                    seconds = self.costs.seconds(ts) / STRIPS / speed
                    needed = [share * seconds for share in left[:kept]]
                    if any(needed) and not self.races.covers(ts, sum(needed) / 2):
                        found.append((ts, ws, needed))
        return found

    def _may_share(self, ts: TaskState) -> bool:
        record = self.tasks.active.get(ts)
        if not (record and record.rescue and isinstance(mark := record.mark, ProductMark) and mark.primary):
            return False
        return mark.terms.shares and all(map(self.adapter.available, ts.dependencies))

    def _share(
        self, ts: TaskState, owner: WorkerState, left: list[float], idle: set[WorkerState], most: int
    ) -> set[WorkerState]:
        """Returns the workers that it has put to work."""
        task = find_product_task(ts.run_spec)
        assert task
        seconds, delivery = self.costs.seconds(ts), task.mark.nbytes / self.costs.link(owner)
        able = sorted(idle.intersection(self.adapter.eligible(ts)) - {owner}, key=lambda ws: ws.address)
        volunteers = {
            ws: Volunteer(
                self.costs.transfer_seconds(ts, task.mark, ws),
                (seconds / self.profiles.workers[ws.address].speed + delivery) / STRIPS,
            )
            for ws in able[: tuning.SHORTLIST]
        }
        best = sorted(volunteers, key=lambda ws: volunteers[ws].delay + 2 * volunteers[ws].strip_seconds)[
            :most
        ]
        counts = dict(zip(best, shares(left, [volunteers[ws] for ws in best], seconds)))
        for ws, count in counts.items():
            if count:
                self._start(ts, task, owner, ws, count)
        return {ws for ws, count in counts.items() if count}

    def _start(
        self, ts: TaskState, task: ProductTask, owner: WorkerState, ws: WorkerState, count: int
    ) -> None:
        panel = self.shared.setdefault(ts, SharedPanel())
        strips, panel.kept = range(panel.kept - count, panel.kept), panel.kept - count
        key, mark = f"ccam-help-{self.side.new_name()}", task.mark
        shape = mark.shape[0] * count // STRIPS, mark.shape[1]
        part = ProductMark(mark.terms, "help", mark.block, shape, mark.flops * count / STRIPS)
        panel.helpers.append(key)

        def send_to_helper(helper: TaskState) -> None:
            self.tasks.record(helper).destination = ws

        self.adapter.send(owner.address, messages.TELL, key=ts.key, message=(key, list(strips)))
        self.side.submit(
            {key: ProductTask.of(key, part, multiply_strips, strips, *task.arguments)},
            [key],
            on_done=partial(self._deliver, ts),
            like=ts.key,
            prepare=send_to_helper,
        )
        name = self.profiles.workers[ws.address].name
        self.history.note(owner.address, f"gave {count}/{STRIPS} of {ts.key} to {name}", self.job_of(ts))

    def _deliver(self, ts: TaskState, key: Key, ok: bool) -> None:
        helper = self.scheduler.tasks.get(key)
        if not ok:
            self.side.release([key])
        elif ts.processing_on and helper and helper.state == "memory":
            self.adapter.copy_to(ts.processing_on, helper)
