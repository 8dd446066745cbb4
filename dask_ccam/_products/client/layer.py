"""The layer of one product: panels, the tree that sums them and, where asked for, the parities."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from dask.typing import Key
from dask.utils import key_split

from dask_ccam._compat.task_spec import GraphNode, List, Task, TaskRef
from dask_ccam._kernels.sum_tree import sum_tree
from dask_ccam._products import worker as chunk_functions
from dask_ccam._products.client.describe import describe_plan
from dask_ccam._products.client.lazy_layer import LazyLayer, Tasks, needed
from dask_ccam._products.client.plan import Plan, PlannedGroup
from dask_ccam._products.client.product import Block, Product
from dask_ccam._products.coding.group import Group, group_from_tasks
from dask_ccam._products.coding.race import CodedRace, refs
from dask_ccam._products.coding.static import static_tasks
from dask_ccam._products.marks import ProductMark, ProductTask, ProductTerms
from dask_ccam._protocol.summary import Summary

# A group's token starts with this much of its product's, and ends in the number of its first block.
_SHARED_DIGITS = 24


class ProductLayer(LazyLayer):
    """The blocks of one planned product."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.token = tokenize(plan.product, repr(plan.settings))
        # Kept, not derived on demand: unpickling the terms is what installs the plugin on a scheduler
        # that the client had not met when the array was built.
        self.terms = _terms(plan, self.token) if plan.settings.enabled else None
        super().__init__(f"ccam-product-{self.token}", plan.product.grid)

    def ccam_summary(self) -> Summary:
        return describe_plan(self.name, self.plan)

    def reading(self, names: Mapping[str, str]) -> ProductLayer:
        product = self.plan.product
        product = replace(product, left=product.left.renamed(names), right=product.right.renamed(names))
        return ProductLayer(replace(self.plan, product=product))

    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        builder = _BlockBuilder(self.plan, self.token)
        if self.plan.lost:
            return self._tasks_with_losses(builder, list(blocks))
        tasks: Tasks = {}
        for block in blocks:
            if self.plan.mirrored and block[0] > block[1]:
                key, block = self.key(block), block[::-1]
                tasks[key] = Task(key, chunk_functions.mirror, TaskRef(self.key(block)))
            if self.key(block) not in tasks:
                tasks.update(builder.tasks(block, self.key(block)))
        return tasks

    def all_tasks(self) -> Tasks:
        """Promised parities are listed for the user to see. Nothing depends on them, so no scheduler
        runs them; the plugin builds its own for the blocks that are really wanted."""
        tasks = super().all_tasks()
        redundancy = self.plan.redundancy
        if redundancy and redundancy != "auto" and not self.plan.lost:
            builder = _BlockBuilder(self.plan, self.token)
            for group in self.plan.groups():
                tasks.update(
                    CodedRace(self._coded(builder, group), redundancy, self._token_of(group)).tasks()
                )
        return tasks

    def inner_keys_among(self, keys: set[Key]) -> list[Key]:
        stem = self.token[:_SHARED_DIGITS]
        names: list[Any] = [key for key in keys if type(key) is tuple and key and type(key[0]) is str]
        return [key for key in names if stem in key[0] and key[0] != self.name]

    def _tasks_with_losses(self, builder: _BlockBuilder, blocks: list[Block]) -> Tasks:
        tasks: Tasks = {}
        for group in dict.fromkeys(map(self.plan.group_of, blocks)):
            for block in itertools.chain(*group.blocks):
                tasks.update(builder.tasks(block, self.key(block)))
            coded = self._coded(builder, group)
            tasks.update(
                static_tasks(coded, self.plan.settings.parities, self._token_of(group), self.plan.lost)
            )
        return needed(tasks, map(self.key, blocks))

    def _coded(self, builder: _BlockBuilder, group: PlannedGroup) -> Group:
        targets = [[self.key(block) for block in row] for row in group.blocks]
        panels = [[builder.panel_tasks(key[1:], key) for key in row] for row in targets]
        return group_from_tasks(builder.terms, targets, panels)

    def _token_of(self, group: PlannedGroup) -> str:
        corner = np.ravel_multi_index(group.blocks[0][0], self.grid)
        return f"{self.token[:_SHARED_DIGITS]}{corner:08x}"


