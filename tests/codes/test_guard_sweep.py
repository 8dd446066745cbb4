import numpy as np
import pytest

from dask_ccam._kernels import sweep as module
from dask_ccam._kernels.sweep import BUNDLE, sweep

LAYOUTS = {
    "c": lambda x: x,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.fixture(params=["compiled", "numpy"])
def dtype_ready(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(module, "_kernel", module.BackgroundKernel("sweep_rows"))
        return lambda dtype: None
    return module.load_kernel


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sweep_is_four_products(dtype_ready, dtype, layout):
    dtype_ready(dtype)
    rng = np.random.default_rng(0)
    for height, width, lefts, rights in [
        (1, 1, 1, 1),
        (3, 9, 2, 0),
        (8, 1, 0, 2),
        (519, 530, 2, 3),
        (0, 4, 1, 1),
    ]:
        # Small whole numbers, so that the order of the additions cannot matter.
        x, left, right = (
            rng.integers(-9, 9, shape).astype(dtype)
            for shape in ((height, width), (lefts, BUNDLE, height), (rights, BUNDLE, width))
        )
        for found, vectors, matrix in zip(sweep(LAYOUTS[layout](x), left, right), (left, right), (x, x.T)):
            np.testing.assert_array_equal(found[:, 0], vectors[:, 0] @ abs(matrix))
            np.testing.assert_array_equal(found[:, 1:], vectors[:, 1:] @ matrix)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_sweep_shows_entries_that_are_not_finite(dtype_ready, value):
    dtype_ready(np.float64)
    x = np.ones((8, 40))
    x[5, 17] = value
    columns, rows = sweep(x, np.ones((1, BUNDLE, 8)), np.ones((1, BUNDLE, 40)))
    assert np.flatnonzero(~np.isfinite(columns[0, 0])).tolist() == [17]
    assert np.flatnonzero(~np.isfinite(rows[0, 0])).tolist() == [5]
