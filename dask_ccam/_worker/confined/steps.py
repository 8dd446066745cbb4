"""Take a fused task apart, so that a confined run can skip its write and be given a shuffle's output."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import toolz
from dask.typing import Key

from dask_ccam._compat.shuffle import is_unpacking
from dask_ccam._compat.task_internals import execute_subgraph
from dask_ccam._compat.task_spec import Alias, DataNode, Task, TaskRef
from dask_ccam._effects import libraries
from dask_ccam._effects.identity import classify
from dask_ccam._worker.confined.child import Spoiled

_LEFT_OUT = object()  # the result of a write that was not made


class Steps:
    """A task as a list of single calls, each after those whose results it takes."""

    def __init__(self, spec: Task, inputs: Mapping[Key, Any], trial: bool) -> None:
        """A `trial` goes only as far as the task's writes."""
        self._steps: list[Task] = []
        self._values: dict[Key, Any] = {("input", key): value for key, value in inputs.items()}
        self._in_collection = type(spec.key) is tuple
        self._last = self._flatten(spec, lambda key: TaskRef(("input", key)))
        self._identities = {step.key: classify(step) for step in self._steps}
        self._writes = {step.key for step in self._steps if trial and self._is_write(step)}

    def _flatten(self, node: Any, look_up: Callable[[Key], Any]) -> Any:
        if isinstance(node, TaskRef | Alias):
            return look_up(node.target if isinstance(node, Alias) else node.key)
        if not isinstance(node, Task):
            return node
        if node.func is execute_subgraph:
            graph, output, names, *arguments = node.args
            known = {name: self._flatten(argument, look_up) for name, argument in zip(names, arguments)}

            def inside(key: Key) -> Any:
                if key not in known:
                    known[key] = self._flatten(graph[key], inside)
                return known[key]

            return inside(output)
        args = [self._flatten(argument, look_up) for argument in node.args]
        kwargs = {name: self._flatten(argument, look_up) for name, argument in node.kwargs.items()}
        key: Key = ("step", len(self._steps)) if self._in_collection else f"step-{len(self._steps)}"
        self._steps.append(Task(key, node.func, *args, **kwargs))
        return TaskRef(key)

    def _is_write(self, step: Task) -> bool:
        identity = self._identities[step.key]
        return identity.verdict == "restartable" or (identity.shuffles and not is_unpacking(step.func))

    def unpack(self) -> None:
        """Read the task's share of a shuffle. That takes the worker's event loop, which a fork lacks."""
        for step in self._steps:
            if is_unpacking(step.func):
                if not step.dependencies <= self._values.keys():
                    raise Spoiled("it cannot be parted from its shuffle")
                self._values[step.key] = step(self._values)

    def __call__(self) -> Any:
        values = self._values
        for step in self._steps:
            identity = self._identities[step.key]
            if step.key in values:
                continue
            if any(values[key] is _LEFT_OUT for key in step.dependencies):
                if identity.unknown:
                    raise Spoiled(f"it calls {identity.unknown} after a write")
                values[step.key] = _LEFT_OUT
            elif step.key in self._writes:
                _approach(step, values, identity.declared)
                values[step.key] = _LEFT_OUT
            else:
                values[step.key] = step(values)
        return None if self._writes else Task(None, toolz.identity, self._last)(values)


def _approach(write: Task, values: Mapping[Key, Any], declared: bool) -> None:
    """Call all of the user's code that a write would, and spoil the run if that cannot be done without it."""
    func = write.func
    if name_file := getattr(func, "name_function", None):  # of `to_parquet`
        name_file(Task(None, toolz.identity, write.args[1])(values)[0] + func.i_offset)  # type: ignore[attr-defined]
        func = copy.copy(func)
        func.name_function = None  # type: ignore[attr-defined]
    if inside := classify(Task(write.key, func, *write.args, **write.kwargs)).unknown:
        raise Spoiled(f"it calls {inside} in the middle of a write")
    for argument in (*write.args, *write.kwargs.values()):
        if not isinstance(argument, TaskRef | DataNode):
            continue
        value = Task(None, toolz.identity, argument)(values)
        for item in value if type(value) in (list, tuple) else [value]:
            if isinstance(item, Iterator):  # a bag's functions are called only now
                deque(item, maxlen=0)
        kind = type(value)
        if not (
            declared or isinstance(value, Iterator) or libraries.holds_data(kind.__module__, kind.__name__)
        ):
            raise Spoiled(f"it writes through a {kind.__name__}")
