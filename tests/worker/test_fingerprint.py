"""A chunk's digest follows its values and their places, survives a transfer, and never fails a task."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from distributed.protocol import deserialize, serialize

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


class Hostile:
    @property
    def data(self):
        raise RuntimeError


class BrokenMask(np.ma.MaskedArray):
    def filled(self, fill_value):
        raise MemoryError


@pytest.mark.parametrize(
    "chunk",
    [
        pd.Series({"data": np.ones(2), "other": 1}),
        pd.DataFrame({"data": [1, 2]}),
        np.array([None]),
        np.ones(2, np.longdouble),
        np.ones(2, "i4,O"),
        Hostile(),
        BrokenMask([1]),
        None,
    ],
    ids=lambda chunk: type(chunk).__name__,
)
def test_what_cannot_be_read_has_no_digest(chunk):
    assert fingerprint(chunk) is None
