"""Make the shares of a private product, and decode its answers. All of it stays on the client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dask_ccam._codes.fixed_point import FixedPoint
from dask_ccam._codes.secret_sharing import draw_masks, predicting_weights
from dask_ccam._kernels.modular import Residues, mix, reduce_block
from dask_ccam._kernels.pieces import bands
from dask_ccam._private.plan import PrivatePlan

Answers = Mapping[int, Sequence[Residues]]  # by share, and then by prime as far as they have come
Coefficients = tuple[Residues, Residues]


class Step(NamedTuple):
    """A stretch of the blocks' inner axis, modulo one prime."""

    prime: int
    start: int
    depth: int
    last: bool  # of this prime, so the worker answers


class Dealer:
    """Codes one product."""

    def __init__(self, operands: FixedPoint, plan: PrivatePlan) -> None:
        self.plan = plan
        self._operands = operands
        inner, depth = plan.block_shape[1], plan.depth
        self.steps = [
            Step(prime, start, min(depth, inner - start), start + depth >= inner)
            for prime in operands.primes
            for start in range(0, inner, depth)
        ]

    def coefficients(self, step: Step) -> Coefficients:
        """Each operand's blocks, followed by fresh masks. All shares of a step come from one such call."""
        code, (rows, inner, columns) = self.plan.code, self.plan.block_shape
        starts = [k * inner + step.start for k in range(code.inner)]
        left = [(i * rows, start) for i in range(code.rows) for start in starts]
        right = [(start, j * columns) for start in starts for j in range(code.columns)]
        return (
            self._masked(self._operands.left, left, (rows, step.depth), step.prime),
            self._masked(self._operands.right, right, (step.depth, columns), step.prime),
        )

    def _masked(
        self, matrix: np.ndarray, corners: list[tuple[int, int]], shape: tuple[int, int], prime: int
    ) -> Residues:
        terms = Residues.empty(len(corners) + self.plan.code.colluding, *shape)
        for i, corner in enumerate(corners):
            reduce_block(matrix, *corner, prime, terms.at(i))
        draw_masks(prime, terms.at(np.s_[len(corners) :]).reshape(-1))
        return terms

    def share(self, share: int, step: Step, coefficients: Coefficients) -> list[Residues]:
        """The left and right factor that the holder of `share` multiplies."""
        factors = []
        for terms, weights in zip(coefficients, self.plan.code.share_weights(share, step.prime)):
            factors.append(factor := Residues.empty(*terms.low.shape[1:]))
            mix(terms.reshape(len(weights), -1), weights, step.prime, factor.reshape(-1))
        return factors

    def decode(self, answers: Answers, basis: Sequence[int]) -> np.ndarray:
        """The product, from the answers of the shares in `basis`."""
        code, (rows, _, columns), primes = self.plan.code, self.plan.block_shape, self._operands.primes
        out = np.empty(self.plan.shape[::2], self._operands.dtype)
        weights = [code.decoding_weights(basis, prime) for prime in primes]
        for band in bands(rows, columns):
            stacks = [_stack([answers[share][i] for share in basis], band) for i in range(len(primes))]
            residues = Residues.empty(len(primes), band.stop - band.start, columns)
            for block, (i, j) in enumerate(np.ndindex(code.rows, code.columns)):
                place = np.s_[i * rows + band.start : i * rows + band.stop, j * columns : (j + 1) * columns]
                if out[place].size:
                    for level, prime in enumerate(primes):
                        mix(stacks[level], weights[level][block], prime, residues.at(level).reshape(-1))
                    self._operands.restore(residues, *place, out)
        return out

    def agree(self, answers: Answers, basis: Sequence[int]) -> bool:
        """Whether every other answer is the one that those of `basis` predict."""
        rows, _, columns = self.plan.block_shape
        for level, prime in enumerate(self._operands.primes):
            others = [share for share in answers if share not in basis and len(answers[share]) > level]
            if not others:
                break
            weights = predicting_weights(basis, others, prime)
            for band in bands(rows, columns):
                stack = _stack([answers[share][level] for share in basis], band)
                predicted = Residues.empty(band.stop - band.start, columns)
                for share, row in zip(others, weights):
                    mix(stack, row, prime, predicted.reshape(-1))
                    if not predicted.equals(answers[share][level].at(band)):
                        return False
        return True


def _stack(answers: Sequence[Residues], band: slice) -> Residues:
    planes = (np.stack(plane) for plane in zip(*(answer.at(band) for answer in answers)))
    return Residues(*planes).reshape(len(answers), -1)
