"""The graph layer of a map."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.tokenize import tokenize

from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._polynomial import worker
from dask_ccam._polynomial.marks import MapMark, MapTask, MapTerms
from dask_ccam._polynomial.plan import (
    GroupCode,
    choose_code,
    form_groups,
    largest_group,
    task_bytes,
    why_unmixable,
)
from dask_ccam._polynomial.race import races_of
from dask_ccam._products.client.lazy_layer import LazyLayer, Tasks, needed
from dask_ccam._products.client.plan import GROUP_BYTES, Settings
from dask_ccam._products.client.product import Block, Operand, known_lengths
from dask_ccam._protocol.summary import Summary, json_shape


class MapLayer(LazyLayer):
    """The blocks of `plain`, which is Dask's own map of `func` over the row blocks of `source`."""

    def __init__(
        self, func: Callable[[Any], Any], source: Operand, plain: Array, degree: int, settings: Settings
    ) -> None:
        token = tokenize(plain.name, degree, repr(settings))
        super().__init__(f"ccam-map-{token}", plain.numblocks)
        self.func, self.source, self.settings, self.shape = func, source, settings, plain.shape
        self.lengths = tuple(map(known_lengths, plain.chunks))
        self.redundancy = 0 if settings.redundancy == "auto" else settings.redundancy
        unmixable = why_unmixable(source.kind, source.shape, source.dtype, plain.dtype)
        dtypes = source.dtype, plain.dtype
        self.terms = MapTerms(
            token,
            plain.dtype,
            settings.rescue,
            degree,
            0 if settings.lost else self.redundancy,  # under lose_blocks the graph holds the races
            plain.dtype if unmixable else min(dtypes, key=lambda dtype: np.finfo(dtype).bits),
            unmixable,
            arrival=settings.arrival,
        )
        self.heights, *others = map(known_lengths, source.chunks)
        self.row_size = math.prod(length for (length,) in others)
        self.block_bytes = max(self.heights) * self.row_size * source.dtype.itemsize
        self.result_bytes = math.prod(map(max, self.lengths)) * plain.dtype.itemsize
        limit = settings.task_bytes or GROUP_BYTES
        most = largest_group(self.redundancy, self.terms, self.block_bytes, self.result_bytes, limit)
        self.groups = form_groups(self.heights, most)
        self.group_of = {index: number for number, group in enumerate(self.groups) for index in group}

    def codes(self) -> Counter[GroupCode]:
        """How many groups have each code."""
        sizes = Counter(map(len, self.groups))
        return Counter({choose_code(k, self.redundancy, self.terms): count for k, count in sizes.items()})

    def reading(self, names: Mapping[str, str]) -> MapLayer:
        layer = copy.copy(self)
        layer.source = self.source.renamed(names)
        layer.terms = replace(self.terms, token=tokenize(self.terms.token, layer.source.name))
        layer.name = f"ccam-map-{layer.terms.token}"
        return layer

    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        indices = list(map(sum, blocks))  # only one axis has several blocks
        if not self.settings.lost:
            return {**self._plain_tasks(indices)}
        tasks: Tasks = {}
        for number in dict.fromkeys(self.group_of[index] for index in indices):
            tasks.update(plain := self._plain_tasks(self.groups[number]))
            code = choose_code(len(plain), self.redundancy, self.terms)
            for race in races_of(plain, code, f"{self.terms.token[:24]}{number:08x}"):
                tasks.update(race.tasks_without(self.settings.lost))
        return needed(tasks, (self.key(self._block(index)) for index in indices))

    def _block(self, index: int) -> Block:
        return tuple(index if count > 1 else 0 for count in self.grid)

    def _plain_tasks(self, indices: Iterable[int]) -> dict[Any, MapTask]:
        tasks = {}
        for index in indices:
            key = self.key(block := self._block(index))
            shape = tuple(axis[i] for axis, i in zip(self.lengths, block))
            size = float(self.heights[index] * self.row_size)
            mark = MapMark(self.terms, "map", block, shape, size, final=True, group=self.group_of[index])
            source = TaskRef((self.source.name, index, *(0,) * (self.source.ndim - 1)))
            tasks[key] = MapTask.of(key, mark, worker.evaluate, self.func, source)
        return tasks

    def ccam_summary(self) -> Summary:
        summary = Summary(
            self.name,
            json_shape(self.shape),
            str(self.terms.dtype),
            f"the redundancy is {self.settings.redundancy}",
            rewritten=True,
            rescue=self.terms.rescue,
            kind="map",
        )
        if self.settings.redundancy == "auto":
            return replace(summary, reason="coding a map adds much work, so it takes an explicit redundancy")
        if not self.redundancy:
            return summary
        codes = self.codes()
        usual = max(codes, key=lambda code: (code.k * codes[code], code.k))
        tasks = sum(code.n * count for code, count in codes.items())
        return replace(
            summary,
            reason=usual.reason,
            coded=True,
            code="lagrange" if usual.lagrange else "replication",
            redundancy=self.redundancy,
            k=usual.k,
            n=usual.n,
            groups=len(self.groups),
            losses_tolerated=self.redundancy,
            extra_work=tasks / len(self.heights) - 1,
            task_memory_bytes=max(task_bytes(code, self.block_bytes, self.result_bytes) for code in codes),
            details={f"groups of {code.k}": code.reason for code in codes if code != usual},
        )
