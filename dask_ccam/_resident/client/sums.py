"""Add up the results of many tasks, a few at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, List, TaskRef

_FAN_IN = 16


def sum_tree(
    terms: Sequence[Key], result: Key, prefix: tuple, add: Callable[[Key, List], GraphNode]
) -> dict[Key, GraphNode]:
    """The tasks up to `result`. `add(key, terms)` makes each, and the inner keys start with `prefix`."""
    tasks: dict[Key, GraphNode] = {}
    while result not in tasks:
        groups = [terms[first : first + _FAN_IN] for first in range(0, len(terms), _FAN_IN)]
        terms = [(*prefix, len(tasks) + i) for i in range(len(groups))] if len(groups) > 1 else [result]
        tasks.update({key: add(key, List(*map(TaskRef, group))) for key, group in zip(terms, groups)})
    return tasks
