"""Products with a promoted matrix, on the scheduler.

The user's graph stays the plain product. Its tasks are held back while any k of n workers give its blocks
from the coded matrix, and run after all if that fails.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._compat.task_spec import DataNode, List, Task, TaskRef
from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.extension import ProductExtension
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import label
from dask_ccam._promotion.matrices import Promotion, Promotions
from dask_ccam._promotion.operands import OutputBlock, read_product
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.extension import ResidentExtension
from dask_ccam._resident.scheduler.races import ProductRace
from dask_ccam._resident.spec import EMBEDDED_BYTES, ProductRequest
from dask_ccam._resident.worker import join_operand
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import Note, TaskRecord, TrackedTasks

RUN_BYTES = 32 * 2**20  # of the result that one worker decodes at a time
MAX_RACES = 3  # for one run; then rescue has to do


@dataclass(eq=False)
class BlockRun:
    """Output blocks, one below the other, that are decoded together."""

    promotion: Promotion
    blocks: list[OutputBlock]
    starting: bool = True
    races: int = 0
    running: RunningRace | None = field(default=None, repr=False)


_RUN = Note[BlockRun]()


def _runs(blocks: Sequence[OutputBlock]) -> Iterator[list[OutputBlock]]:
    columns = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.rows.start):
        columns[tuple(block.operand)].append(block)
    for column in columns.values():
        count = max(1, RUN_BYTES // max(block.tree[-1][1].nbytes for block in column))
        yield from (column[first : first + count] for first in range(0, len(column), count))


@dataclass(eq=False)
class PromotionExtension(Extension):
    """Has matrices promoted, and races for the blocks of their later products."""

    promotions: Promotions
    groups: Groups
    tasks: TrackedTasks
    side: SideTasks
    races: Races
    costs: Costs
    defer: Defer

    def __post_init__(self) -> None:
        self._store = self.promotions.residents.store
        self._racing: dict[BlockRun, ProductRace] = {}

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        products = defaultdict(list)
        for ts, mark in marked:
            if isinstance(mark, ProductMark) and mark.terms.promotes and mark.final:
                products[mark.terms.token].append((ts, mark))
        for finals in products.values():
            if not (found := read_product(finals)):
                continue
            matrix, blocks = found
            if (promotion := self.promotions.by_matrix.get(matrix)) is None:
                self.defer(partial(self.promotions.used, matrix, finals[0][1].terms))
            elif promotion.is_ready:
                for run in _runs(blocks):
                    self._take_over(BlockRun(promotion, run))

    def _take_over(self, run: BlockRun) -> None:
        for block in run.blocks:
            self.groups.exempt(*block.tree[-1])
            for ts, _ in block.tree:
                self.tasks.record(ts).notes[_RUN] = run
        self.defer(partial(self._start, run))

    def _start(self, run: BlockRun) -> None:
        run.starting = False
        if not self._race_for(run):
            self.races.adapter.retry_held(ts for block in run.blocks for ts, _ in block.tree)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if (run := record.notes.get(_RUN)) and run.starting else None

    def _race_for(self, run: BlockRun) -> bool:
        """Start a race for the blocks that are still owed, if one can succeed. True if one is running."""
        if run.running and run.running.row["running"]:
            return True
        owed = [block for block in run.blocks if self.side.wanted_by_user(block.target)]
        encoding, workers = run.promotion.encoding, self._store.workers()
        if not owed or run.races >= MAX_RACES or encoding.refusals.is_paused(monotonic()):
            return False
        if (x := self._operand(owed[0])) is None:
            return False
        first, (top, bottom), view = (
            owed[0].tree[-1][1],
            (owed[0].rows.start, owed[-1].rows.stop),
            encoding.view,
        )
        stripes = range(top // view.stripe_height, -(-bottom // view.stripe_height))
        request = ProductRequest(
            view, stripes, first.terms.dtype, owed[0].flip, [block.rows for block in owed]
        )
        shape = bottom - top, first.shape[not owed[0].flip]
        mark = Mark(first.terms, first.role, first.block, shape, 2.0 * view.shape[1] * math.prod(shape))
        name, speeds = self.side.new_name(), self._store.speeds()
        race = ProductRace(encoding, owed[0].target.key, mark, name, request, x, workers, speeds)
        if not race.can_finish(workers.responsive):
            return False
        race.targets = [block.target.key for block in owed]
        members = {ts: block.target.key for block in owed for ts, _ in block.tree}
        refused = partial(self._refused, run)
        self.races.start(race, label(first.terms), members, partial(self._retry, run), refused, joint=True)
        run.races, run.running, self._racing[run] = run.races + 1, self.races.of(owed[0].target), race
        return True

    def _operand(self, block: OutputBlock) -> Any:
        """The other operand, or a task that gives it. None if it cannot be had."""
        chunks = [ts for key in block.operand if (ts := self._store.scheduler.tasks.get(key))]
        values = [ts.run_spec.value for ts in chunks if isinstance(ts.run_spec, DataNode)]
        literal = len(values) == len(block.operand) and all(type(value) is np.ndarray for value in values)
        if literal and sum(value.nbytes for value in values) <= EMBEDDED_BYTES:
            return join_operand(values, block.operand_transposed)
        at_hand = (
            ts.who_has or ts.state in UNFINISHED or self.costs.redo_seconds(ts) is not None for ts in chunks
        )
        if len(chunks) < len(block.operand) or not all(at_hand):
            return None
        return Task(None, join_operand, List(*map(TaskRef, block.operand)), block.operand_transposed)

    def _refused(self, run: BlockRun, key: Key) -> None:
        run.promotion.encoding.refusals.note(monotonic())
        run.races = MAX_RACES
        if run.running:
            self.races.stop(run.running)

    def _retry(self, run: BlockRun, running: RunningRace) -> None:
        """The blocks' own tasks start, and a new race runs beside them."""
        self.races.stop(running)
        if not running.failure:
            self._race_for(run)

    def rescue(self, ts: TaskState) -> bool:
        """A stranded chunk need not be made again for readers that have a race."""
        record = self.tasks.records.get(ts)
        if record and _RUN in record.notes:
            return self._race_for(record.notes[_RUN])
        if not (self._racing and ts.who_has and ts.waiters):
            return False
        return all(self.tasks.record(waiter).notes.get(_RUN) in self._racing for waiter in ts.waiters)

    def tick(self) -> None:
        self.promotions.review()
        for run, race in list(self._racing.items()):
            workers, running = self._store.workers(), run.running
            if not (running and running.row["running"]):
                del self._racing[run]
                continue
            if race.call_spares_if_late(workers, self.costs):
                running.widen()
            if not race.can_finish(workers.responsive):
                self._retry(run, running)

    def describe(self, snapshot: Snapshot) -> None:
        self.promotions.describe(snapshot["residents"])

    def stand_down(self) -> None:
        self._racing.clear()

    def clear(self) -> None:
        self._racing.clear()
        self.promotions.clear()

    def leftovers(self) -> list[object]:
        return [*self._racing, *self.promotions.by_matrix]


def extension(plugin: StragglerPlugin) -> Extension:
    promotions = Promotions(plugin.extension(ResidentExtension).residents, plugin.side, plugin.history)
    groups = plugin.extension(ProductExtension).groups
    return PromotionExtension(
        promotions, groups, plugin.tasks, plugin.side, plugin.races, plugin.costs, plugin.defer
    )
