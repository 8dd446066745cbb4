"""Lazy results that `compute()` takes as a step, and that are ordinary collections in any graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import get_scheduler
from dask.delayed import Delayed

from dask_ccam._compat.arrays import meta_of
from dask_ccam._protocol import blocks
from dask_ccam._resident.steps.kinds import DirectStep
from dask_ccam._resident.steps.source import StepSource


@dataclass(frozen=True)
class Shortcut:
    """The step that gives a collection's value, but for a last touch."""

    source: StepSource
    step: DirectStep
    finish: Callable[[np.ndarray], Any] = np.asarray

    def compute(self, options: dict[str, Any], by_graph: Callable[..., Any]) -> Any:
        client = self.source.client
        usable = client.status == "running" and not client.asynchronous and options.keys() <= {"scheduler"}
        if usable and get_scheduler(**options) == client.get:
            self.step.blocks = blocks.current()
            result = client.sync(self.source.take, self.step)
            if result is not None:
                return self.finish(result)
        return by_graph(**options)


class SteppedArray(Array):
    """Whatever is made from it is a plain Dask array."""

    shortcut: Shortcut
    _stands_for: str

    @classmethod
    def of(cls, array: Array, shortcut: Shortcut) -> SteppedArray:
        stepped = cls(array.dask, array.name, array.chunks, meta=meta_of(array))
        stepped.shortcut, stepped._stands_for = shortcut, array.name
        return stepped

    def compute(self, **options: Any) -> Any:
        if self.name != self._stands_for:  # it has been assigned to
            return super().compute(**options)
        return self.shortcut.compute(options, super().compute)

    def squeeze(self, axis: Any = None) -> Array:
        """Dask's product with a vector ends in this."""
        squeezed, finish = super().squeeze(axis), self.shortcut.finish
        if self.name != self._stands_for or not squeezed.ndim:
            return squeezed
        shape = squeezed.shape
        return self.of(squeezed, replace(self.shortcut, finish=lambda value: finish(value).reshape(shape)))


def conjugated(product: Array) -> Array:
    if not isinstance(product, SteppedArray):
        return product.conj()
    return SteppedArray.of(product.conj(), replace(product.shortcut, finish=np.conj))


class SteppedDelayed(Delayed):
    """The same for a sum that is a tuple or a dict."""

    __slots__ = ("_items", "_shortcut")

    def __init__(self, key: str, graph: Any, length: int | None, shortcut: Shortcut) -> None:
        super().__init__(key, graph, length=length)
        self._shortcut, self._items = shortcut, length

    def compute(self, **options: Any) -> Any:
        return self._shortcut.compute(options, super().compute)

    def __reduce__(self) -> tuple[Any, ...]:
        return Delayed, (self.key, self.dask, self._items)
