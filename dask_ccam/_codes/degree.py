"""Evaluate a function, and prove on the way that it is a polynomial of some degree.

No number of sample values could: `np.where(x == -9999, 0, x)` is linear wherever one looks. So the function
gets an array that allows only sums and products, counts degrees, and never shows its values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class NotPolynomial(Exception):
    """The function does something that is not known to keep it a polynomial of its degree."""


def _named(module: Any, names: str) -> set[Any]:
    return {getattr(module, name) for name in names.split() if hasattr(module, name)}


# Affine in all their arrays together.
_ADDING = _named(np, "add subtract negative positive conjugate")
# Affine in their first argument, an array or a list of them, if the others are constant.
_LINEAR = _named(
    np,
    "true_divide sum mean average cumsum diff trace real imag copy astype zeros_like ones_like empty_like "
    "transpose matrix_transpose swapaxes moveaxis reshape ravel squeeze expand_dims broadcast_to "
    "atleast_1d atleast_2d concatenate stack hstack vstack column_stack diag diagonal tril triu "
    "take roll flip tile repeat",
) | _named(np.fft, "fft ifft rfft irfft fft2 ifft2 fftn ifftn")
# Linear in each of their arrays.
_MULTIPLYING = _named(
    np, "multiply matmul vecdot matvec vecmat dot vdot inner outer tensordot einsum kron cross convolve"
) | {np.linalg.multi_dot}
_SQUARING = _named(np, "square var cov")
_POWERS = {np.power, np.float_power, np.linalg.matrix_power}
_BLIND_TO_VALUES = _named(np, "shape ndim size iscomplexobj isrealobj result_type")
_METHODS = {
    getattr(np.ndarray, name): rule
    for names, rule in [
        ("sum mean cumsum trace conj conjugate copy astype transpose swapaxes reshape ravel", np.sum),
        ("flatten squeeze diagonal take repeat", np.sum),
        ("dot", np.dot),
        ("var", np.var),
    ]
    for name in names.split()
}


def evaluate_polynomial(func: Callable[[Any], Any], block: np.ndarray, degree: int) -> Any:
    """`func(block)`. Raises `NotPolynomial` unless that has at most this degree, whatever the values."""
    objections: list[str] = []
    result = func(_Traced(block, _Degree(1), objections))
    if objections:  # the function has caught it
        raise NotPolynomial(objections[0])
    if not isinstance(result, _Traced):
        raise NotPolynomial(f"it returns a {type(result).__name__} that is not computed from its block")
    if result._degree.bound > degree:
        raise NotPolynomial(f"it has degree {result._degree.bound}, not {degree}")
    return result._value


@dataclass
class _Degree:
    """Shared by all views of one buffer, since writing to any of them changes the others."""

    bound: int


class _Traced(NDArrayOperatorsMixin):
    """An array whose elements are polynomials in those of the block."""

    def __init__(self, value: Any, degree: _Degree, objections: list[str]) -> None:
        self._value, self._degree, self._objections = value, degree, objections

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> _Traced:
        if method in ("__call__", "outer") or (ufunc is np.add and method in ("reduce", "accumulate")):
            return self._apply(getattr(ufunc, method), ufunc, args, kwargs)
        self._refuse(f"it uses {ufunc.__name__}.{method}")

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _BLIND_TO_VALUES:
            return func(*_values(args), **kwargs)
        return self._apply(func, func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self._value, name)
        if name in ("T", "mT", "real", "imag"):
            return self._apply(lambda value: getattr(value, name), np.sum, (self,), {})
        if (rule := _METHODS.get(getattr(np.ndarray, name, None))) is None:
            self._refuse(f"it uses .{name}")

        def method(value: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(value, name)(*args, **kwargs)

        return lambda *args, **kwargs: self._apply(method, rule, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self._value)

    def __getitem__(self, index: Any) -> _Traced:
        return self._apply(lambda value, index: value[index], np.take, (self, index), {})

    def __setitem__(self, index: Any, item: Any) -> None:
        self._value[index] = _values(item)
        self._degree.bound = max(_degrees((self, item)))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("it hands its values to code that cannot be followed")

    __bool__ = __float__ = __int__ = __complex__ = __array__

    def _refuse(self, reason: str) -> NoReturn:
        self._objections.append(reason)
        raise NotPolynomial(reason)

    def _apply(self, func: Any, rule: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Traced:
        """Call `func`, which does to degrees what NumPy's function `rule` does."""
        options = [value for name, value in kwargs.items() if name != "out"]
        bound = None if _degrees(options) else _degree_after(rule, args)
        if bound is None:
            self._refuse(f"it uses {rule.__name__} in a way that need not give a polynomial")
        operands = list(_leaves((args, kwargs.get("out"))))
        value = func(*_values(args), **{name: _values(item) for name, item in kwargs.items()})
        if not (type(value) is np.ndarray or isinstance(value, np.generic)) or value.dtype.kind not in "fc":
            self._refuse(f"{rule.__name__} gives something other than an array of floating-point numbers")
        degree = _Degree(bound)
        for operand in operands:
            if isinstance(operand, _Traced) and _overlap(value, operand._value):
                degree = operand._degree
                degree.bound = max(degree.bound, bound)
            elif _overlap(value, operand):
                self._refuse("it writes into an array that is not computed from its block")
        return _Traced(value, degree, self._objections)


def _degree_after(rule: Any, args: Sequence[Any]) -> int | None:
    """None if the result need not be a polynomial."""
    first, others = max(_degrees(args[:1]), default=0), _degrees(args[1:])
    if rule in _ADDING:
        return max([first, *others])
    if rule is np.multiply and any(type(arg) is int and arg == 0 for arg in args):
        return 0  # as in NumPy's own polyval, which starts from x * 0
    if rule in _MULTIPLYING:
        return sum(_degrees(args))
    if rule is np.where and not _degrees(args[:1]):
        return max(others)
    if rule is np.polyval and not _degrees(args[:1]):
        return (len(args[0]) - 1) * max(others)
    if others:
        return None
    if rule in _POWERS and len(args) == 2:
        exponents = np.asarray(args[1])
        whole = exponents.dtype.kind in "iuf" and ((exponents >= 0) & (exponents % 1 == 0)).all()
        return first * int(exponents.max(initial=0)) if whole else None
    return first if rule in _LINEAR else 2 * first if rule in _SQUARING else None


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        for part in item:
            yield from _leaves(part)
    else:
        yield item


def _degrees(item: Any) -> list[int]:
    return [leaf._degree.bound for leaf in _leaves(item) if isinstance(leaf, _Traced)]


def _values(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(_values, item))
    return item._value if isinstance(item, _Traced) else item


def _overlap(value: Any, other: Any) -> bool:
    return isinstance(other, np.ndarray) and np.may_share_memory(value, other)
