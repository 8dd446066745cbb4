"""Form a product's blocks into groups as they start, and give each group its parities."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from dask.sizeof import sizeof
from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _codes
from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._products.coding.group import RUN_BYTES, group_from_tasks
from dask_ccam._products.coding.race import CodedRace
from dask_ccam._products.marks import ProductMark, ProductTask, ProductTerms, find_product_task
from dask_ccam._products.scheduler.grouping import rectangles
from dask_ccam._products.scheduler.redundancy import Choice, Situation, choose_redundancy, combine_rate
from dask_ccam._products.scheduler.rows import ProductRows, label
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.costs import recomputable
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.race.groups import CodedGroups
from dask_ccam._scheduler.tasks import TaskRecord


def _mark_of(ts: TaskState) -> ProductMark | None:
    task = find_product_task(ts.run_spec)
    return task.mark if task else None


def _specs(tasks: list[tuple[TaskState, ProductMark]]) -> list[ProductTask]:
    return [spec for ts, _ in tasks if (spec := find_product_task(ts.run_spec))]


def tree_of(final: TaskState, mark: ProductMark) -> list[tuple[TaskState, ProductMark]]:
    """A block's panels and sums, each after those that it adds, and along the inner axis."""
    if mark.role == "panel":
        return [(final, mark)]
    parts = [(dep, part) for dep in final.dependencies if (part := _mark_of(dep))]
    parts.sort(key=lambda part: part[1].inner)
    return [*(task for part in parts for task in tree_of(*part)), (final, mark)]


