"""How a task tells the scheduler plugin what it is.

Keys get renamed and annotations dropped on the way to the scheduler, so the description travels
inside the task, as its first argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from dask.typing import Key

from dask_ccam._graph.arrival import announce
from dask_ccam._graph.task_spec import List, Task

Redundancy = int | Literal["auto"]
Role = Literal["panel", "sum", "encode", "parity", "decode", "gate"]


@dataclass(frozen=True)
class Terms:
    """What the client settled for one product. It is sent with every task, so it stays small."""

    token: str
    dtype: np.dtype
    code: str
    redundancy: Redundancy  # 0 where the product cannot be coded
    reason: str  # why it cannot be coded, or ""
    rescue: bool
    group_shape: tuple[int, int]  # block (..., i, j) is in group (..., i // rows, j // columns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        announce()


@dataclass(frozen=True)
class Mark:
    """One task's part in a product.

    A "panel" multiplies a run of inner chunks; its arguments are a `List` of left chunks and a `List`
    of right chunks. A "sum" adds panels. A "gate" stands for a result that only the plugin can deliver.
    """

    terms: Terms
    role: Role
    block: tuple[int, ...] = ()  # (*stack, i, j)
    shape: tuple[int, ...] = ()  # of the result
    flops: float = 0.0
    inner: int = 0  # the first inner chunk that it covers
    final: bool = False  # its result is the whole block
    transposed: bool = False  # a panel whose left chunks are to be transposed, as in x.T @ x
    transposed_right: bool = False  # likewise its right chunks, as in x @ x.T

    @property
    def depth(self) -> float:
        """How many elements of the inner axis a panel covers."""
        return self.flops / max(1, 2 * math.prod(self.shape))

    @property
    def input_bytes(self) -> float:
        """What a panel reads, if its chunks have the product's dtype."""
        *stack, height, width = self.shape
        return math.prod(stack) * (height + width) * self.depth * self.terms.dtype.itemsize


def _run(mark: Mark, func: Callable[..., Any], *args: Any) -> Any:
    return func(*args)


class MarkedTask(Task):
    """A task that carries a `Mark` and is kept from fusion, so that the plugin finds it as it was built."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        # A panel that is in no group may swallow the task that loads its one input, which saves memory.
        # Its sum is still marked, so the plugin looks after it as an ancestor.
        mark = self.mark
        return mark.final or mark.role != "panel" or mark.terms.redundancy != 0

    @property
    def mark(self) -> Mark:
        return self.args[0]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.args[2:]

    def operand_keys(self) -> tuple[list[Key], list[Key]]:
        """A panel's left and right chunks, under the names that they have now."""
        left, right = (arg for arg in self.arguments if isinstance(arg, List))
        return [ref.key for ref in left.args], [ref.key for ref in right.args]


def marked(key: Key, mark: Mark, func: Callable[..., Any], *args: Any) -> MarkedTask:
    """The task `func(*args)`."""
    return MarkedTask(key, _run, mark, func, *args)


def find_marked(spec: object) -> MarkedTask | None:
    """The marked task that `spec` is, or that `dask.delayed` has wrapped in an identity."""
    while type(spec) is Task and len(spec.args) == 1 and getattr(spec.func, "__name__", "") == "_identity":
        spec = spec.args[0]
    return spec if isinstance(spec, MarkedTask) else None
