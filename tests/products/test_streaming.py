"""Large products hand their panels out as threads come free, and drop the copies that they have read."""

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, until
from distributed import futures_of, wait
from holding import Hold, die, frozen, operands, role, sabotage
from numpy.testing import assert_allclose

import dask_ccam
from dask_ccam import _tuning as tuning


@pytest.fixture(autouse=True)
def stream_small_panels(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_PANEL_BYTES", 0)


async def persisted(c, rows=6, columns=5):
    a, b, expected = operands(rows, columns)
    a, b = c.persist([a, b])
    await wait([a, b])
    return a, b, expected


@pytest.mark.parametrize("grid", [(6, 5, 1), (5, 6, 3), (2, 2, 24), (1, 20, 2)])
@ccam_cluster(workers=3)
async def test_each_sweep_gives_numpys_answer(c, s, *workers, grid):
    a, b, expected = operands(*grid)
    assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)


@ccam_cluster(workers=2)
async def test_panels_wait_on_the_scheduler_and_a_new_worker_takes_them(c, s, *workers):
    a, b, expected = await persisted(c)
    with Hold(workers, role("panel")) as hold:
        future = c.compute(dask_ccam.matmul(a, b))
        await until(lambda: len(s.queued) >= 20)
        async with start_worker(s) as newcomer:
            await until(lambda: newcomer.state.executed_count >= 20)
            hold.free.set()
            assert_allclose(await future, expected)


@ccam_cluster(workers=3)
async def test_queued_panels_do_not_wait_for_a_frozen_holder(c, s, *workers):
    a, b, expected = await persisted(c)
    with Hold(workers, role("panel")) as hold:
        future = c.compute(dask_ccam.matmul(a, b))
        await until(lambda: s.queued and len(hold.held) == len(workers))
        with frozen(max(workers, key=lambda worker: len(worker.data))):
            hold.free.set()
            assert_allclose(await future, expected)


@ccam_cluster(workers=3)
async def test_queued_panels_outlive_a_worker(c, s, *workers):
    a, b, expected = await persisted(c)
    sabotage(workers[:1], role("panel"), die)
    assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
    assert len(s.workers) == 2


@ccam_cluster(workers=2)
async def test_queued_panels_finish_without_the_plugin(c, s, *workers):
    a, b, expected = await persisted(c)
    with Hold(workers, role("panel")):
        future = c.compute(dask_ccam.matmul(a, b))
        await until(lambda: s.queued)
        await dask_ccam.uninstall(c)
    assert_allclose(await future, expected)


@ccam_cluster(workers=2)
async def test_queued_panels_can_be_cancelled(c, s, *workers):
    a, b, _ = await persisted(c)
    with Hold(workers, role("panel")):
        future = c.compute(dask_ccam.matmul(a, b))
        await until(lambda: s.queued)
        await future.cancel()
        await until(lambda: not s.queued and not plugin_of(s).busy)


@ccam_cluster(workers=3, config={"distributed.scheduler.worker-saturation": "inf"})
async def test_nothing_is_queued_where_queuing_is_off(c, s, *workers):
    a, b, expected = await persisted(c)
    assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
    assert not [step for step in s.transition_log if step.finish == "queued"]


def with_manager(running):
    """The manager runs too seldom to drop anything itself."""
    prefix = "distributed.scheduler.active-memory-manager"
    return {f"{prefix}.start": running, f"{prefix}.interval": "1h"}


async def copies_after_a_product(c, s, a, b, expected):
    """Of each left chunk, all of which start out on every worker."""
    await c.replicate(futures_of(a))
    assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
    return [len(s.tasks[future.key].who_has) for future in futures_of(a)]


@ccam_cluster(workers=3, config=with_manager(True))
async def test_copies_of_inputs_are_dropped_but_never_the_last(c, s, *workers):
    a, b, expected = await persisted(c)
    copies = await copies_after_a_product(c, s, a, b, expected)
    assert min(copies) == 1
    assert_allclose(await c.compute(a @ b), expected)


@ccam_cluster(workers=3, config=with_manager(False))
async def test_copies_stay_where_the_memory_manager_is_off(c, s, *workers):
    assert set(await copies_after_a_product(c, s, *await persisted(c))) == {3}


@ccam_cluster(workers=3, config=with_manager(True))
async def test_copies_of_scattered_data_stay(c, s, *workers):
    left, right = np.arange(48.0 * 8).reshape(48, 8), np.ones((8, 40))
    chunks = await c.scatter({("left", i, 0): rows for i, rows in enumerate(np.split(left, 6))})
    a = da.Array(chunks, "left", ((8,) * 6, (8,)), dtype=float)
    assert set(await copies_after_a_product(c, s, a, da.from_array(right, 8), left @ right)) == {3}
