"""The one place that imports Dask's private task classes."""

from dask._task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef, convert_legacy_graph

__all__ = ["Alias", "DataNode", "GraphNode", "List", "Task", "TaskRef", "convert_legacy_graph"]
