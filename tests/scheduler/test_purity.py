"""Writes are recognised wherever they hide, and a chunk's digest follows its values."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from dask._task_spec import convert_legacy_graph

from dask_ccam._scheduler.purity import has_effects
from dask_ccam._worker.fingerprint import fingerprint


def effects_in(collection, optimize):
    if optimize:
        (collection,) = dask.optimize(collection)
    return sum(map(has_effects, convert_legacy_graph(dict(collection.__dask_graph__())).values()))


@pytest.mark.parametrize("optimize", [False, True])
def test_every_write_is_found(tmp_path, optimize):
    xarray = pytest.importorskip("xarray")
    x = da.ones((4, 4), chunks=2) + 1
    writes = [
        da.store(x, np.empty((4, 4)), compute=False),
        da.to_zarr(x, tmp_path / "a.zarr", compute=False),
        xarray.Dataset({"x": (("i", "j"), x)}).to_zarr(
            tmp_path / "b.zarr", compute=False, consolidated=False
        ),
        dask.delayed([dask.delayed(np.save)("file", block) for block in x.to_delayed().flat]),
    ]
    for write in writes:
        assert effects_in(write, optimize) >= 4


@pytest.mark.parametrize("optimize", [False, True])
def test_reading_and_arithmetic_are_pure(tmp_path, optimize):
    da.ones((4, 4), chunks=2).to_zarr(tmp_path / "a.zarr")
    x = da.from_zarr(tmp_path / "a.zarr") * da.random.default_rng(0).random((4, 4), chunks=3)
    assert effects_in(da.cov(x).sum(), optimize) == 0


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::2], np.s_[:, ::-1], np.s_[:0]])
@pytest.mark.parametrize("order", "CF")
def test_a_digest_survives_a_transfer(view, order):
    chunk = np.asarray(np.random.default_rng(0).random((70, 90)), order=order)[view]
    assert fingerprint(chunk) == fingerprint(pickle.loads(pickle.dumps(chunk, protocol=5)))


def test_a_digest_sees_one_changed_bit_and_swapped_rows():
    chunk = np.random.default_rng(0).random((200, 100))
    changed = chunk.copy()
    changed[77, 3] = np.nextafter(changed[77, 3], 2)
    assert len({fingerprint(chunk), fingerprint(changed), fingerprint(chunk[::-1].copy())}) == 3
