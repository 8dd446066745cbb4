"""What the tasks of a map run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_ccam import _events
from dask_ccam._codes import InaccurateDecode, lagrange
from dask_ccam._codes.degree import evaluate_polynomial
from dask_ccam._codes.lagrange import LagrangeCode

BlockFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class Unusable:
    """Stands for an evaluation from which nothing may be decoded."""

    reason: str


def evaluate(func: BlockFunction, block: Any) -> Any:
    # Other tasks read this block too, and would see it changed by a function that works in place.
    return func(block.copy(order="K") if isinstance(block, np.ndarray) else block)


def evaluate_mixture(func: BlockFunction, code: LagrangeCode, index: int, blocks: Sequence[Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return evaluate_polynomial(func, lagrange.mix(code, index, blocks), code.degree)
    except _events.Cancelled:
        raise
    except Exception as error:  # the user never asked for this value, so it must not fail their job
        return Unusable(f"{type(error).__name__}: {error}")


def decode(code: LagrangeCode | None, target: int, chosen: Sequence[int], values: Sequence[Any]) -> Any:
    """Without a code, the one value is a copy of the target."""
    if code is None:
        return values[0]
    for value in values:
        if isinstance(value, Unusable):
            raise InaccurateDecode(value.reason)
    return lagrange.decode(code, target, chosen, values)
