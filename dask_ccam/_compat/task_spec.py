"""Dask's private task classes."""

from dask._task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef, convert_legacy_graph

__all__ = ["Alias", "DataNode", "GraphNode", "List", "Task", "TaskRef", "convert_legacy_graph"]

PRIVATE_NAMES = (
    "dask._task_spec:Task.block_fusion",
    "dask._task_spec:Task.substitute",
)


def unwrap_identity(spec: object) -> object:
    """The task that `dask.delayed` has wrapped in an identity, or else `spec` itself."""
    while type(spec) is Task and len(spec.args) == 1 and getattr(spec.func, "__name__", "") == "_identity":
        spec = spec.args[0]
    return spec
