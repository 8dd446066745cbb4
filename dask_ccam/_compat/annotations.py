"""Carry `ccam_rescue=False` through Dask's optimisers, which drop the annotations of arrays and bags.

Just before a graph is optimised, the function of each annotated task is put in a `functools.partial`
that bears the annotation as an attribute. That runs and pickles where dask_ccam is not installed.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from dask._expr import HLGExpr
from dask._task_spec import Task, convert_legacy_task
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from dask_ccam._compat.patches import Patches, ProcessPatches
from dask_ccam._compat.task_internals import is_container

PRIVATE_NAMES = (
    "dask._expr:HLGExpr.from_collection(collection, ...)",
    "dask._task_spec:Task._token",
    "dask._task_spec:convert_legacy_task(key, task, all_keys, ...)",
    "dask.array.optimization:optimize_blockwise(graph, ...)",
    "dask.bag.core:convert_legacy_graph(dsk, ...)",
    "dask.blockwise:Blockwise._dict",
)

ANNOTATION = "ccam_rescue"


def is_exempt(func: object) -> bool:
    """Whether this is the function of a task that was annotated with `ccam_rescue=False`."""
    return type(func) is functools.partial and getattr(func, ANNOTATION, True) is False


def _exempt_task(task: Any) -> Any:
    if not isinstance(task, Task) or is_container(task) or is_exempt(task.func):
        return task
    task = copy.copy(task)
    task.func, task._token = functools.partial(task.func), None
    setattr(task.func, ANNOTATION, False)
    return task


def _exempt_layer(layer: Layer, graph: HighLevelGraph) -> Layer:
    rescue = (layer.annotations or {})[ANNOTATION]
    if isinstance(layer, Blockwise) and not callable(rescue):
        layer = copy.copy(layer)
        layer.task = _exempt_task(layer.task)
        vars(layer).pop("_cached_dict", None)
        return layer
    keys = graph.get_all_external_keys()
    tasks = dict(layer)
    for key, task in tasks.items():
        if not callable(rescue) or not rescue(key):
            tasks[key] = _exempt_task(convert_legacy_task(key, task, keys))
    return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)


def _exempt_graph(graph: Any) -> Any:
    if not isinstance(graph, HighLevelGraph):
        return graph
    changed = {
        name: _exempt_layer(layer, graph)
        for name, layer in graph.layers.items()
        if layer.annotations and (callable(rescue := layer.annotations.get(ANNOTATION, True)) or not rescue)
    }
    return HighLevelGraph({**graph.layers, **changed}, graph.dependencies) if changed else graph


def _exempting(first_step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda graph, *args, **kwargs: first_step(_exempt_graph(graph), *args, **kwargs)


@ProcessPatches
def kept_annotation(patches: Patches) -> None:
    """Make the annotation survive, also on collections that exist already. Other graphs pass untouched."""
    import dask.array.optimization as arrays
    import dask.bag.core as bags

    from_collection = HLGExpr.from_collection

    def exempt_collection(*args: Any, **kwargs: Any) -> HLGExpr:
        expr = from_collection(*args, **kwargs)
        graph = _exempt_graph(expr.hlg)
        return expr if graph is expr.hlg else HLGExpr(graph, *expr.operands[1:])

    # What is computed or persisted may be optimised on the scheduler, so it is changed before it leaves.
    patches.set(HLGExpr, "from_collection", staticmethod(exempt_collection))
    # `to_delayed` calls the optimisers directly.
    patches.set(arrays, "optimize_blockwise", _exempting(arrays.optimize_blockwise))
    patches.set(bags, "convert_legacy_graph", _exempting(bags.convert_legacy_graph))
