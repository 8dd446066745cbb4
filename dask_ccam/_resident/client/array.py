"""`dask_ccam.CodedArray`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from dask_ccam._compat.arrays import meta_of
from dask_ccam._resident.client import display
from dask_ccam._resident.client.matrix import CodedMatrix, UncodedMatrix
from dask_ccam._resident.client.operands import dense, require_codable
from dask_ccam._resident.client.stepped import conjugated

# These look at nothing but a shape and a dtype.
_INSPECTORS = frozenset({np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj})
_ALIASES = {"amax": "max", "amin": "min"}


class CodedArray(NDArrayOperatorsMixin):
    """A matrix that stays on the workers in coded blocks, so that its products wait for no straggler.

    :func:`encode` makes one. ``A @ x``, ``x @ A``, ``A.T @ y`` and ``dot`` take NumPy or Dask vectors and
    matrices, and are answered by any k of n workers. Everything else that a Dask array does, such as
    ``A[:5]``, ``A - A.mean(axis=0)`` or ``np.linalg.norm(A)``, is done on :meth:`to_dask`. All of these
    return lazy Dask arrays; only ``np.asarray(A)`` and :meth:`compute` bring the matrix to the client.
    SciPy's solvers take it as a linear operator.

    It is read-only. The blocks are freed once this object and the arrays made from it are dropped.
    """

    ndim = 2
    __hash__ = object.__hash__

    def __init__(
        self, matrix: CodedMatrix | UncodedMatrix, transposed: bool = False, conjugated: bool = False
    ) -> None:
        if not isinstance(matrix, CodedMatrix | UncodedMatrix):
            raise TypeError("a CodedArray is made by dask_ccam.encode")
        self._matrix, self._transposed = matrix, transposed
        self._conjugated = conjugated and matrix.dtype.kind == "c"

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._matrix.shape[::-1] if self._transposed else self._matrix.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the entries."""
        return self._matrix.dtype

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the matrix, as if it were dense and not coded."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> CodedArray:
        """The transpose. Its first product makes a second encoding, which doubles the storage."""
        return CodedArray(self._matrix, not self._transposed, self._conjugated)

    @property
    def H(self) -> CodedArray:
        """The conjugate transpose, which shares its blocks with :attr:`T`."""
        return self.T.conj()

    def conj(self) -> CodedArray:
        """The complex conjugate, which needs no blocks of its own."""
        return CodedArray(self._matrix, self._transposed, not self._conjugated)

    conjugate = conj

    def transpose(self, *axes: Any) -> CodedArray:
        """As :meth:`numpy.ndarray.transpose`."""
        return self if np.empty((0, 1)).transpose(*axes).shape == (0, 1) else self.T

    def copy(self) -> CodedArray:
        """The same array, since nothing can change it."""
        return self

    # Reading

    def to_dask(self) -> Array:
        """The matrix as a lazy Dask array, bit for bit as it was encoded."""
        array = self._matrix.read()
        array = array.T if self._transposed else array
        return array.map_blocks(_conjugate, meta=meta_of(array)) if self._conjugated else array

    to_dask_array = to_dask  # the name that Dask looks for

    def compute(self, **options: Any) -> Any:
        """The whole matrix, on the client."""
        return self._compute(self.to_dask(), **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a CodedArray cannot become a NumPy array without a copy")
        value = self.compute()
        return np.asarray(value.toarray() if scipy.sparse.issparse(value) else value, dtype)

    def __getitem__(self, index: Any) -> Array:
        return self.to_dask()[_to_dask(index)]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.to_dask())

    def __bool__(self) -> NoReturn:
        raise ValueError("The truth value of a CodedArray is ambiguous. Use A.any() or A.all().")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Array, name):
            raise AttributeError(f"'CodedArray' object has no attribute {name!r}")
        return getattr(self.to_dask(), name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(Array) if not name.startswith("_"))})

    @property
    def _meta(self) -> Any:
        """Dask asks for this before it would slice the array to see what its chunks are."""
        return meta_of(self.to_dask())

    # Products

    def dot(self, other: Any) -> Array:
        """As :func:`numpy.dot`, lazily."""
        return _dot(self, other)

    def matvec(self, x: Any) -> np.ndarray:
        """``A @ x``, computed now. SciPy's solvers call this."""
        shortcut = self._matrix.shortcut(*self._operands(self, x))
        if shortcut is None or self._conjugated:
            return self._compute(self @ x)
        # Naming the lazy product would take a pass over x.
        return shortcut.compute(
            {"scheduler": self._matrix.client}, lambda **_: self._compute((self @ x).copy())
        )

    def rmatvec(self, y: Any) -> np.ndarray:
        """``A.H @ y``, computed now. SciPy's solvers call this."""
        return self.H.matvec(y)

    matmat, rmatmat = matvec, rmatvec

    def _compute(self, array: Array, **options: Any) -> Any:
        client = self._matrix.client
        if client.asynchronous:
            raise RuntimeError(
                "this call blocks; on an asynchronous client use `await client.compute(A @ x)` "
                "or `await client.compute(A.to_dask())`"
            )
        return array.compute(**{"scheduler": client} | options)

    def _ccam_matmul(self, a: Any, b: Any, dtype: DTypeLike | None = None) -> Array:
        product = self._matrix.multiply(*self._operands(a, b, dtype))
        return conjugated(product) if self._conjugated else product

    def _operands(
        self, a: Any, b: Any, dtype: DTypeLike | None = None
    ) -> tuple[bool, np.ndarray | Array, np.dtype, bool]:
        """Checks a product, and gives the arguments of `CodedMatrix.multiply`."""
        flip = a is not self
        x = dense(a if flip else b, "the other operand")
        shapes = (x.shape, self.shape) if flip else (self.shape, x.shape)
        if x.ndim not in (1, 2):
            raise ValueError(f"a CodedArray multiplies vectors and matrices, not the shape {x.shape}")
        if shapes[0][-1] != shapes[1][0]:
            raise ValueError(
                f"matmul: the shapes {shapes[0]} and {shapes[1]} do not match: "
                f"the inner dimensions are {shapes[0][-1]} and {shapes[1][0]}"
            )
        result = np.matmul(np.empty((0, 0), self.dtype), np.empty((0, 0), x.dtype), dtype=dtype).dtype
        require_codable(result)
        x = x.T if flip else x
        x = x.conj() if self._conjugated and x.dtype.kind == "c" else x
        return self._transposed != flip, x, result, flip

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" or any(isinstance(out, CodedArray) for out in options.get("out", ())):
            raise TypeError("a CodedArray is read-only; write `B = A + x` in place of `A += x`")
        if method == "__call__" and ufunc is np.matmul and set(options) <= {"dtype"}:
            return self._ccam_matmul(*inputs, **options)
        if method == "__call__" and ufunc is np.conjugate and not options:
            return self.conj()
        return getattr(ufunc, method)(*_to_dask(inputs), **_to_dask(options))

    def __array_function__(
        self, func: Callable[..., Any], types: Collection[type], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if func is np.dot and len(args) == 2 and not kwargs:
            return _dot(*args)
        if func is np.transpose and args:
            return self.transpose(*args[1:], *kwargs.values())
        if func in _INSPECTORS:
            return func(*_replace(args, _outline), **_replace(kwargs, _outline))
        # Dask would compute the whole matrix for a function that it lacks.
        lazy: Any = da
        for name in (*func.__module__.split(".")[1:], _ALIASES.get(func.__name__, func.__name__)):
            lazy = getattr(lazy, name, None)
        if lazy is None or lazy is func:
            raise TypeError(
                f"Dask has no {func.__module__}.{func.__name__}, so it would bring the whole CodedArray "
                "to the client. Call np.asarray on the array first if that is what you want."
            )
        return lazy(*_to_dask(args), **_to_dask(kwargs))

    def __dask_tokenize__(self) -> tuple[str, bool, bool]:
        return self._matrix.name, self._transposed, self._conjugated

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a CodedArray belongs to the client that encoded it, and cannot be pickled or copied. "
            "Pass A.to_dask() in its place."
        )

    def _facts(self) -> dict[str, object]:
        return {"shape": self.shape, "dtype": self.dtype, "code": self._matrix.code}

    def __repr__(self) -> str:
        return display.as_text("CodedArray", self._facts(), self._matrix.status())

    def _repr_html_(self) -> str:
        return display.as_html("CodedArray", self._facts(), "stripe", self._matrix.status())


def _dot(a: Any, b: Any) -> Array:
    if 0 in (np.ndim(a), np.ndim(b)):
        return a * b
    if max(np.ndim(a), np.ndim(b)) > 2:
        return da.dot(*(da.asanyarray(operand) for operand in (a, b)))
    return (a if isinstance(a, CodedArray) else b)._ccam_matmul(a, b)


def _conjugate(chunk: Any) -> Any:
    return chunk.conj()  # np.conj does not take a sparse chunk


def _outline(array: CodedArray) -> np.ndarray:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _to_dask(value: Any) -> Any:
    return _replace(value, CodedArray.to_dask)


def _replace(value: Any, convert: Callable[[CodedArray], Any]) -> Any:
    """`value`, with every CodedArray in it converted."""
    if isinstance(value, CodedArray):
        return convert(value)
    if type(value) is dict:
        return {name: _replace(item, convert) for name, item in value.items()}
    return type(value)(_replace(item, convert) for item in value) if type(value) in (list, tuple) else value
