"""The keyword names and the literal True, False and None of a call, which often switch a write on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice, repeat
from typing import Any

from dask_ccam._compat.task_internals import Dict, is_container
from dask_ccam._compat.task_spec import DataNode, Task, TaskRef

Flag = tuple[Any, ...]  # a keyword alone, or a keyword or position and its value

MAX_DEPTH = 3  # joblib's batch is a list of tuples of dicts
MAX_ITEMS = 1024


def flags_of(args: Iterable[Any], kwargs: Mapping[str, Any], inputs: Mapping[Any, Any]) -> set[Flag]:
    """`inputs` are those of the fused task around the call, where blockwise puts literal arguments."""
    flags: set[Flag] = set()
    calls: list[tuple[Iterable[tuple[Any, Any]], int]] = [(enumerate(args), 0), (kwargs.items(), 0)]
    room = MAX_ITEMS
    for items, depth in calls:  # which grows, so that a long list cannot crowd out the call's own flags
        for place, value in islice(items, max(room, 0) if depth else MAX_ITEMS):
            room -= 1
            if type(place) is str:
                flags.add((place,))
            elif type(place) is not int:
                continue
            if type(value) is TaskRef:
                value = inputs.get(value.key, value)
            elif type(value) is Task and value.func is repeat:  # a bag's way to pass a literal
                value = value.args[0]
            if type(value) is DataNode:
                value = value.value
            if value is None or type(value) is bool:
                flags.add((place, value))
            elif depth < MAX_DEPTH and (inner := _items(value)):
                calls.append((inner, depth + 1))
    return flags


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    kind = type(value)
    if kind is dict:
        return value.items()
    if kind is tuple or kind is list:
        return enumerate(value)
    if kind is Dict:
        return zip(value.args[::2], value.args[1::2])
    if kind is partial:
        return (*enumerate(value.args), *value.keywords.items())
    return enumerate(value.args) if isinstance(value, Task) and is_container(value) else None
