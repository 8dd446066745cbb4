"""How Dask nests tasks in fused ones and in containers."""

from __future__ import annotations

from dask._task_spec import Dict, NestedContainer, Task, _identity_cast
from dask._task_spec import _execute_subgraph as execute_subgraph

__all__ = ["Dict", "execute_subgraph", "is_container"]

PRIVATE_NAMES = (
    "dask._task_spec:Dict",
    "dask._task_spec:NestedContainer",
    "dask._task_spec:_execute_subgraph",
    "dask._task_spec:_identity_cast",
)


def is_container(task: Task) -> bool:
    """Whether it only gathers its arguments in a list, tuple, set or dict."""
    return task.func is NestedContainer.to_container or task.func is _identity_cast
