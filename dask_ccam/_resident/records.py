"""Carry a tuple or a dict of arrays as one NumPy record, so that it is summed and sent like an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_nested(value: object) -> bool:
    return isinstance(value, tuple | Mapping)


def map_leaves(func: Callable[[Any], Any], value: Any) -> Any:
    """The same tuples and dicts, around `func` of everything else."""
    if isinstance(value, Mapping):
        return {name: map_leaves(func, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map_leaves(func, item) for item in value)
    return func(value)


@dataclass(frozen=True)
class RecordFormat:
    """Where each array of a nested value lies in a record."""

    outline: Any  # the nested value, with the name of a field for each array
    dtype: np.dtype

    @classmethod
    def of(cls, example: Any, sum_dtype: Callable[[np.dtype], np.dtype]) -> RecordFormat:
        fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []

        def add_field(leaf: Any) -> str:
            array = np.asarray(leaf)
            fields.append((f"f{len(fields)}", sum_dtype(array.dtype), array.shape))
            return fields[-1][0]

        return cls(map_leaves(add_field, example), np.dtype(fields, align=True))

    def call(self, func: Callable[..., Any], *args: Any) -> np.ndarray:
        """`func(*args)` as a record."""
        record = np.zeros((), self.dtype)
        for name, leaf in _pair(self.outline, func(*args)):
            if np.shape(leaf) != record[name].shape:
                raise ValueError(
                    f"map_reduce expected func to return the shape {record[name].shape} in the same place "
                    f"for every partition, but got {np.shape(leaf)}"
                )
            np.copyto(record[name], np.ma.filled(leaf, 0), casting="same_kind")
        return record

    def unpack(self, record: np.ndarray) -> Any:
        return map_leaves(lambda name: record[name].copy()[()], self.outline)


def _pair(outline: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(outline, str) and not isinstance(value, Mapping):
        yield outline, value
    elif isinstance(outline, dict) and isinstance(value, Mapping) and outline.keys() == value.keys():
        for name in outline:
            yield from _pair(outline[name], value[name])
    elif isinstance(outline, tuple) and isinstance(value, tuple) and len(outline) == len(value):
        for inner, item in zip(outline, value):
            yield from _pair(inner, item)
    else:
        raise ValueError(
            f"map_reduce expected func to return {_describe(outline)} for every partition, "
            f"but got {_describe(value)}"
        )


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else "an array"
