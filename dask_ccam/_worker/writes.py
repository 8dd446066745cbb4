"""Let a fused task say when it is through with the user's code and about to write."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dask_ccam._compat.task_internals import execute_subgraph
from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._effects.identity import classify


def _after(announce: Callable[[], None], write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    announce()
    return write(*args, **kwargs)


def announcing(node: Any, announce: Callable[[], None]) -> Any:
    """The same task, but for a call before each of its writes. It is `node` itself if there is none."""
    if not isinstance(node, Task):
        return node
    func, args = node.func, [announcing(argument, announce) for argument in node.args]
    kwargs = {name: announcing(argument, announce) for name, argument in node.kwargs.items()}
    if func is execute_subgraph:
        steps = {key: announcing(step, announce) for key, step in args[0].items()}
        args[0] = args[0] if all(steps[key] is step for key, step in args[0].items()) else steps
    elif _writes_by_itself(node):
        func = partial(_after, announce, func)
    pairs = zip((func, *args, *kwargs.values()), (node.func, *node.args, *node.kwargs.values()))
    return node if all(new is old for new, old in pairs) else Task(node.key, func, *args, **kwargs)


def _writes_by_itself(node: Task) -> bool:
    def shallow(argument: Any) -> Any:
        return TaskRef("argument") if type(argument) is Task else argument

    kwargs = {name: shallow(argument) for name, argument in node.kwargs.items()}
    return classify(Task(node.key, node.func, *map(shallow, node.args), **kwargs)).verdict == "restartable"