def _is_promotable(product: Product) -> bool:
    operands = product.left, product.right
    plain = all(x.kind == "numpy" and x.dtype.kind in "biufc" and not x.has_unknown_chunks for x in operands)
    return plain and not product.symmetric and product.dtype.char not in "gG"


def _title(product: Product) -> str:
    sides = (product.left, product.transposed_left), (product.right, product.transposed_right)
    left, right = (key_split(x.name).removeprefix("ccam-") + ".T" * transposed for x, transposed in sides)
    shape = " x ".join("?" if math.isnan(size) else str(size) for size in map(sum, product.chunks))
    return f"{left} @ {right}, {shape}"


def _terms(plan: Plan, token: str) -> ProductTerms:
    # Under lose_blocks the graph holds the parities, and the plugin is not to add its own.
    redundancy, reason = (0, "its parities are in the graph") if plan.lost else (plan.redundancy, plan.reason)
    settings = plan.settings
    return ProductTerms(
        token,
        plan.product.dtype,
        settings.rescue,
        settings.code,
        redundancy,
        reason,
        plan.group_shape,
        settings.promotes and _is_promotable(plan.product),
        shares=settings.redundancy != 0,
        patience=settings.patience,
        title=_title(plan.product),
        arrival=settings.arrival,
    )


class _BlockBuilder:
    """Builds the plain tasks of a product, block by block."""

    def __init__(self, plan: Plan, token: str) -> None:
        self.plan = plan
        self.product = product = plan.product
        self.terms = _terms(plan, token)
        self.marks = plan.settings.enabled
        self.panels = plan.panels
        self.depths = [sum(product.depths[inner] for inner in panel) for panel in self.panels]
        # A row of blocks shares its lists of left chunks, and a column its right ones.
        self._operands: dict[tuple, list[List]] = {}

    def tasks(self, block: Block, key: Key) -> Tasks:
        """The panels in inner order, then the sums up to `key`."""
        product = self.product
        tasks: Tasks = {task.key: task for task in self.panel_tasks(block, key)}
        if len(tasks) == 1:
            return tasks
        shape, triangles = product.block_shape(block), self.plan.sums_triangles(block)
        for total, terms, first in sum_tree(list(tasks), key, (f"ccam-sum-{self.terms.token}", *block)):
            final, flops = total == key, float((len(terms) - 1) * math.prod(shape))
            tasks[total] = self._task(
                total,
                ProductMark(self.terms, "sum", block, shape, flops, final, self.panels[first][0]),
                chunk_functions.add_triangles if triangles else chunk_functions.add,
                refs(terms),
                product.partial_dtype,
                product.dtype if final else product.partial_dtype,
                *((shape[-1], final) if triangles else ()),
            )
        return tasks

    def panel_tasks(self, block: Block, key: Key) -> list[Any]:
        product = self.product
        shape = product.block_shape(block)
        final = len(self.panels) == 1
        triangles = self.plan.sums_triangles(block)
        transposed = product.transposed_left, product.transposed_right
        lefts = self._lists(product.left_key, block, ("left", *block[:-1]))
        rights = self._lists(product.right_key, block, ("right", *block[:-2], block[-1]))
        return [
            self._task(
                key if final else (f"ccam-panel-{self.terms.token}", *block, index),
                ProductMark(
                    self.terms,
                    "panel",
                    block,
                    shape,
                    2.0 * math.prod(shape) * depth,
                    final,
                    panel[0],
                    *transposed,
                ),
                chunk_functions.multiply_triangle if triangles else chunk_functions.multiply,
                lefts[index],
                rights[index],
                product.dtype,
                product.dtype if final else product.partial_dtype,
                transposed,
            )
            for index, (panel, depth) in enumerate(zip(self.panels, self.depths))
        ]

    def _lists(self, key_of: Callable[[Block, int], tuple], block: Block, line: tuple) -> list[List]:
        if line not in self._operands:
            self._operands[line] = [refs(key_of(block, inner) for inner in panel) for panel in self.panels]
        return self._operands[line]

    def _task(self, key: Key, mark: ProductMark, func: Callable[..., Any], *args: Any) -> GraphNode:
        return ProductTask.of(key, mark, func, *args) if self.marks else Task(key, func, *args)
