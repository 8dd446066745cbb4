"""Lagrange coded computing (Yu et al., arXiv:1806.00939).

Let u be the polynomial curve of degree k - 1 through k blocks. For a function f of degree d, f(u(z)) has
degree d(k - 1), so any d(k - 1) + 1 of its values give the others. A decode takes one more, and measures
its error by how far the values are from lying on such a curve.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._kernels import combine

_MIN_LINE = 8  # the median of fewer elements is too often small by chance


def tolerance(dtype: np.dtype) -> float:
    """The error that a decoded element may have, relative to itself or to a typical one beside it."""
    return 1e-3 if np.finfo(dtype).bits <= 32 else 1e-10


@dataclass(frozen=True)
class LagrangeCode:
    """Evaluations 0 to k - 1 are of the blocks themselves, and the others of mixtures."""

    k: int
    degree: int
    redundancy: int

    @property
    def needed(self) -> int:
        return self.degree * (self.k - 1) + 2

    @property
    def n(self) -> int:
        return self.needed + self.redundancy

    @cached_property
    def points(self) -> np.ndarray:
        """Chebyshev nodes, with the blocks spread evenly among them."""
        own = ((np.arange(self.k) + 0.5) * self.n / self.k).astype(int)
        order = np.concatenate([own, np.delete(np.arange(self.n), own)])
        return np.cos((order.astype(np.longdouble) + 0.5) * np.pi / self.n)

    def choose(self, target: int, arrived: Sequence[int]) -> tuple[int, ...] | None:
        """The evaluations to decode from, or None if too few. The nearest amplify errors least."""
        nearest = sorted(arrived, key=lambda index: abs(self.points[index] - self.points[target]))
        return tuple(nearest[: self.needed]) if len(nearest) >= self.needed else None

    def mixing_weights(self, index: int) -> np.ndarray:
        return _interpolation(self.points[: self.k], self.points[index])

    def decoding_weights(self, target: int, chosen: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The smallest weights that give `target`, and as large ones that give 0 but for the errors."""
        points = self.points[list(chosen)]
        check = _barycentric(points)
        check /= np.sqrt(check @ check)
        weights = _interpolation(points, self.points[target])
        weights -= (weights @ check) * check
        return weights, check * np.sqrt(weights @ weights)

    @cached_property
    def amplification(self) -> float:
        """About the most by which a decode multiplies rounding errors.

        The worst to lose is an outermost block with its neighbours.
        """
        worst, along = 1.0, np.argsort(self.points)
        for start in range(self.n - self.redundancy + 1):
            lost = along[start : start + self.redundancy]
            for target in {0, self.k - 1}.intersection(lost):
                weights, _ = self.decoding_weights(target, np.setdiff1d(along, lost).tolist())
                worst = max(worst, float(abs(weights).sum()))
        return worst


def _barycentric(points: np.ndarray) -> np.ndarray:
    return 1 / (points[:, None] - points + np.eye(len(points))).prod(axis=1)


def _interpolation(points: np.ndarray, at: np.longdouble) -> np.ndarray:
    return _barycentric(points) * (at - points).prod() / (at - points)


def mix(code: LagrangeCode, index: int, blocks: Sequence[Any]) -> np.ndarray:
    """The block on which evaluation `index` runs."""
    return _weighted_sum(_alike(blocks), code.mixing_weights(index))


def decode(code: LagrangeCode, target: int, chosen: Sequence[int], values: Sequence[Any]) -> Any:
    """Evaluation `target` from the `chosen` ones. Raises `InaccurateDecode` unless it is within tolerance."""
    arrays = _alike(values)
    weights, check = code.decoding_weights(target, chosen)
    with np.errstate(all="ignore"):
        decoded = _weighted_sum(arrays, weights)
        info = np.finfo(decoded.dtype)
        # The check sees errors made inside the function, but may be small by chance. Rounding is certain.
        terms = sum(abs(float(weight)) * abs(array) for weight, array in zip(weights, arrays))
        error = 4 * abs(_weighted_sum(arrays, check)) + info.eps * terms
        allowed = tolerance(decoded.dtype) * _scale(abs(decoded))
        if not (np.isfinite(error).all() and np.isfinite(decoded).all()):
            raise InaccurateDecode("the group holds NaN or infinity")
        if (error > allowed).any() or ((terms > 0) & (allowed < info.tiny)).any():
            raise InaccurateDecode("a decoded element would have too large an error")
    return decoded if isinstance(values[0], np.ndarray) else decoded[()]


def _scale(sizes: np.ndarray) -> np.ndarray:
    """Each element's size, or if that is larger the smallest median of a line through it."""
    if not sizes.size:
        return sizes
    lines = [np.median(sizes, axis, keepdims=True) for axis, n in enumerate(sizes.shape) if n >= _MIN_LINE]
    return np.maximum(sizes, functools.reduce(np.minimum, lines) if lines else np.median(sizes))


def _alike(blocks: Sequence[Any]) -> list[np.ndarray]:
    if not all(type(block) in (np.ndarray, np.memmap) or isinstance(block, np.generic) for block in blocks):
        raise InaccurateDecode("only plain NumPy arrays can be mixed")
    (_, dtype), *others = {(block.shape, block.dtype.newbyteorder("=")) for block in blocks}
    if others or dtype.char not in "fdgFDG":
        raise InaccurateDecode("only blocks of one shape and one floating-point type can be mixed")
    return [np.asarray(block) for block in blocks]


def _weighted_sum(arrays: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    first = arrays[0]
    rows = first.shape[0] if first.ndim > 1 and first.size else 1
    shape = rows, first.size // rows
    dtype = first.dtype.newbyteorder("=")
    return combine([array.reshape(shape) for array in arrays], weights, shape, dtype).reshape(first.shape)
