"""Any chunk comes back bit for bit from its stripe, also after Dask has moved or spilled the others."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray as xr
from dask.sizeof import sizeof
from distributed.protocol import deserialize_bytes, serialize_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam import DataLost
from dask_ccam._resident.packing import pack, split
from dask_ccam._resident.parity import encode_parity, rebuild_chunk

PADDED = np.dtype([("a", "u1"), ("b", [("c", "<i2"), ("d", ">f8")], 2)], align=True)
DTYPES = [
    *("?", "i1", ">u2", "i8", "f2", ">f4", "f8", ">c16", "g", ">M8[ns]", "m8[D]", "S3", ">U2", "V5"),
    [("a", "u1"), ("b", ">f8")],
    PADDED,
]
LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: x[::-2] if x.ndim else x,
    lambda x: x.T,
    lambda x: np.broadcast_to(x, (3, *x.shape)),
]


def moved(value):
    return deserialize_bytes(serialize_bytes(value))


def rebuilt(chunks, parities, lost, travels=moved):
    """The chunks among the `lost` blocks of their stripe, by index."""
    k = len(chunks)
    coded = encode_parity([moved(pack(chunk)) for chunk in chunks], range(k, k + parities)).values()
    blocks = [*(split(travels(chunk)) for chunk in chunks), *coded]
    basis = [i for i in range(k + parities) if i not in lost][:k]
    return {i: rebuild_chunk(basis, [moved(blocks[j]) for j in basis], i) for i in lost if i < k}


def fields_of(array):
    """The bytes of an array, but for the gaps between its fields."""
    if array.dtype.names:
        return [fields_of(array[name]) for name in array.dtype.names]
    return np.ascontiguousarray(array.view(f"V{array.itemsize}")).tobytes()


@st.composite
def arrays(draw):
    dtype, rng = np.dtype(draw(st.sampled_from(DTYPES))), np.random.default_rng(draw(st.integers(0, 99)))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 5, 11]), max_size=4))
    noise = rng.integers(0, 2 if dtype.kind == "b" else 256, np.prod(shape, dtype=int) * dtype.itemsize, "u1")
    array = draw(st.sampled_from(LAYOUTS))(noise.view(dtype).reshape(shape))
    # Dask cannot send a masked array of long doubles.
    if dtype.kind in "biufc" and dtype != np.longdouble and draw(st.booleans()):
        mask = draw(st.sampled_from([np.ma.nomask, rng.random(array.shape) < 0.5]))
        return np.ma.MaskedArray(array, mask, fill_value=1, hard_mask=draw(st.booleans()))
    return array


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(arrays(), min_size=1, max_size=6), st.integers(1, 3), st.data())
def test_arrays_of_any_type_and_shape_survive_any_losses(chunks, parities, data):
    lost = data.draw(st.permutations(range(len(chunks) + parities)))[:parities]
    for i, found in rebuilt(chunks, parities, lost).items():
        chunk = chunks[i]
        assert (type(found), found.dtype, found.shape) == (type(chunk), chunk.dtype, chunk.shape)
        assert fields_of(np.ma.getdata(found)) == fields_of(np.ma.getdata(chunk))
        assert found.flags.writeable or not chunk.flags.writeable
        if np.ma.isMaskedArray(chunk):
            assert (found.hardmask, found.fill_value) == (chunk.hardmask, chunk.fill_value)
            assert (found.mask.shape, found.mask.tobytes()) == (chunk.mask.shape, chunk.mask.tobytes())


N = 6000


def words(rng, count=N):
    return [f"wörd {i}" if i % 7 else None for i in rng.integers(0, 10**6, count)]


def frame(rng):
    columns = {
        "float": rng.random(N),
        "nullable": pd.array(rng.integers(0, 9, N)).take(rng.integers(-1, N, N), allow_fill=True),
        "object": pd.Series(words(rng), dtype=object),
        "arrow": pd.array(words(rng), "string[pyarrow]"),
        "arrow numbers": pd.array(rng.random(N), "double[pyarrow]"),
        "category": pd.Categorical(rng.choice(list("abc"), N)),
        "time": pd.to_datetime(rng.integers(0, 10**18, N), utc=True),
    }
    return pd.DataFrame(columns).assign(later=rng.random(N))


def unsorted(rng):
    return scipy.sparse.csr_array((rng.random(N), rng.permutation(N), [0, N // 2, N]), (2, N))


CODED = {
    "frame": frame,
    "frame slice": lambda rng: frame(rng).iloc[1003:5001],
    "frame stride": lambda rng: frame(rng).iloc[::-2],
    "frame in pieces": lambda rng: pd.concat([frame(rng)[:2001], frame(rng)[3003:]]),
    "multi-index": lambda rng: frame(rng).set_index(["category", "time"]),
    "series": lambda rng: frame(rng).arrow[5:],
    "index": lambda rng: pd.Index(rng.random(N)),
    "objects": lambda rng: np.array(words(rng), object).reshape(2, -1).T,
    "strings": lambda rng: np.array(words(rng), np.dtypes.StringDType(na_object=None)),
    "matrix": lambda rng: rng.random((N, 2)).view(np.matrix).T,
    "records": lambda rng: np.rec.fromarrays([rng.random(N), rng.random(N).astype(">f4")])[::2],
    "csr": lambda rng: scipy.sparse.random(99, 99, 0.5, "csr", random_state=rng),
    "pydata": lambda rng: sparse.COO(np.triu(rng.random((99, 99)))),
    "xarray": lambda rng: xr.Dataset({"t": (("x", "y"), rng.random((N, 2)))}, {"x": np.arange(N)}),
    "bytes": lambda rng: rng.bytes(8 * N),
    "bytearray": lambda rng: bytearray(rng.bytes(8 * N)),
    "nested": lambda rng: {"w": [rng.random(N)] * 2, "b": (rng.random((N, 3)).astype(">f8")[:, 1], "text")},
}
COPIED = {
    "unsorted csr": unsorted,
    "list": words,
    "dicts": lambda rng: np.array([{"n": word} for word in words(rng, 99)]),
    "nothing": lambda rng: None,
    "empty frame": lambda rng: frame(rng)[:0],
}


def assert_same(found, chunk):
    assert type(found) is type(chunk)
    if isinstance(chunk, pd.DataFrame | pd.Series | pd.Index):
        pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(chunk), check_exact=True)
    elif isinstance(chunk, xr.Dataset):
        xr.testing.assert_identical(found, chunk)
    elif hasattr(chunk, "todense"):
        np.testing.assert_array_equal(found.todense(), chunk.todense(), strict=True)
    else:
        assert getattr(found, "dtype", None) == getattr(chunk, "dtype", None)
        np.testing.assert_equal(found, chunk)


def read(chunk):
    """Libraries fill caches and tidy up in place when an object is only read."""
    repr(chunk)
    if isinstance(chunk, pd.DataFrame):
        chunk.describe(), chunk.index.is_unique, chunk.to_numpy()
    elif scipy.sparse.issparse(chunk):
        chunk.max()
    return chunk


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("kind", CODED | COPIED)
def test_every_kind_of_chunk_survives(kind):
    chunks = [(CODED | COPIED)[kind](np.random.default_rng(seed)) for seed in range(3)]
    for travels in (moved, lambda chunk: pickle.loads(pickle.dumps(chunk, 5)), read):
        for i, found in rebuilt(chunks, 2, [0, 2], travels).items():
            assert_same(found, chunks[i])


@pytest.mark.parametrize("kind", CODED)
def test_a_parity_is_about_the_size_of_one_chunk(kind):
    packed = [pack(CODED[kind](np.random.default_rng(seed))) for seed in range(4)]
    (parity,) = encode_parity(packed, [4]).values()
    assert parity.data.nbytes <= sizeof(parity) < 0.3 * sum(map(sizeof, packed))


def test_a_changed_chunk_is_left_out_or_named():
    chunks = list(np.random.default_rng(0).random((3, 50)))
    parities = encode_parity(list(map(pack, chunks)), [3, 4]).values()
    blocks = [split(chunks[1]), split(chunks[2] + 1), *parities]
    np.testing.assert_array_equal(rebuild_chunk([1, 2, 3, 4], blocks, 0), chunks[0])
    with pytest.raises(DataLost, match="in place"):
        rebuild_chunk([1, 2, 3], blocks[:3], 0)
