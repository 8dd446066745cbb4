"""A contraction of two arrays over labelled axes, and its reduction to a matrix product."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from dask.array.core import common_blockdim

from dask_ccam._products.client.folding import FoldLayer, UnfoldLayer
from dask_ccam._products.client.product import Chunks, Operand, Product

Labels = tuple[Hashable, ...]
# Whether the product reads an operand transposed, and the fold that the operand needs.
_Side = tuple[bool, FoldLayer | None]


@dataclass(frozen=True)
class Factor:
    """An operand, with a label for each axis."""

    operand: Operand
    labels: Labels  # one for each axis, all different

    def chunks_of(self, label: Hashable) -> tuple[int, ...]:
        return self.operand.chunks[self.labels.index(label)]


@dataclass(frozen=True)
class Contraction:
    """The sum, over the labels that `output` lacks, of `left * right`.

    Both factors have every summed label, at the same length. The `stack` labels broadcast as the
    leading axes of `np.matmul` do; they include every output label that both factors have.
    """

    left: Factor
    right: Factor
    output: Labels
    stack: Labels
    dtype: np.dtype

    @cached_property
    def chunks(self) -> Chunks:
        """Of the result."""
        return tuple(map(self._common_chunks, self.output))

    @property
    def folds(self) -> tuple[FoldLayer | None, FoldLayer | None]:
        """What each operand passes through, unless the product can read it as it is."""
        (_, left), (_, right) = self._sides
        return left, right

    @cached_property
    def product(self) -> Product:
        (transposed_left, left), (transposed_right, right) = self._sides
        return Product(
            self.left.operand if left is None else left.operand,
            self.right.operand if right is None else right.operand,
            self.dtype,
            transposed_left,
            transposed_right,
            symmetric=self._is_symmetric,
        )

    def reading(self, names: Mapping[str, str]) -> Contraction:
        """The same contraction of operands that may have been renamed."""
        left, right = (Factor(x.operand.renamed(names), x.labels) for x in (self.left, self.right))
        return replace(self, left=left, right=right)

    def unfold(self, product_name: str) -> UnfoldLayer | None:
        """What the product passes through, unless it is the result already."""
        merged = (*((label,) for label in self.stack), self._rows, self._columns)
        groups = tuple(tuple(map(self.output.index, labels)) for labels in merged)
        return None if _is_identity(groups) else UnfoldLayer(product_name, self.chunks, groups)

    @property
    def _inner(self) -> Labels:
        return tuple(label for label in self.left.labels if label not in self.output)

    @property
    def _rows(self) -> Labels:
        return tuple(label for label in self.output if label in self.left.labels and label not in self.stack)

    @property
    def _columns(self) -> Labels:
        return tuple(label for label in self.output if label in self.right.labels and label not in self.stack)

    @property
    def _is_symmetric(self) -> bool:
        """Whether the result is a matrix that swapping the two factors would transpose."""
        if self.left.operand != self.right.operand or self.stack or not self._rows:
            return False
        if len(self._rows) != len(self._columns):
            return False
        swapped = dict(zip(self._rows, self._columns))
        return tuple(swapped.get(label, label) for label in self.left.labels) == self.right.labels

    def _common_chunks(self, label: Hashable) -> tuple[int, ...]:
        sides = [factor.chunks_of(label) for factor in (self.left, self.right) if label in factor.labels]
        if label in self.stack and sum(sides[0]) != sum(sides[-1]):
            sides = [side for side in sides if sum(side) != 1]
        if sides[0] == sides[-1] or any(math.isnan(sum(side)) for side in sides):
            return sides[0]
        return tuple(common_blockdim(set(sides))) or (0,)

    def _aligned_chunks(self, factor: Factor) -> Chunks:
        aligned: list[tuple[int, ...]] = []
        for label, own in zip(factor.labels, factor.operand.chunks):
            common = self._common_chunks(label)
            if label in self.stack and sum(own) == 1 != sum(common):
                aligned.append((1,))
            else:
                aligned.append(own if math.isnan(sum(own) + sum(common)) else common)
        return tuple(aligned)

    @cached_property
    def _sides(self) -> tuple[_Side, _Side]:
        left = self._side(self.left, self._rows, self._inner)
        return left, self._side(self.right, self._inner, self._columns)

    def _side(self, factor: Factor, first: Labels, second: Labels) -> _Side:
        stack = [(label,) for label in self.stack if label in factor.labels]
        groups = tuple(tuple(map(factor.labels.index, labels)) for labels in (*stack, first, second))
        chunks = self._aligned_chunks(factor)
        transposed = groups == ((1,), (0,))
        if chunks == factor.operand.chunks and (transposed or _is_identity(groups)):
            return transposed, None
        return False, FoldLayer(factor.operand, chunks, groups)


def _is_identity(groups: tuple[tuple[int, ...], ...]) -> bool:
    return groups == tuple((axis,) for axis in range(len(groups)))