@dataclass(eq=False)
class Groups(CodedGroups):
    """Decides each group's parities when its first panel is ready, and starts its race."""

    straggler_rate: StragglerRate
    rows: ProductRows
    worker_modules = ("dask.array", "dask_ccam._products.coding.static", "dask_ccam._products.client.layer")

    def group_of(self, ts: TaskState, mark: Mark | None) -> Hashable | None:
        if not (isinstance(mark, ProductMark) and mark.final and mark.role in ("panel", "sum")):
            return None
        if mark.terms.redundancy == 0:
            return None
        (*stack, i, j), (rows, columns) = mark.block, mark.terms.group_shape
        return ts.group.name, *stack, i // rows, j // columns

    def place(self, panel: TaskState, record: TaskRecord) -> Placement:
        """Start a panel's group if it is the first, and hold the panel if it must wait for that."""
        ts, mark = panel, record.mark
        if not (self.undecided and isinstance(mark, ProductMark) and mark.primary) or record.side:
            return None
        while not mark.final:
            parents = ((dep, above) for dep in ts.dependents if (above := _mark_of(dep)))
            parent = next((pair for pair in parents if not self.tasks.side(pair[0])), None)
            if parent is None:
                return None
            ts, mark = parent
        # "auto" adds parity only where threads idle, and there the blocks spread without being told to.
        spreads = mark.terms.redundancy == "auto" and mark.terms.code == "rkrp"
        return HOLD if self.begin(ts, panel) and not spreads else None

    def tick(self) -> None:
        """A straggler has cost the cluster a thread. A parity's goes to a plain block that has none."""
        sidelined = self.adapter.sidelined
        if not sidelined or any(
            len(ws.processing) < ws.nthreads for ws in self.scheduler.running - sidelined
        ):
            return
        for running in self.races:
            if isinstance(running.race, CodedRace) and any(map(self._is_displaced, running.members)):
                inputs = filter(None, map(self.scheduler.tasks.get, running.inputs))
                if all(map(recomputable, inputs)):  # or a second fault would be waited for
                    running.give_way(len(sidelined))

    def _is_displaced(self, ts: TaskState) -> bool:
        record, ws = self.tasks.peek(ts), ts.processing_on
        if ws is None or record.side or not (record.rescue and record.mark and record.mark.primary):
            return False
        running, seconds = self.agents.running(ts), self.costs.seconds(ts)
        waits = ts.key not in running and len(running) >= ws.nthreads and seconds > tuning.STALL
        return waits and not self.races.covers(ts, seconds)

    def start(self, blocks: list[TaskState]) -> None:
        finals = {ts: mark for ts in blocks if isinstance(mark := self.tasks.record(ts).mark, ProductMark)}
        trees = {mark.block: tree_of(ts, mark) for ts, mark in finals.items()}
        terms = finals[blocks[0]].terms
        for rows in rectangles(trees, terms.group_shape):
            self._start_rectangle(terms, [[trees[block] for block in row] for row in rows])

    def _start_rectangle(
        self, terms: ProductTerms, trees: list[list[list[tuple[TaskState, ProductMark]]]]
    ) -> None:
        panels = [[[task for task in tree if task[1].role == "panel"] for tree in row] for row in trees]
        inputs = {dep for row in panels for block in row for ts, _ in block for dep in ts.dependencies}
        if any(dep.state != "memory" and dep.state not in UNFINISHED for dep in inputs):
            return  # part of the group is long done
        situation = self._situation(len(trees), len(trees[0]), panels[0][0], inputs)
        chunks = sum(len(spec.operand_keys()[0]) for spec in _specs(panels[0][0]))
        choice = self._choose(terms, situation, chunks)
        self.rows.choose(terms, choice.parities, choice.reason)
        if not choice.parities:
            return
        targets = [[tree[-1][0].key for tree in row] for row in trees]
        specs = [[_specs(block) for block in row] for row in panels]
        fetching = situation.input_bytes / (2 * chunks) / situation.bandwidth
        recipes = {dep.key: dep.run_spec for dep in inputs if dep.run_spec and self._is_cheap(dep, fetching)}
        group = group_from_tasks(terms, targets, specs)
        race = CodedRace(group, choice.parities, self.side.new_name(), recipes)
        members: dict[TaskState, Key] = {
            ts: tree[-1][0].key for row in trees for tree in row for ts, _ in tree
        }
        # Each coded task runs just after the plain ones on the same inputs, which can then be freed.
        plain = sorted(
            (task for row in panels for block in row for task in block),
            key=lambda task: task[0].priority or (),
        )
        last_on = {mark.inner: ts for ts, mark in plain}

        def rank(ts: TaskState) -> None:
            if (mark := _mark_of(ts)) and mark.inner in last_on:
                self.adapter.set_rank(ts, last_on[mark.inner])

        self.races.start(race, f"{label(terms)} {list(trees[0][0][-1][1].block)}", members, prepare=rank)

    def _is_cheap(self, chunk: TaskState, fetching: float) -> bool:
        """Whether a parity had better make the input itself, and so need nothing of the chunk's holder.

        Not if anything else uses it: that may overwrite its source.
        """
        if chunk.dependencies or chunk.who_wants or not all(map(_mark_of, chunk.dependents)):
            return False
        if chunk.worker_restrictions or chunk.host_restrictions or chunk.resource_restrictions:
            return False
        if (estimate := self.costs.estimate(chunk)) is None or estimate.usual > fetching:
            return False
        return sizeof(chunk.run_spec) <= tuning.SMALL_RECIPE and self.costs.is_reproducible(chunk)

    def _situation(
        self, rows: int, columns: int, panels: list[tuple[TaskState, ProductMark]], inputs: set[TaskState]
    ) -> Situation:
        mark = panels[0][1]
        flops = sum(part.flops for _, part in panels)
        workers = self.scheduler.running - self.adapter.sidelined
        foreign = sum(len(ws.processing) for ws in workers) - sum(
            ts in self.tasks.active for ws in workers for ts in ws.processing if len(ws.processing) < 100
        )
        seconds, now = sum(self.costs.mark_seconds(part) for _, part in panels), monotonic()
        return Situation(
            rows=rows,
            columns=columns,
            block_seconds=seconds,
            input_bytes=sum(part.input_bytes for _, part in panels),
            block_bytes=mark.nbytes,
            bandwidth=self.costs.bandwidth,
            threads=max(1, sum(ws.nthreads for ws in workers)),
            other_tasks=self.tasks.heavy + foreign,
            chance=self.straggler_rate.chance(now),
            recomputable=all(recomputable(dep) for dep in inputs if dep.state == "memory"),
            panels=len(panels),
            detection=self.profiles.patience,
            progress=self.straggler_rate.progress(now),
            combine_rate=combine_rate(flops / seconds, mark.terms.dtype),
        )

    def _choose(self, terms: ProductTerms, s: Situation, chunks: int) -> Choice:
        if self.agents.failed and len(self.agents.failed) == len(self.agents.states):
            return Choice(0, "no worker has taken the agent that decoding needs")
        if terms.redundancy != "auto":
            choice = Choice(terms.redundancy, "as requested")
        elif len(self.scheduler.running) < 2:
            return Choice(0, "there is only one worker")
        else:
            choice = choose_redundancy(s)
        if not choice.parities:
            return choice
        if refusal := _codes.refusal(terms.code, s.rows, s.columns, choice.parities, terms.dtype):
            return Choice(0, refusal)
        # A parity's task reads one chunk of every row and column at least, and mixes each side.
        encoding = max(RUN_BYTES, s.input_bytes / chunks * (1 + (s.rows + s.columns) / 2)) + s.block_bytes
        needed = max(encoding, (s.rows * s.columns + 1) * s.block_bytes)
        limit = min((ws.memory_limit for ws in self.scheduler.running if ws.memory_limit), default=math.inf)
        if needed > tuning.CODED_TASK * limit:
            return Choice(
                0, f"a coded task needs {needed / 1e6:.0f} MB, and a worker has {limit / 1e6:.0f} MB"
            )
        return choice
