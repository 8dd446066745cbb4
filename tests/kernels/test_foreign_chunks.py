"""Sparse and GPU chunks, in the kernels and through `matmul`."""

import sys
from unittest.mock import Mock

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from cluster_tools import ccam_cluster
from numpy.lib.mixins import NDArrayOperatorsMixin

import dask_ccam
from dask_ccam import _events
from dask_ccam._kernels import add_blocks, combine, panel_product

sparse = pytest.importorskip("sparse")

FORMATS = {
    "csr_array": scipy.sparse.csr_array,
    "csc_matrix": scipy.sparse.csc_matrix,
    "coo_array": scipy.sparse.coo_array,
    "COO": sparse.COO.from_numpy,
    "GCXS": sparse.GCXS.from_numpy,
}
# GCXS compiles for many seconds when Dask slices its meta.
DASK_FORMATS = [*list(FORMATS)[:-1], pytest.param("GCXS", marks=pytest.mark.slow)]


def mostly_zeros(shape, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 100, shape) * (rng.random(shape) < 0.3)).astype(dtype)


def assert_same(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def never_densified(monkeypatch):
    for make in FORMATS.values():
        for method in ("toarray", "todense"):
            monkeypatch.setattr(type(make(np.eye(2))), method, None, raising=False)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int8", "bool"])
def test_sparse_times_dense(form, dtype, never_densified):
    a, b = mostly_zeros((7, 9), dtype), mostly_zeros((9, 5), dtype, 1)
    make, lefts, rights = FORMATS[form], [a[:, :4], a[:, 4:]], [b[:4], b[4:]]
    assert_same(panel_product([make(x) for x in lefts], rights, dtype), a @ b)
    assert_same(panel_product(lefts, [make(x) for x in rights], dtype), a @ b)
    assert_same(panel_product([make(a)], [b[:, :1]], dtype), a @ b[:, :1])
    assert_same(panel_product([make(a)], [np.stack([b, b])], dtype), a @ np.stack([b, b]))


@pytest.mark.parametrize("form", ["csr_array", "COO"])
@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_sparse_chunks_are_cast_before_they_are_multiplied(form, dtype):
    a, b = mostly_zeros((7, 9), "int8"), mostly_zeros((9, 5), "int8", 1)
    assert_same(panel_product([FORMATS[form](a)], [b], dtype), np.matmul(a, b, dtype=dtype))


def test_sparse_vectors_and_stacks():
    a, b = mostly_zeros((2, 7, 9)), mostly_zeros((9, 5), seed=1)
    assert_same(panel_product([sparse.COO(a)], [b], float), a @ b)
    assert_same(panel_product([sparse.COO(a[0, :1])], [b], float), a[0, :1] @ b)
    assert_same(panel_product([a], [sparse.COO(b[:, :1])], float), a @ b[:, :1])


def test_a_fill_value_is_not_taken_for_zero():
    with pytest.raises(ValueError, match="fill"):
        panel_product([sparse.COO.from_numpy(np.eye(3), fill_value=1.0)], [np.eye(3)], float)


def test_casting_leaves_a_sparse_input_as_it_was():
    a = scipy.sparse.csr_array(([1, 2, 3], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert_same(panel_product([a], [np.eye(2)], float), np.array([[2.0, 4.0]]))
    assert a.indices.tolist() == [1, 0, 1]


def test_sparse_times_sparse_stays_sparse():
    dense = mostly_zeros((6, 6))
    a = scipy.sparse.csr_array(dense)
    panel = panel_product([a, a], [a, a], float)
    assert_same(add_blocks([panel, panel], float).toarray(), 4 * dense @ dense)


def test_a_panel_of_sparse_and_dense_chunks():
    dense = mostly_zeros((6, 6))
    a = scipy.sparse.csr_matrix(dense)
    assert_same(panel_product([a, dense], [a, dense], float), 2 * dense @ dense)


class OnDevice(NDArrayOperatorsMixin):
    """Has CuPy's manners: it never turns into a NumPy array by itself, and does no arithmetic with one."""

    __cuda_array_interface__ = None

    def __init__(self, host):
        self._host = host
        self.shape, self.ndim, self.dtype = host.shape, host.ndim, host.dtype

    @staticmethod
    def _apply(func, *args, **kwargs):
        def unwrap(arg):
            assert not isinstance(arg, np.ndarray) or func is np.asarray, "a host array met a device array"
            return tuple(map(unwrap, arg)) if isinstance(arg, tuple) else getattr(arg, "_host", arg)

        return OnDevice(func(*unwrap(args), **{name: unwrap(arg) for name, arg in kwargs.items()}))

    def __array__(self, *args, **kwargs):
        raise AssertionError("a chunk left the device")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return self._apply(ufunc, *args, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        if func is np.copyto:
            return np.copyto(args[0]._host, args[1], where=kwargs["where"]._host)
        return self._apply(func, *args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return OnDevice(self._host[index])

    def __setitem__(self, index, value):
        self._host[index] = getattr(value, "_host", value)

    def astype(self, dtype, copy=True):
        return OnDevice(self._host.astype(dtype, copy=copy))

    def view(self, dtype):
        return OnDevice(self._host.view(dtype))

    def get(self):
        return self._host


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    if not module.is_available():
        pytest.skip("needs a GPU")
    return module


@pytest.fixture(params=["imitation", "cupy"])
def to_device(request):
    return OnDevice if request.param == "imitation" else request.getfixturevalue("cupy").asarray


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_a_product_stays_on_the_device(to_device, dtype):
    a, b = mostly_zeros((7, 4), dtype), mostly_zeros((4, 5), dtype, 1)
    panel = panel_product([to_device(a), a], [to_device(b), to_device(b)], dtype)
    expected = np.tile(a, 4) @ np.tile(b, (4, 1))
    assert_same(add_blocks([panel, panel], dtype).get(), expected)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int64"])
def test_a_mixture_stays_on_the_device(to_device, dtype):
    blocks = [mostly_zeros((4, 5), dtype), mostly_zeros((3, 6), dtype, 1)]
    args = [2, -3], (4, 5), dtype, [np.arange(4)] * 2, [np.arange(5)] * 2, np.arange(4), np.arange(5)
    assert_same(combine([to_device(block) for block in blocks], *args).get(), combine(blocks, *args))


def test_a_task_lasts_until_its_kernels_have_run(monkeypatch):
    module = Mock()
    monkeypatch.setitem(sys.modules, "cupy", module)
    synchronize = module.cuda.get_current_stream.return_value.synchronize
    panel_product([np.eye(2)], [np.eye(2)], float)
    assert synchronize.call_count == 0
    add_blocks([panel_product([OnDevice(np.eye(2))], [OnDevice(np.eye(2))], float)] * 2, float)
    assert synchronize.call_count == 2


def test_sparse_chunks_on_a_gpu_are_refused():
    chunk_type = type("csr_matrix", (np.ndarray,), {"__module__": "cupyx.scipy.sparse._csr"})
    chunk = np.eye(2).view(chunk_type)
    for operand in (chunk, da.ones((2, 2)).map_blocks(np.copy, meta=chunk)):
        with pytest.raises(TypeError, match=r"b is of type cupyx.*sparse chunks on a GPU"):
            dask_ccam.matmul(np.eye(2), operand)


def test_cupy_chunks_are_decoded_on_the_gpu(cupy):
    a, b = mostly_zeros((8, 6)), mostly_zeros((6, 8), seed=1)
    x, y = (da.from_array(cupy.asarray(dense), chunks=4, asarray=False) for dense in (a, b))
    with dask_ccam.testing.lose_blocks([0]):
        result = dask_ccam.matmul(x, y, redundancy=1).compute(scheduler="sync")
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_allclose(result.get(), a @ b, atol=1e-8)


def sparse_operands(form, sparse_side, dtype="float64"):
    dense = mostly_zeros((11, 10), dtype), mostly_zeros((10, 9), dtype, 1)
    operands = [da.from_array(x, chunks=4) for x in dense]
    make = FORMATS[form]
    operands[sparse_side] = operands[sparse_side].map_blocks(make, meta=make(np.eye(1, dtype=dtype)))
    return *operands, dense[0] @ dense[1]


@pytest.mark.parametrize("form", DASK_FORMATS)
@pytest.mark.parametrize("sparse_side", [0, 1])
def test_matmul_of_sparse_chunks(form, sparse_side, never_densified):
    a, b, expected = sparse_operands(form, sparse_side)
    assert_same(dask_ccam.matmul(a, b).compute(scheduler="sync"), expected)


@pytest.mark.parametrize("form", DASK_FORMATS)
@pytest.mark.parametrize("sparse_side", [0, 1])
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_lost_block_of_a_sparse_product_is_decoded(form, sparse_side, dtype, never_densified):
    a, b, expected = sparse_operands(form, sparse_side, dtype)
    watch = _events.Watch(lambda: False)
    token = _events.watch.set(watch)
    try:
        with dask_ccam.testing.lose_blocks([0]):
            result = dask_ccam.matmul(a, b, redundancy=1).compute(scheduler="sync")
    finally:
        _events.watch.reset(token)
    np.testing.assert_allclose(result, expected, atol=1e-8)
    assert watch.counts["decoded_blocks"] == 3
    assert "recomputed_blocks" not in watch.counts


@pytest.mark.parametrize("form", ["csr_array", "COO"])
@pytest.mark.parametrize("sparse_side", [0, 1])
@ccam_cluster(workers=3)
async def test_sparse_chunks_on_a_cluster(c, s, *workers, form, sparse_side, never_densified):
    a, b, expected = sparse_operands(form, sparse_side)
    np.testing.assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), expected, atol=1e-8)
