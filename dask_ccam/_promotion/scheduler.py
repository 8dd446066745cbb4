"""Products with a promoted matrix, on the scheduler.

The user's graph stays the plain product, which is the least work while its chunks' holders keep up. A block
whose holder does not is raced for: any k of n workers give it from their coded blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key
from distributed.metrics import monotonic
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._compat.task_spec import List, Task, TaskRef
from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.extension import ProductExtension
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import label
from dask_ccam._promotion import policy
from dask_ccam._promotion.matrices import Promotion, Promotions
from dask_ccam._promotion.operands import OutputBlock, read_product
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.extension import ResidentExtension
from dask_ccam._resident.scheduler.races import ProductRace
from dask_ccam._resident.scheduler.shares import is_late
from dask_ccam._resident.spec import ProductRequest
from dask_ccam._resident.worker import join_operand
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks

_STEP = "promoted-step"  # a record's note: its step and its block


@dataclass(eq=False)
class Step:
    """One product with a promoted matrix."""

    promotion: Promotion
    blocks: list[OutputBlock]
    started: float | None = None  # its first plain task
    half_done: float | None = None  # the seconds that half of those took
    starting: set[OutputBlock] = field(default_factory=set)
    races: dict[OutputBlock, ProductRace] = field(default_factory=dict)  # each block gets one at most


@dataclass(eq=False)
class PromotionExtension(Extension):
    """Has matrices promoted, and races for the blocks of their products that are or will be late."""

    promotions: Promotions
    groups: Groups
    tasks: TrackedTasks
    side: SideTasks
    races: Races
    costs: Costs
    defer: Defer

    def __post_init__(self) -> None:
        self._store = self.promotions.residents.store
        self._steps: set[Step] = set()

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        products = defaultdict(list)
        for ts, mark in marked:
            if isinstance(mark, ProductMark) and mark.terms.promotes and mark.final:
                products[mark.terms.token].append((ts, mark))
        for finals in products.values():
            if found := read_product(finals):
                matrix, blocks = found
                self.defer(partial(self.promotions.used, matrix, finals[0][1].terms.code))
                if (promotion := self.promotions.by_matrix.get(matrix)) and promotion.is_ready:
                    self._begin(Step(promotion, blocks))

    def _begin(self, step: Step) -> None:
        self._steps.add(step)
        speeds, work = self._store.speeds(), {}
        for block in step.blocks:
            self.groups.exempt(*block.tree[-1])
            for ts, _ in block.tree:
                self.tasks.record(ts).notes[_STEP] = step, block
            work[block] = [
                (self._holder(key, speeds), self.costs.mark_seconds(mark) / len(keys))
                for _, mark, keys in block.panels()
                for key in keys
            ]
        step.starting.update(policy.blocks_to_decode(work, speeds))
        if step.starting:
            self.defer(partial(self._start_chosen, step))

    def _holder(self, key: Key, speeds: dict[str, float]) -> str:
        return max(self._store.holders(key), key=lambda worker: speeds.get(worker, 0.0), default="")

    def _start_chosen(self, step: Step) -> None:
        chosen, step.starting = step.starting, set()
        for block in chosen:
            self._race_for(step, block)
        self.races.adapter.retry_held(ts for block in chosen for ts, _ in block.tree)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if (found := record.notes.get(_STEP)) is None:
            return None
        step, block = found
        step.started = step.started or monotonic()
        return HOLD if block in step.starting else None

    def _race_for(self, step: Step, block: OutputBlock) -> bool:
        """Start the block's race, unless it has had one or none can succeed. True if it is running."""
        target, mark = block.tree[-1]
        if block in step.races or self.races.of(target):
            return bool(self.races.of(target))
        encoding, workers = step.promotion.encoding, self._store.workers()
        operand = [self._store.scheduler.tasks.get(key) for key in block.operand]
        if (
            not self.side.wanted_by_user(target)
            or encoding.refusals.is_paused(monotonic())
            or not all(ts and self._can_be_had(ts) for ts in operand)
        ):
            return False
        height = encoding.view.stripe_height
        stripes = range(block.rows.start // height, -(-block.rows.stop // height))
        request = ProductRequest(encoding.view, stripes, mark.terms.dtype, block.flip, block.rows)
        x = Task(None, join_operand, List(*map(TaskRef, block.operand)), block.operand_transposed)
        whole = Mark(
            mark.terms, mark.role, mark.block, mark.shape, sum(m.flops for _, m, _ in block.panels())
        )
        race = ProductRace(encoding, target.key, whole, self.side.new_name(), request, x, workers)
        if not race.can_finish(workers.responsive):
            return False
        step.races[block] = race
        self._steps.add(step)
        members = {ts: target.key for ts, _ in block.tree}
        refused = partial(self._refused, step, block)
        self.races.start(race, f"{label(mark.terms)} {list(mark.block)}", members, self.races.stop, refused)
        return True

    def _can_be_had(self, ts: TaskState) -> bool:
        """A chunk of the operand is released once its plain readers are done."""
        return bool(ts.who_has) or ts.state in UNFINISHED or self.costs.redo_seconds(ts) is not None

    def _refused(self, step: Step, block: OutputBlock, key: Key) -> None:
        step.promotion.encoding.refusals.note(monotonic())
        if running := self.races.of(block.target):
            self.races.stop(running)

    def rescue(self, ts: TaskState) -> bool:
        """A stranded chunk need not be made again for readers that have a race."""
        record = self.tasks.records.get(ts)
        if record and _STEP in record.notes:
            return self._race_for(*record.notes[_STEP])
        if not self._steps or not ts.who_has:
            return False
        readers = [self.tasks.record(waiter).notes.get(_STEP) for waiter in ts.waiters or ()]
        return bool(readers) and all(
            found and ts.key not in found[1].operand and self._race_for(*found) for found in readers
        )

    def tick(self) -> None:
        self.promotions.review()
        for step in list(self._steps):
            if owed := [block for block in step.blocks if self.side.wanted_by_user(block.target)]:
                self._review(step, owed)
            else:
                self._steps.discard(step)

    def _review(self, step: Step, owed: list[OutputBlock]) -> None:
        responsive, late = self._store.workers().responsive, self._is_late(step)
        for block in owed:
            if block not in step.races:
                if late or any(not self._store.holders(key) for *_, keys in block.panels() for key in keys):
                    self._race_for(step, block)
            elif (running := self.races.of(block.target)) and not step.races[block].can_finish(responsive):
                self.races.stop(running)  # rescue has to do it

    def _is_late(self, step: Step) -> bool:
        if step.started is None:
            return False
        plain = [ts for block in step.blocks if block not in step.races for ts, _, _ in block.panels()]
        elapsed = monotonic() - step.started
        if step.half_done is None and 2 * sum(ts.state not in UNFINISHED for ts in plain) >= len(plain):
            step.half_done = elapsed
        # With several tasks for each thread, the second half takes as long as the first.
        waves = 2 if len(plain) > self._store.scheduler.total_nthreads else 1
        return step.half_done is not None and is_late(elapsed, waves * step.half_done, 0.0)

    def describe(self, snapshot: Snapshot) -> None:
        self.promotions.describe(snapshot["residents"])

    def stand_down(self) -> None:
        self._steps.clear()

    def clear(self) -> None:
        self._steps.clear()
        self.promotions.clear()

    def leftovers(self) -> list[object]:
        return [*self._steps, *self.promotions.by_matrix]


def extension(plugin: StragglerPlugin) -> Extension:
    promotions = Promotions(plugin.extension(ResidentExtension).residents, plugin.side, plugin.history)
    groups = plugin.extension(ProductExtension).groups
    return PromotionExtension(
        promotions, groups, plugin.tasks, plugin.side, plugin.races, plugin.costs, plugin.defer
    )
