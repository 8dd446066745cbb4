"""What a product's tasks tell the scheduler."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask.typing import Key

from dask_ccam._compat.task_spec import List
from dask_ccam._protocol.marks import Mark, MarkedTask, Redundancy, Terms, find_marked


@dataclass(frozen=True)
class ProductTerms(Terms):
    """What the client settled for one product."""

    code: str
    redundancy: Redundancy  # 0 where the product cannot be coded
    reason: str  # why it cannot be coded, or ""
    group_shape: tuple[int, int]  # block (..., i, j) is in group (..., i // rows, j // columns)
    promotes: bool = False  # an operand that is persisted, and used again and again, may be encoded
    shares: bool = False  # other workers may do some rows of a panel, which changes their last digits
    patience: float = 0.0  # seconds that a promoted operand waits for a worker that is gone or silent
    title: str = ""  # for the report


@dataclass(frozen=True)
class ProductMark(Mark):
    """One task's part in a product.

    A "panel" multiplies a run of inner chunks; its arguments are a `List` of left chunks and a `List`
    of right chunks. A "sum" adds panels.
    """

    terms: ProductTerms
    inner: int = 0  # the first inner chunk that it covers
    transposed: bool = False  # a panel whose left chunks are to be transposed, as in x.T @ x
    transposed_right: bool = False  # likewise its right chunks, as in x @ x.T

    @property
    def primary(self) -> bool:
        return self.role == "panel"

    @property
    def impatient(self) -> bool:
        return self.primary and self.terms.redundancy == "auto"

    @property
    def depth(self) -> float:
        """How many elements of the inner axis a panel covers."""
        return self.flops / max(1, 2 * math.prod(self.shape))

    @property
    def input_bytes(self) -> float:
        """What a panel reads, if its chunks have the product's dtype."""
        *stack, height, width = self.shape
        return math.prod(stack) * (height + width) * self.depth * self.terms.dtype.itemsize


class ProductTask(MarkedTask):
    """A task of a product."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        # A panel that is in no group may swallow the task that loads its one input, which saves memory.
        # Its sum is still marked, so the plugin looks after it as an ancestor.
        mark = self.mark
        return mark.final or mark.role != "panel" or mark.terms.redundancy != 0

    @property
    def mark(self) -> ProductMark:
        return self.args[0]

    def operand_keys(self) -> tuple[list[Key], list[Key]]:
        """A panel's left and right chunks, under the names that they have now."""
        left, right = (arg for arg in self.arguments if isinstance(arg, List))
        return [ref.key for ref in left.args], [ref.key for ref in right.args]


def find_product_task(spec: object) -> ProductTask | None:
    task = find_marked(spec)
    return task if isinstance(task, ProductTask) else None
