"""Products with a promoted matrix, on the scheduler.

The user's graph stays the plain product. Its tasks are held back while any k of n workers give its blocks
from the coded matrix, and run after all if that fails.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._compat.task_spec import DataNode, List, Task, TaskRef
from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import label
from dask_ccam._promotion.matrices import THIN, Promotion, Promotions
from dask_ccam._promotion.operands import OutputBlock, read_product
from dask_ccam._protocol.marks import Mark
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.spec import ProductRequest
from dask_ccam._resident.worker import join_operand
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.delivery import Deliveries, Delivery
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.tasks import Note, TaskRecord


class BlockRun(Delivery[WorkerSets]):
    """Output blocks, one below the other, that are decoded together."""

    max_rounds, max_errors = 3, 1  # then rescue has to do
    has_fallback = True
    _race: ProductRace

    def __init__(self, promotion: Promotion, blocks: list[OutputBlock], races: Races, costs: Costs) -> None:
        members = {ts.key: block.target.key for block in blocks for ts, _ in block.tree}
        super().__init__(label(blocks[0].tree[-1][1].terms), members)
        self._encoding, self._blocks = promotion.encoding, {block.target.key: block for block in blocks}
        self._store, self._races, self._costs = promotion.encoding.context.store, races, costs
        self._was_refused = False

    def plan(self, owed: list[Key], name: str, workers: WorkerSets) -> ProductRace | None:
        encoding, blocks = self._encoding, [self._blocks[key] for key in owed]
        if self._was_refused or encoding.refusals.is_paused(monotonic()):
            return None
        if (x := self._operand(blocks[0])) is None:
            return None
        view, first, flip = encoding.view, blocks[0].tree[-1][1], blocks[0].flip
        top, bottom = blocks[0].rows.start, blocks[-1].rows.stop
        stripes = range(top // view.stripe_height, -(-bottom // view.stripe_height))
        request = ProductRequest(view, stripes, first.terms.dtype, flip, [block.rows for block in blocks])
        shape = bottom - top, first.shape[not flip]
        mark = Mark(first.terms, first.role, first.block, shape, 2.0 * view.shape[1] * math.prod(shape))
        race = self._race = ProductRace(
            encoding, owed[0], mark, name, request, x, workers, self._store.speeds()
        )
        race.targets, race.joint = owed, True
        return race if race.can_finish(workers.responsive) else None

    def _operand(self, block: OutputBlock) -> Any:
        """The other operand, or a task that gives it. None if it cannot be had."""
        chunks = [ts for key in block.operand if (ts := self._store.scheduler.tasks.get(key))]
        values = [ts.run_spec.value for ts in chunks if isinstance(ts.run_spec, DataNode)]
        literal = len(values) == len(block.operand) and all(type(value) is np.ndarray for value in values)
        if literal and sum(value.nbytes for value in values) <= tuning.EMBEDDED_BYTES:
            return join_operand(values, block.operand_transposed)
        at_hand = (
            ts.who_has or ts.state in UNFINISHED or self._costs.redo_seconds(ts) is not None for ts in chunks
        )
        if len(chunks) < len(block.operand) or not all(at_hand):
            return None
        return Task(None, join_operand, List(*map(TaskRef, block.operand)), block.operand_transposed)

    def review(self, running: RunningRace, workers: WorkerSets) -> bool:
        if self._race.call_spares_if_late(workers, self._costs):
            running.start_blocks()
        if self._race.can_finish(workers.responsive, running):
            return True
        self.rounds.append(running.failure)
        return False

    def refused(self) -> None:
        self._encoding.refusals.note(monotonic())
        self._was_refused = True
        if self.running:
            self._races.stop(self.running)


_RUN = Note[BlockRun]()


def _runs(blocks: Sequence[OutputBlock]) -> Iterator[list[OutputBlock]]:
    columns = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.rows.start):
        columns[tuple(block.operand)].append(block)
    for column in columns.values():
        count = max(1, tuning.DECODE_BYTES // max(block.tree[-1][1].nbytes for block in column))
        yield from (column[first : first + count] for first in range(0, len(column), count))


@dataclass(eq=False)
class PromotionExtension(Deliveries[WorkerSets, BlockRun]):
    """Has matrices promoted, and delivers the blocks of their later products."""

    promotions: Promotions
    groups: Groups

    def view(self) -> WorkerSets:
        return self.promotions.residents.store.workers()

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
                for ts, _ in (task for block in blocks for task in block.tree):
                    self.tasks.record(ts).notes[THIN] = True
                first, mark = finals[0]
                self.defer(partial(self.promotions.used, matrix, mark.terms, self.job_of(first)))
            elif promotion.is_ready:
                for run in _runs(blocks):
                    self._take_over(promotion, run)

    def _take_over(self, promotion: Promotion, blocks: list[OutputBlock]) -> None:
        run = BlockRun(promotion, blocks, self.races, self.costs)
        for block in blocks:
            self.groups.exempt(block.target)
            for ts, _ in block.tree:
                self.tasks.follow(ts).notes[_RUN] = run
        self.deliver(run)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        """Only the first race is waited for. The blocks' own tasks run beside any later one."""
        run = record.notes.get(_RUN)
        return HOLD if run and run.running is None and self.is_open(run) else None

    def rescue(self, ts: TaskState) -> bool:
        """A stranded chunk need not be made again for readers that have a race."""
        if run := self.tasks.peek(ts).notes.get(_RUN):
            if not run.is_racing:
                self.deliver_now(run, self.view())
            return run.is_racing
        if not (self.open and ts.who_has and ts.waiters):
            return False
        runs = (self.tasks.record(waiter).notes.get(_RUN) for waiter in ts.waiters)
        return all(run and run.is_racing for run in runs)

    def stand_down(self) -> None:
        self.open.clear()


def extension(plugin: StragglerPlugin) -> list[Extension]:
    promotions = Promotions(*plugin.basics, plugin.extension(ResidentRegistry))
    return [
        promotions,
        PromotionExtension(*plugin.basics, plugin.races, promotions, plugin.extension(Groups)),
    ]
