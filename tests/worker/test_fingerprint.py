"""A value's digest follows its contents and their places, survives a transfer, and never fails a task."""

import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray as xr
import zarr
from distributed.protocol import deserialize, serialize
from sklearn.linear_model import SGDClassifier

from dask_ccam._worker.fingerprint import fingerprint

SPARSE = [
    *(getattr(scipy.sparse, f"{name}_array") for name in ("csr", "csc", "coo", "bsr", "lil", "dok", "dia")),
    scipy.sparse.csr_matrix,
    sparse.COO.from_numpy,
    sparse.GCXS.from_numpy,
    sparse.DOK.from_numpy,
]


def assert_survives_a_transfer(chunk):
    copies = [pickle.loads(pickle.dumps(chunk, protocol)) for protocol in (4, 5)]
    copies.append(deserialize(*serialize(chunk)))
    assert fingerprint(chunk) is not None
    assert {fingerprint(copy) for copy in copies} == {fingerprint(chunk)}


def assert_all_differ(*chunks):
    assert len({fingerprint(chunk) for chunk in chunks} - {None}) == len(chunks)


@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[::2], np.s_[:, ::-1], np.s_[:0], np.s_[:1], np.s_[0, 0, ...]]
)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f8", ">f8", "M8[s]", "U3", np.dtype("i1,f8", align=True)])
def test_a_digest_survives_a_transfer(view, order, dtype):
    chunk = np.random.default_rng(0).integers(99, size=(70, 90)).astype(dtype, order=order)[view]
    assert_survives_a_transfer(chunk)


def test_a_digest_sees_one_changed_bit_and_swapped_rows():
    chunk = np.random.default_rng(0).random((200, 100))
    changed = chunk.copy()
    changed[77, 3] = np.nextafter(changed[77, 3], 2)
    assert_all_differ(chunk, changed, chunk[::-1].copy())


def test_a_change_in_place_is_seen():
    chunk = np.zeros(5)
    before = fingerprint(chunk)
    chunk[2] = 1
    assert fingerprint(chunk) != before


def frame(last):
    rows = pd.DataFrame({"n": [1, 2, last], "s": ["a", None, str(last)], "t": pd.to_datetime([0, 1, last])})
    return rows.assign(c=rows.s.astype("category"), m=rows.n.astype("Int64"), o=[{}, 1, last], k=rows.n + 1)


def cycle(last):
    items = [last]
    return items.append(items) or items


ANY_TYPE = {
    "frame": frame,
    "rows of a frame": lambda last: frame(last).iloc[1:],
    "indexed": lambda last: frame(last).set_index(["s", "t"]),
    "series": lambda last: frame(last).s,
    "dataset": lambda last: xr.Dataset({"v": ("x", [1, last])}, {"x": [0, 1]}),
    "records": lambda last: [{"name": "a" * 9, "n": n} for n in (1, last)],
    "objects": lambda last: np.array([None, last]),
    "extended": lambda last: np.array([1, 1 + last * np.finfo(np.longdouble).eps]),
    "fields": lambda last: np.array([(1, last)], "i4,O"),
    "instance": lambda last: SimpleNamespace(weights=np.arange(9)[::2], step=last),
    "model": lambda last: SGDClassifier(random_state=0).partial_fit([[0], [last]], [0, 1], classes=[0, 1]),
    "cycle": cycle,
}


@pytest.mark.parametrize("name", ANY_TYPE)
def test_a_value_of_any_type_has_a_digest(name):
    make = ANY_TYPE[name]
    assert fingerprint(make(3)) == fingerprint(make(3)) != fingerprint(make(4))
    assert_survives_a_transfer(make(3))


def test_reading_a_stored_array_does_not_change_it(tmp_path):
    zarr.save_array(tmp_path, np.ones(4))
    stored = zarr.open_array(tmp_path, mode="r")
    before = fingerprint(stored)
    assert stored[:].sum() == 4 and before is not None and fingerprint(stored) == before


@pytest.mark.parametrize("engine", ["netcdf4", "scipy", "zarr"])
def test_reading_a_dataset_or_sending_it_does_not_change_its_source(tmp_path, engine):
    dataset, path = xr.Dataset({"v": ("x", np.ones(4))}), tmp_path / "data"
    dataset.to_zarr(path, consolidated=False) if engine == "zarr" else dataset.to_netcdf(path, engine=engine)
    options = {"consolidated": False} if engine == "zarr" else {}
    graph = dict(xr.open_dataset(path, engine=engine, chunks=2, **options).v.data.dask)
    (source,) = (value for key, value in graph.items() if str(key).startswith("original"))
    copies = [pickle.loads(pickle.dumps(source)) for _ in range(20)]
    assert np.asarray(copies[0][(slice(2),)]).sum() == 2
    assert set(map(fingerprint, copies)) == {fingerprint(source)} != {None}


def test_only_python_objects_count_against_the_time_allowed():
    assert fingerprint(list(map(str, range(10**6))), seconds=0.001) is None
    assert fingerprint(np.ones(10**7), seconds=0.005) is not None


def test_the_same_bytes_in_another_shape_or_dtype_differ():
    chunk = np.arange(16).reshape(4, 4)
    assert_all_differ(chunk, chunk.T, chunk.reshape(2, 8), chunk.view("f8"), chunk.view("M8[s]"))


@pytest.mark.parametrize("make", SPARSE)
def test_the_same_sparse_values_in_other_places_differ(make):
    dense = np.diag([1.0, 2.0, 0.0])
    moved = np.roll(dense, 1, 0), np.roll(dense, 1, 1), np.pad(dense, (0, 1))
    assert_all_differ(*map(make, (dense, 2 * dense, *moved)))
    assert_survives_a_transfer(make(dense))


def test_a_fill_value_counts():
    assert_all_differ(*(sparse.COO([[0]], [5.0], shape=(3,), fill_value=fill) for fill in (0, 1)))


def test_how_scipy_stores_a_matrix_does_not_count():
    wide = np.array([2, 0], np.int64), np.array([0, 2], np.int64)
    unsorted = scipy.sparse.csr_array(([1.0, 2.0], *wide), shape=(1, 3))
    assert fingerprint(unsorted) == fingerprint(scipy.sparse.csr_array(np.array([[2.0, 0, 1]])))
    assert unsorted.indices.tolist() == [2, 0]


def test_a_mask_counts_and_what_lies_under_it_does_not():
    def masked(values, mask):
        return np.ma.masked_array(np.asfortranarray([values, values], float), [mask, mask])

    assert_all_differ(*(masked([0, 0], mask) for mask in ([0, 0], [0, 1], [1, 0])))
    assert fingerprint(masked([1, 9e36], [0, 1])) == fingerprint(masked([1, 2], [0, 1]))
    assert_survives_a_transfer(masked([1, 2], [0, 1]))
    assert_survives_a_transfer(np.ma.masked_array([1, 2]))


class BrokenMask(np.ma.MaskedArray):
    def filled(self, fill_value):
        raise MemoryError


@pytest.mark.parametrize("chunk", [(i for i in [1]), [threading.Lock()], BrokenMask([1])], ids=list("abc"))
def test_what_cannot_be_read_has_no_digest(chunk):
    assert fingerprint(chunk) is None
