"""`dask_ccam.CodedArray`."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from numpy.typing import DTypeLike

from dask_ccam._resident.client import display
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.operands import dense, require_codable
from dask_ccam._resident.client.placeholders import Gates
from dask_ccam._resident.client.product import Scheme, lazy_product
from dask_ccam._resident.spec import Read


class CodedArray:
    """A matrix that stays on the workers in coded blocks, so that its products wait for no straggler.

    :func:`encode` makes one. ``A @ x``, ``x @ A`` and ``A.T @ y`` take NumPy or Dask vectors and matrices,
    and return lazy Dask arrays. The blocks are freed once this object and those arrays are dropped.
    :func:`scipy.sparse.linalg.aslinearoperator` accepts it.
    """

    ndim = 2

    def __init__(self, lease: Lease, scheme: Scheme, dtype: np.dtype, transposed: bool = False) -> None:
        if not isinstance(lease, Lease):
            raise TypeError("a CodedArray is made by dask_ccam.encode")
        self._lease, self._scheme, self._dtype, self._transposed = lease, scheme, dtype, transposed

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._scheme.shape[::-1] if self._transposed else self._scheme.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the entries."""
        return self._dtype

    @property
    def T(self) -> CodedArray:
        """The transpose. Its first product makes a second encoding, which doubles the storage."""
        return CodedArray(self._lease, self._scheme, self._dtype, not self._transposed)

    def to_dask(self) -> Array:
        """The matrix as a lazy Dask array, bit for bit as it was encoded."""
        view = self._scheme.view(False, self._dtype)
        gates = Gates(self._lease, "decoded", tokenize(self._lease), self._dtype)
        heights, width = [len(rows) for rows in view.stripes], view.shape[1]
        for i, height in enumerate(heights):
            gates.add((i, 0), (height, width), 0.0, Read(i))
        array = gates.array((heights, [width]))
        return array.T if self._transposed else array

    def matvec(self, x: Any) -> np.ndarray:
        """``A @ x``, computed now. SciPy's solvers call this."""
        return self._compute(self @ x)

    def rmatvec(self, y: Any) -> np.ndarray:
        """The conjugate transpose times ``y``, computed now. SciPy's solvers call this."""
        return self._compute(self.T @ np.conj(y)).conj() if self._dtype.kind == "c" else self.T.matvec(y)

    def rmatmat(self, y: Any) -> np.ndarray:
        """:meth:`rmatvec` for a matrix ``y``."""
        return self.rmatvec(y)

    def _compute(self, array: Array) -> np.ndarray:
        client = self._lease.client
        if client.asynchronous:
            raise RuntimeError(
                "this call blocks; on an asynchronous client use `await client.compute(A @ x)`"
            )
        return array.compute(scheduler=client)

    def __matmul__(self, other: Any) -> Array:
        return self._ccam_matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return self._ccam_matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and set(options) <= {"dtype"}:
            return self._ccam_matmul(*inputs, **options)
        return NotImplemented

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a CodedArray cannot become a NumPy array without a copy")
        return np.asarray(self._compute(self.to_dask()), dtype)

    def _ccam_matmul(self, a: Any, b: Any, dtype: DTypeLike | None = None) -> Array:
        flip = a is not self
        other = a if flip else b
        x = dense(other.to_dask() if isinstance(other, CodedArray) else other, "the other operand")
        shapes = (x.shape, self.shape) if flip else (self.shape, x.shape)
        if x.ndim not in (1, 2):
            raise ValueError(f"a CodedArray multiplies vectors and matrices, not the shape {x.shape}")
        if shapes[0][-1] != shapes[1][0]:
            raise ValueError(
                f"matmul: the shapes {shapes[0]} and {shapes[1]} do not match: "
                f"the inner dimensions are {shapes[0][-1]} and {shapes[1][0]}"
            )
        result = np.matmul(np.empty((0, 0), self._dtype), np.empty((0, 0), x.dtype), dtype=dtype).dtype
        require_codable(result)
        # Coded blocks round or wrap in their own type, so only a real one can serve another: its complex.
        stored = np.finfo(result).dtype if result.kind == "c" and self._dtype.kind != "c" else result
        view = self._scheme.view(self._transposed != flip, stored)
        return lazy_product(self._lease, self._scheme, view, x.T if flip else x, result, flip)

    def __dask_tokenize__(self) -> tuple[str, bool]:
        return self._lease.name, self._transposed

    def __reduce__(self) -> NoReturn:
        raise TypeError("a CodedArray belongs to the client that encoded it, and cannot be pickled or copied")

    def _facts(self) -> dict[str, object]:
        code = "exact" if self._dtype.kind in "biu" else self._scheme.code
        return {"shape": self.shape, "dtype": self._dtype, "code": code}

    def __repr__(self) -> str:
        return display.as_text("CodedArray", self._facts(), self._lease.status())

    def _repr_html_(self) -> str:
        return display.as_html("CodedArray", self._facts(), "stripe", self._lease.status())
