"""How a feature's task tells the scheduler plugin what it is.

Keys get renamed and annotations dropped on the way to the scheduler, so the description travels
inside the task, as its first argument. A feature subclasses these to say more.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from dask.typing import Key

from dask_ccam._compat.task_spec import Task, unwrap_identity

Redundancy = int | Literal["auto"]


@dataclass(frozen=True)
class Terms:
    """What the client settled for one operation. It is sent with every task, so it stays small."""

    token: str
    dtype: np.dtype
    rescue: bool
    # Unpickling this installs the plugin on a scheduler that the client has not met yet.
    arrival: object = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Mark:
    """One task's part in an operation. The plugin looks after it, its ancestors and its descendants."""

    terms: Terms
    role: str  # "encode", "parity", "decode" and "help" are extra work; a feature names the others
    block: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # of the result
    flops: float = 0.0
    final: bool = False  # its result is the whole block
    solves: bool = field(default=True, kw_only=True)  # false for a decode that only joins plain pieces

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.terms.dtype.itemsize

    @property
    def primary(self) -> bool:
        """Whether it is the bulk of the uncoded work. The rate of stragglers is learned from these."""
        return False

    @property
    def decodable(self) -> bool:
        """Whether its feature can deliver it while some of its inputs are out of reach."""
        return False

    @property
    def impatient(self) -> bool:
        """Whether to copy it as soon as it is late, while stragglers are frequent."""
        return False


def _run(mark: Mark, func: Callable[..., Any], *args: Any) -> Any:
    return func(*args)


class MarkedTask(Task):
    """A task that carries a `Mark` and is kept from fusion, so that the plugin finds it as it was built."""

    __slots__ = ()

    @classmethod
    def of(cls, key: Key, mark: Mark, func: Callable[..., Any], *args: Any) -> Self:
        """The task `func(*args)`."""
        return cls(key, _run, mark, func, *args)

    @property
    def block_fusion(self) -> bool:
        return True

    @property
    def mark(self) -> Mark:
        return self.args[0]

    @property
    def call(self) -> tuple[Any, ...]:
        """The function and its arguments."""
        return self.args[1:]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.args[2:]


def find_marked(spec: object) -> MarkedTask | None:
    """The marked task that `spec` is, or that `dask.delayed` has wrapped."""
    spec = unwrap_identity(spec)
    return spec if isinstance(spec, MarkedTask) else None
