"""Shared by the tests of products and their graphs."""

from collections import Counter
from contextlib import contextmanager

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.tokenize import tokenize
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from dask_ccam import _events
from dask_ccam._products.client.layer import ProductLayer
from dask_ccam._protocol.marks import find_marked


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def values(shape, dtype=float, seed=0):
    """Integers fill their whole range, so that sums wrap."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    real = rng.standard_normal(shape)
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def array(shape, chunks, dtype=float, seed=0):
    return da.from_array(values(shape, dtype, seed), chunks=chunks)


@st.composite
def chunkings(draw, shape):
    """Ragged, and with chunks of length zero."""
    cuts = (sorted(draw(st.lists(st.integers(0, length), max_size=3))) for length in shape)
    return tuple(tuple(np.diff([0, *cut, length]).tolist()) for cut, length in zip(cuts, shape))


def chunked(x, chunks):
    """`da.from_array`, which by itself merges some empty chunks."""
    name = "chunked-" + tokenize(x, chunks)
    indices = np.ndindex(*map(len, chunks))
    graph = {(name, *index): x[piece] for index, piece in zip(indices, da.core.slices_from_chunks(chunks))}
    return da.Array(graph, name, chunks, dtype=x.dtype)


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        scale = max(1.0, float(np.abs(expected).max(initial=0)))
        steps = 4 if expected.dtype == np.float16 else 2000
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=steps * np.finfo(expected.dtype).eps * scale
        )
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_blocks(x, expected):
    """Every block has its declared shape and dtype, and the right values."""
    x.dask.validate()
    keys = list(flatten(x.__dask_keys__()))
    graph = x.persist(scheduler="sync").dask
    for key, piece in zip(keys, da.core.slices_from_chunks(x.chunks), strict=True):
        block, part = graph[key], np.asarray(expected)[piece]
        assert (block.shape, block.dtype) == (part.shape, part.dtype)
    assert_close(x.compute(scheduler="sync"), expected)


def product_layers(x):
    return [layer for layer in x.__dask_graph__().layers.values() if isinstance(layer, ProductLayer)]


def plan_of(x):
    (layer,) = product_layers(x)
    return layer.plan


def optimized_tasks(x):
    return dict(x.__dask_optimize__(x.dask, x.__dask_keys__()))


def marks(tasks):
    return [task.mark for task in map(find_marked, tasks.values()) if task is not None]


@contextmanager
def counting():
    """The decodes of tasks that run in this thread."""
    counts = Counter()
    token = _events.watch.set(_events.Watch(lambda: False, counts))
    try:
        yield counts
    finally:
        _events.watch.reset(token)
