"""A map waits for no s tasks of a group."""

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, process_cluster, totals, until
from distributed import wait
from graph_tools import array
from holding import Hold, die, frozen, role, sabotage
from numpy.testing import assert_allclose, assert_array_equal

from dask_ccam import map_blocks
from dask_ccam.testing import freeze

NO_RESCUE = {"ccam.rescue": False}
x = array((80, 6), (10, 6))
VALUES = x.compute()


def plain(*blocks):
    return lambda key, mark: bool(mark) and mark.role == "map" and mark.block[0] in blocks


@pytest.mark.parametrize(
    ("degree", "redundancy", "held", "mixtures"),
    [(2, 2, [0, 7], []), (2, 2, [3], [9]), (2, 1, [5], []), (3, 2, [1], [9])],
)
@ccam_cluster(workers=3, nthreads=12, config=NO_RESCUE)
async def test_tasks_held_forever_are_not_waited_for(c, s, *workers, degree, redundancy, held, mixtures):
    def matches(key, mark):
        return plain(*held)(key, mark) or (role("evaluation")(key, mark) and key[1] in mixtures)

    with Hold(workers, matches) as hold:
        z = map_blocks(np.square, x, degree=degree, redundancy=redundancy)
        assert_allclose(await c.compute(z + 1), VALUES**2 + 1, rtol=1e-10)
        assert len(hold.held) >= len(held)
        assert totals(s)["decoded_blocks"] >= len(held)
        await until(lambda: not s.tasks)  # the held tasks are cancelled


@ccam_cluster(workers=3, nthreads=12, config=NO_RESCUE)
async def test_another_function_waits_for_its_plain_task_without_an_error(c, s, *workers, caplog):
    with Hold(workers, plain(2)):
        future = c.compute(map_blocks(np.abs, x + 100, degree=1, redundancy=1))
        await until(lambda: totals(s)["refused_decodes"])
        assert not future.done()
    assert_array_equal(await future, VALUES + 100)
    await until(lambda: totals(s)["recomputed_blocks"])
    assert not totals(s)["decoded_blocks"]
    assert "InaccurateDecode" not in caplog.text


@ccam_cluster(workers=3, nthreads=12, config=NO_RESCUE)
async def test_a_slice_is_coded_among_the_blocks_that_it_needs(c, s, *workers):
    with Hold(workers, plain(3)):
        z = map_blocks(np.square, x, degree=2, redundancy=2)[20:60]
        assert_allclose(await c.compute(z), VALUES[20:60] ** 2, rtol=1e-10, atol=1e-11)
    assert [(row["k"], row["n"]) for row in plugin_of(s).history.groups] == [(8, 10)]


@ccam_cluster(workers=3)
async def test_auto_starts_no_race(c, s, *workers):
    assert_array_equal(await c.compute(map_blocks(np.square, x, degree=2)), VALUES**2)
    assert not plugin_of(s).history.groups


@pytest.mark.parametrize("redundancy", [1, 2])
@ccam_cluster(workers=3)
async def test_the_functions_error_reaches_the_user(c, s, *workers, redundancy):
    z = map_blocks(lambda b: b[:, 99], x, degree=2, redundancy=redundancy, dtype=float)
    future = c.compute(z)
    with pytest.raises(IndexError, match="99"):
        await future
    await c.cancel(future)


@ccam_cluster(workers=3)
async def test_a_cancelled_map_leaves_nothing_and_runs_again(c, s, *workers):
    z = map_blocks(np.square, array((240, 6), (10, 6)) + 1, degree=2, redundancy=2)
    with Hold(workers, role("map")) as hold:
        future = c.compute(z)
        await until(lambda: hold.held)
        await future.cancel()
        await until(lambda: not s.tasks and not plugin_of(s).leftovers())
    assert_allclose(await c.compute(z), z.compute(scheduler="sync"), rtol=1e-9, atol=1e-10)


@ccam_cluster(workers=4, config={"distributed.comm.timeouts.connect": "5s"})
async def test_a_worker_dies_in_the_middle(c, s, *workers):
    sabotage(workers[:1], role("map", "evaluation"), die)
    future = c.compute(map_blocks(np.square, x + 1, degree=2, redundancy=2))
    assert_allclose(await future, (VALUES + 1) ** 2, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("redundancy", [1, 2])
@ccam_cluster(workers=9, nthreads=2, config=NO_RESCUE)
async def test_the_code_alone_outlives_a_frozen_worker(c, s, *workers, redundancy):
    source = c.persist(x)
    await wait(source)
    await c.replicate(source)
    with frozen(workers[0]):
        future = c.compute(map_blocks(np.square, source, degree=2, redundancy=redundancy))
        assert_allclose(await future, VALUES**2, rtol=1e-10, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("redundancy", ["auto", 1, 2])
def test_a_frozen_process_is_not_waited_for(redundancy):
    data = da.random.default_rng(0).random((1700, 20), chunks=(100, 20))
    expected = data.map_blocks(lambda b: b.T @ b, chunks=(20, 20)).compute(scheduler="sync")
    with process_cluster(workers=3) as client:
        z = map_blocks(lambda b: b.T @ b, data, degree=2, redundancy=redundancy, chunks=(20, 20))
        with freeze(client, 0):
            future = client.compute(z)
            assert_allclose(future.result(timeout=60), expected, rtol=1e-10)
        del future
