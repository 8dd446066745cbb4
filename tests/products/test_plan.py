import dask
import dask.array as da
import numpy as np
import pytest
from graph_tools import quick
from hypothesis import given
from hypothesis import strategies as st

from dask_ccam import matmul
from dask_ccam._products.client.plan import MAX_GROUP_BLOCKS, MAX_PANEL_LENGTH, Settings, plan
from dask_ccam._products.client.product import Operand, Product

MiB = 2**20


def product(grid, chunk):
    (rows, inner, columns), dtype = ((size,) * count for count, size in zip(grid, chunk)), np.dtype(float)
    return Product(Operand("a", (rows, inner), dtype), Operand("b", (inner, columns), dtype), dtype)


@pytest.mark.parametrize(
    ("grid", "chunk", "panels"),
    [
        ((4, 4, 4), (900, 900, 900), 1),
        ((8, 8, 8), (1000, 1000, 1000), 2),
        ((1, 16, 1), (1000, 8000, 1000), 16),  # tall and skinny: no chunk has to move
        ((20, 10, 1), (1000, 1000, 1), 10),  # nor for a matrix times a vector
        ((2, 8, 2), (200, 200, 200), 4),  # few blocks, yet enough tasks
        ((32, 32, 32), (2, 2, 2), 1),
        ((8, 100, 8), (2, 2, 2), 4),
    ],
)
def test_panels(grid, chunk, panels):
    assert len(plan(product(grid, chunk), Settings()).panels) == panels


@pytest.mark.parametrize(
    ("grid", "shape"),
    [((3, 2), (3, 2)), ((8, 8), (2, 4)), ((9, 1), (5, 1)), ((1, 24), (1, 8)), ((1, 1), (1, 1))],
)
def test_groups(grid, shape):
    planned = plan(product((grid[0], 1, grid[1]), (10, 10, 10)), Settings(redundancy=1))
    assert (planned.group_shape, planned.redundancy) == (shape, 1)


@quick(200)
@given(st.tuples(*[st.integers(1, 40)] * 3), st.tuples(*[st.sampled_from([1, 30, 1000, 3000])] * 3))
def test_plans_are_bounded_and_cover_everything(grid, chunk):
    described = product(grid, chunk)
    planned = plan(described, Settings(redundancy=2))
    assert [inner for panel in planned.panels for inner in panel] == list(range(grid[1]))
    longest, pair = max(map(len, planned.panels)), sum(described.chunk_bytes)
    assert longest <= MAX_PANEL_LENGTH
    assert longest * pair <= max(64 * MiB, pair, 2 * described.block_bytes)
    groups = list(planned.groups())
    blocks = [block for group in groups for row in group.blocks for block in row]
    assert sorted(blocks) == list(np.ndindex(described.grid))
    assert all(group.k <= MAX_GROUP_BLOCKS for group in groups)


def test_task_memory_does_not_grow_with_the_inner_axis():
    short, long = (plan(product((8, n, 8), (1000,) * 3), Settings(redundancy=1)) for n in (8, 80))
    assert (short.panel_memory, short.group_memory) == (long.panel_memory, long.group_memory)


def test_large_blocks_get_smaller_groups():
    assert np.prod(plan(product((8, 8, 8), (4000,) * 3), Settings(redundancy=1)).group_shape) <= 3


@pytest.mark.parametrize("limit", [24, 30, 45, 60])
def test_a_plan_shrinks_to_fit(limit):
    planned = plan(product((8, 8, 8), (1024,) * 3), Settings(redundancy=1, task_bytes=limit * MiB))
    assert planned.redundancy == 1
    assert planned.panel_memory <= planned.group_memory <= limit * MiB


def test_a_plan_that_cannot_fit_is_refused_with_the_figures():
    x = da.ones((8192, 8192), chunks=1024)
    figures = r"24.00 MiB \(chunks of 8.00 MiB and 8.00 MiB, a result of 8.00 MiB\).*task-memory is 20.00 MiB"
    with dask.config.set({"ccam.task-memory": "20 MiB"}), pytest.raises(MemoryError, match=figures):
        matmul(x, x)
