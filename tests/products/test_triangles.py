import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from graph_tools import assert_blocks, assert_close, optimized_tasks, plan_of, values

from dask_ccam import matmul
from dask_ccam._kernels.triangles import pack_triangle, unpack_triangle
from dask_ccam._protocol.marks import find_marked
from dask_ccam.testing import lose_blocks


@pytest.mark.parametrize("side", [1, 31, 32, 33, 100])
def test_a_packed_triangle_unpacks_to_the_same_bits(side):
    half = values((side, side), complex)
    half[0, -1] = np.nan
    matrix = half + half.T
    assert unpack_triangle(pack_triangle(matrix), side).tobytes() == matrix.tobytes()


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", "i4"])
def test_partial_sums_of_a_symmetric_block_are_halved(dtype, outer):
    x = values((18, 530), dtype)
    a = da.from_array(x.T, chunks=(-1, 2)) if outer else da.from_array(x, chunks=(2, -1))
    z = matmul(a, a.T) if outer else matmul(a.T, a)
    assert_blocks(z, x.T @ x)
    tasks = optimized_tasks(z)
    partial = [key for key, task in tasks.items() if (spec := find_marked(task)) and not spec.mark.final]
    sizes = {part.size for part in dask.get(tasks, partial)}
    assert sizes and max(sizes) < 0.55 * 530**2


@pytest.mark.parametrize(("redundancy", "lost"), [("auto", []), (1, []), (1, [0]), (1, [1])])
def test_only_large_blocks_on_the_diagonal_are_triangles(redundancy, lost):
    x = values((9, 810))
    a = da.from_array(x, chunks=(3, 400))
    with lose_blocks(lost):
        z = matmul(a.T, a, redundancy=redundancy)
    assert [block for block in np.ndindex(3, 3) if plan_of(z).sums_triangles(block)] == [(0, 0), (1, 1)]
    assert_close(z.compute(), x.T @ x)


def test_a_block_of_unknown_size_stays_whole():
    x = values((900, 6))
    a = da.from_array(x, chunks=(-1, 2))
    a = a[a[:, 0] > 0]
    z = matmul(a, a.T)
    assert not plan_of(z).sums_triangles((0, 0))
    assert_close(z.compute(), x[x[:, 0] > 0] @ x[x[:, 0] > 0].T)


def test_a_chunk_of_an_undeclared_type_is_added_to_triangles():
    def one_sparse(chunk, block_id):
        return scipy.sparse.csr_array(chunk) if block_id[0] == 1 else chunk

    x = values((18, 400))
    a = da.from_array(x, chunks=(2, -1)).map_blocks(one_sparse, meta=x[:0, :0])
    z = matmul(a.T, a)
    assert plan_of(z).sums_triangles((0, 0))
    assert_close(z.compute(), x.T @ x)
