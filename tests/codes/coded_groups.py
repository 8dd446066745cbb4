"""Coded groups built by hand and run without a scheduler, and the promise that their results must keep."""

from itertools import pairwise

import numpy as np

from dask_ccam._codes import InaccurateDecode
from dask_ccam._codes.guard import BOUND
from dask_ccam._compat.task_spec import List, TaskRef
from dask_ccam._kernels import panel_product
from dask_ccam._products.coding.group import group_from_tasks
from dask_ccam._products.coding.race import CodedRace
from dask_ccam._products.marks import ProductMark, ProductTask, ProductTerms


def spans(sizes):
    return [slice(start, stop) for start, stop in pairwise(np.cumsum([0, *sizes]))]


class Rig:
    """The product a @ b as one group. `data` holds its chunks, its plain blocks and what has been run."""

    def __init__(
        self, a, b, heights, widths, inner=None, *, code="rkrp", redundancy=2, dtype=None, panel=1, flip=""
    ):
        self.dtype = dtype = np.dtype(dtype or np.result_type(a.dtype, b.dtype))
        inner = inner or [a.shape[-1]]
        self.places = [(rows, columns) for rows in spans(heights) for columns in spans(widths)]
        self.data = {}
        for k, depth in enumerate(spans(inner)):
            for r, rows in enumerate(spans(heights)):
                self.data["a", r, k] = a[..., rows, depth] if a.ndim > 2 else a[rows, depth]
            for c, columns in enumerate(spans(widths)):
                self.data["b", c, k] = b[..., depth, columns] if b.ndim > 2 else b[depth, columns]

        terms = ProductTerms("token", dtype, True, code, redundancy, "", (len(heights), len(widths)))
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

        def panels(r, c):
            lefts, rights = ([(side, i, k) for k in range(len(inner))] for side, i in (("a", r), ("b", c)))
            with np.errstate(all="ignore"):
                self.data["c", r, c] = panel_product(
                    [self.data[key] for key in lefts], [self.data[key] for key in rights], dtype
                )
            shape = (*stack, heights[r], widths[c])
            for k in range(0, len(inner), panel):
                flops = 2.0 * np.prod(shape) * sum(inner[k : k + panel])
                mark = ProductMark(terms, "panel", (r, c), shape, flops, False, k, "a" in flip, "b" in flip)
                operands = (List(*map(TaskRef, keys[k : k + panel])) for keys in (lefts, rights))
                yield ProductTask.of(("panel", r, c, k), mark, panel_product, *operands, dtype)

        rows, columns = range(len(heights)), range(len(widths))
        targets = [[("c", r, c) for c in columns] for r in rows]
        self.group = group_from_tasks(terms, targets, [[list(panels(r, c)) for c in columns] for r in rows])
        self.data.update({key: chunk.T for key, chunk in self.data.items() if key[0] in flip})
        self.race = CodedRace(self.group, redundancy, "0f")

    def get(self, key):
        if key not in self.data:
            self.data[key] = self.run(self.race.tasks()[key])
        return self.data[key]

    def run(self, task):
        return task({key: self.get(key) for key in task.dependencies})

    def plain(self, target):
        return self.data[self.race.targets[target]]

    def decode(self, target, lost):
        arrived = [block for block in range(len(self.race.blocks)) if block not in lost]
        return self.run(self.race.decode("decoded", target, arrived))

    def try_decode(self, target, lost):
        try:
            return self.decode(target, lost)
        except InaccurateDecode:
            return None


def worst_error(result, a, b):
    """The largest error of a row or column in eps of that line of |a| |b|, over NumPy's finite entries."""
    wide = np.clongdouble if result.dtype.kind == "c" else np.longdouble
    with np.errstate(all="ignore"):
        a, b = a.astype(wide), b.astype(wide)
        error, size = abs(result - a @ b), abs(a) @ abs(b)
        finite = np.isfinite(size)
        error, size = np.where(finite, error, 0), np.where(finite, size, 0)
        worst = 0.0
        for axis in (-1, -2):
            errors, sizes = np.sqrt((error**2).sum(axis)), np.sqrt((size**2).sum(axis))
            worst = np.max(np.where(errors == 0, 0, errors / sizes), initial=worst)
    return float(worst / np.finfo(result.dtype).eps)


def assert_within_bound(result, a, b):
    assert worst_error(result, a, b) <= BOUND
