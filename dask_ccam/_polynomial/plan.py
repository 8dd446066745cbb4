"""Which blocks are coded together, and how. These are pure functions."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_ccam._codes.lagrange import LagrangeCode, tolerance
from dask_ccam._polynomial.marks import MapTerms
from dask_ccam._products.client.plan import MAX_GROUP_BLOCKS


@dataclass(frozen=True)
class GroupCode:
    """How a group of k blocks becomes n tasks, and why."""

    k: int
    n: int
    reason: str
    lagrange: LagrangeCode | None = None  # else task i is a copy of task i % k


def choose_code(k: int, redundancy: int, terms: MapTerms) -> GroupCode:
    """Whichever of Lagrange coding and replication needs fewer tasks, if it is accurate."""
    code, copies = _lagrange(k, terms.degree, redundancy), k * (1 + redundancy)
    if terms.unmixable:
        return GroupCode(k, copies, f"replication, as {terms.unmixable}")
    if code.n >= copies:
        return GroupCode(k, copies, f"replication takes {copies} tasks, and Lagrange coding {code.n}")
    if code.amplification * np.finfo(terms.precision).eps > tolerance(terms.precision):
        return GroupCode(k, copies, f"replication, as Lagrange coding is too inaccurate in {terms.precision}")
    return GroupCode(k, code.n, f"Lagrange coding takes {code.n} tasks, and replication {copies}", code)


_lagrange = functools.lru_cache(maxsize=256)(LagrangeCode)  # each works out its amplification once


def why_unmixable(kind: str, shape: Sequence[float], source: np.dtype, result: np.dtype) -> str:
    if kind != "numpy":
        return f"{kind} chunks cannot be mixed"
    if any(map(math.isnan, shape)):
        return "the chunk sizes are unknown"
    inexact = next((dtype for dtype in (source, result) if dtype.char not in "fdgFDG"), None)
    return "" if inexact is None else f"{inexact} cannot be interpolated"


def largest_group(redundancy: int, terms: MapTerms, block_bytes: int, result_bytes: int, limit: int) -> int:
    """The most blocks for which a mixture with its inputs, and a decode with its own, fit in `limit`."""
    for k in range(MAX_GROUP_BLOCKS, 1, -1):
        if task_bytes(choose_code(k, redundancy, terms), block_bytes, result_bytes) <= limit:
            return k
    return 1


def task_bytes(code: GroupCode, block_bytes: int, result_bytes: int) -> int:
    if code.lagrange is None:
        return 2 * block_bytes + result_bytes
    return max((code.k + 1) * block_bytes + result_bytes, (code.lagrange.needed + 1) * result_bytes)


def form_groups(heights: Sequence[int], most: int) -> list[list[int]]:
    """Even groups of blocks of one height. Padding a shorter block would change, say, its mean."""
    alike = defaultdict(list)
    for block, height in enumerate(heights):
        alike[height].append(block)
    groups = []
    for blocks in alike.values():
        count = math.ceil(len(blocks) / most)
        bounds = [len(blocks) * index // count for index in range(count + 1)]
        groups += [blocks[start:stop] for start, stop in itertools.pairwise(bounds)]
    return groups
