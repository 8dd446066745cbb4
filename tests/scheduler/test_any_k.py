"""A group finishes on any k of its n blocks, whatever the user does meanwhile."""

import asyncio
import logging

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, totals, until
from distributed import Client, KilledWorker, wait
from holding import Hold, die, operands, plain_block, role, sabotage
from numpy.testing import assert_allclose

import dask_ccam
from dask_ccam._codes import InaccurateDecode
from dask_ccam._compat.task_spec import Task

NO_RESCUE = {"ccam.rescue": False}


def raising(error):
    async def replace(worker, key):
        def fail():
            raise error

        worker.state.tasks[key].run_spec = Task(key, fail)

    return replace


@pytest.mark.parametrize("held", [[(0, 0)], [(0, 1), (2, 0)], [(1, 0), (1, 1)]])
@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_blocks_held_forever_are_decoded(c, s, *workers, held):
    a, b, expected = operands()
    with Hold(workers, plain_block(*held)):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=len(held))), expected)
        assert totals(s)["decoded_blocks"] >= len(held)
        await until(lambda: not s.tasks)  # the held tasks are cancelled


@ccam_cluster(workers=4, nthreads=4, config=NO_RESCUE)
async def test_a_block_of_many_panels_is_decoded(c, s, *workers):
    a, b, expected = operands(rows=2, columns=1, inner=70, size=4)
    first_panel = lambda key, mark: plain_block((1, 0))(key, mark) and mark.inner == 0  # noqa: E731
    with Hold(workers, first_panel) as hold:
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), expected)
    assert "panel" in hold.held[0][1][0]
    assert totals(s)["decoded_blocks"] >= 1


@pytest.mark.parametrize("code", ["polynomial", "rkrp-nonsystematic"])
@ccam_cluster(workers=6)
async def test_a_code_without_plain_blocks_runs_none(c, s, *workers, code):
    a, b, expected = operands(rows=2)
    with Hold(workers, role("panel")) as hold:
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, code=code, redundancy=1)), expected)
    assert not hold.held
    assert totals(s)["decoded_blocks"] == 4


@ccam_cluster(workers=8)
async def test_a_groups_blocks_go_to_distinct_workers(c, s, *workers):
    a, b, expected = operands()
    with Hold(workers, role("panel", "parity")) as hold:
        future = c.compute(dask_ccam.matmul(a, b, redundancy=2))
        await until(lambda: len(hold.held) == 8)
        assert len({worker for worker, _ in hold.held}) == 8
    assert_allclose(await future, expected)


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_computing_a_product_again_after_its_descendant(c, s, *workers):
    a, b, expected = operands()
    x = dask_ccam.matmul(a, b, redundancy=2)
    with Hold(workers, plain_block((0, 0))):
        y = c.persist(x + 1)
        await wait(y)
        assert_allclose(await c.compute(x), expected)
    assert_allclose(await c.compute(y), expected + 1)


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_a_shared_product_keeps_its_lineage_when_one_client_leaves(c, s, *workers):
    a, b, expected = operands()
    x = dask_ccam.matmul(a, b, redundancy=1)
    with Hold(workers, plain_block((0, 0))):
        async with Client(s.address, asynchronous=True, set_as_default=False) as other:
            theirs, ours = other.persist(x), c.persist(x)
            await until(lambda: (x.name, 0, 0) in s.tasks and len(s.tasks[x.name, 0, 0].who_wants) == 2)
            await wait(ours)
            del theirs
    (holder,) = s.tasks[x.name, 0, 0].who_has
    await next(worker for worker in workers if worker.address == holder.address).close()
    assert_allclose(await c.compute(ours), expected)


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_resubmitting_during_a_decode_is_silent(c, s, *workers, caplog):
    a, b, expected = operands()
    x = dask_ccam.matmul(a, b, redundancy=1)
    logger = logging.getLogger("distributed.scheduler")
    logger.addHandler(caplog.handler)
    with Hold(workers, plain_block((0, 0))):
        with Hold(workers, role("decode")) as decodes:
            first = c.persist(x)
            await until(lambda: decodes.held)
            second = c.compute(x.sum())
            await until(lambda: second.key in s.tasks)
        assert_allclose(await second, expected.sum())
        assert_allclose(await c.compute(first), expected)
    logger.removeHandler(caplog.handler)
    assert "run_spec" not in caplog.text


@pytest.mark.parametrize("how", ["cancel", "restart"])
@ccam_cluster(workers=4, config=NO_RESCUE)
async def test_nothing_outlives_a_slice_that_ends_during_a_decode(c, s, *workers, how):
    a, b, _ = operands()
    with Hold(workers, plain_block((0, 0))), Hold(workers, role("decode")) as decodes:
        future = c.compute(dask_ccam.matmul(a, b, redundancy=1)[:8])
        await until(lambda: decodes.held)
        ending = asyncio.ensure_future(
            c.cancel(future) if how == "cancel" else c.restart(wait_for_workers=False)
        )
        await until(lambda: not s.tasks)
    await ending


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_decoding_survives_delayed(c, s, *workers):
    a, b, expected = operands()
    with Hold(workers, plain_block((1, 1))):
        result = await c.compute(dask.delayed(np.sum)(dask_ccam.matmul(a, b, redundancy=1)))
    assert_allclose(result, expected.sum())
    assert totals(s)["decoded_blocks"] >= 1


@pytest.mark.parametrize("fault", [raising(ValueError()), raising(MemoryError()), die])
@ccam_cluster(workers=6, nthreads=6, config={"distributed.scheduler.allowed-failures": 1})
async def test_a_failing_parity_is_only_lost(c, s, *workers, fault):
    a, b, expected = operands(rows=2)
    sabotage(workers, role("parity", "encode"), fault)
    with Hold(workers, role("panel")):
        future = c.compute(dask_ccam.matmul(a, b, redundancy=1))
        await until(lambda: any(running._lost for running in plugin_of(s).races))
    assert_allclose(await future, expected)
    assert len(s.workers) == (5 if fault is die else 6)  # it gets no second worker to kill


@ccam_cluster(workers=4, worker_kwargs={"memory_limit": "40 MB"}, config={
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
})  # fmt: skip
async def test_a_parity_that_would_not_fit_is_left_out(c, s, *workers):
    a, b, expected = operands(rows=4, size=600)
    with dask.config.set({"optimization.fuse.active": False}):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1).sum()), expected.sum())
    assert totals(s)["parity_blocks"] == 0
    assert "MB" in totals(s)["products"][-1]["reason"]


def spoil_last_row(block, block_id=None):
    if block_id[0] == 2:
        raise ZeroDivisionError("bad input")
    return block


@ccam_cluster()
async def test_a_bad_input_fails_only_those_who_need_it(c, s, *workers):
    a, b, expected = operands()
    x = dask_ccam.matmul(a.map_blocks(spoil_last_row, meta=a._meta), b, redundancy=2)
    assert_allclose(await c.compute(x[:16]), expected[:16])
    future = c.compute(x)
    with pytest.raises(ZeroDivisionError, match="bad input"):
        await future
    await c.cancel(future)


@ccam_cluster(workers=8, config={"distributed.scheduler.allowed-failures": 1} | NO_RESCUE)
async def test_a_block_that_kills_its_workers_is_decoded(c, s, *workers):
    a, b, expected = operands(rows=2)
    sabotage(workers, plain_block((0, 0)), die)
    x = dask_ccam.matmul(a, b, redundancy=1)
    with Hold(workers, role("parity")):
        future = c.compute(x)
        await until(lambda: len(s.workers) == 7 and s.tasks[x.name, 0, 0].state == "no-worker")
    assert_allclose(await future, expected)
    assert len(s.workers) == 7


@ccam_cluster(workers=8, config={"distributed.scheduler.allowed-failures": 1} | NO_RESCUE)
async def test_more_faults_than_the_code_covers_end_as_in_plain_dask(c, s, *workers):
    a, b, _ = operands(rows=2)
    sabotage(workers, plain_block((0, 0), (1, 1)), die)
    future = c.compute(dask_ccam.matmul(a, b, redundancy=1))
    with pytest.raises(KilledWorker):
        await future
    await c.cancel(future)


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_a_rejected_decode_waits_for_the_plain_block(c, s, *workers):
    a, b, expected = operands()
    sabotage(workers, role("decode"), raising(InaccurateDecode("too inexact")))
    with Hold(workers, plain_block((0, 0))):
        future = c.compute(dask_ccam.matmul(a, b, redundancy=1))
        await until(lambda: any(running._rejected for running in plugin_of(s).races))
        assert not future.done()
    assert_allclose(await future, expected)
    await until(lambda: totals(s)["recomputed_blocks"] >= 1)
    assert totals(s)["decoded_blocks"] == 0


@ccam_cluster(workers=8, config=NO_RESCUE)
async def test_a_worker_lost_during_a_decode(c, s, *workers):
    a, b, expected = operands()
    with Hold(workers, plain_block((0, 0))):
        with Hold(workers, role("decode")) as decodes:
            future = c.compute(dask_ccam.matmul(a, b, redundancy=2))
            await until(lambda: decodes.held)
            decodes.held[0][0].batched_stream.comm.abort()
            await until(lambda: len(s.workers) == 7)
        assert_allclose(await future, expected)


@ccam_cluster(workers=4, nthreads=3, config=NO_RESCUE)
async def test_chained_products_and_store(c, s, *workers):
    a, b, expected = operands(rows=2)
    x = dask_ccam.matmul(a, b, redundancy=1)
    with Hold(workers, plain_block((0, 1))):
        stored = await c.compute(
            da.store(dask_ccam.matmul(x, x + 1, redundancy=1), Sink(), lock=False, compute=False)
        )
    del stored
    assert_allclose(Sink.data, expected @ (expected + 1))
    assert totals(s)["decoded_blocks"] >= 2


class Sink:
    data = np.zeros((16, 16))

    def __setitem__(self, index, value):
        Sink.data[index] = value


@pytest.mark.parametrize("redundancy", ["auto", 0, 2])
@ccam_cluster(workers=1)
async def test_one_worker(c, s, worker, *, redundancy):
    a, b, expected = operands(inner=3)
    assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=redundancy)), expected)
    assert totals(s)["workers"][worker.address]["latency"]["count"] >= 6


@pytest.mark.parametrize("side", [12, pytest.param(40, marks=pytest.mark.slow)])
@ccam_cluster(workers=4)
async def test_auto_runs_next_to_no_parity_while_threads_have_other_work(c, s, *workers, side):
    a, b, expected = operands(rows=side, columns=side, size=2)
    x = dask_ccam.matmul(a, b)
    assert_allclose(await c.compute(x.sum()), expected.sum())
    assert totals(s)["parity_blocks"] < 0.05 * side * side / 8
    assert totals(s)["products"][-1]["reason"]


@pytest.mark.parametrize("shared", [False, True])
@ccam_cluster(workers=8)
async def test_a_parity_makes_cheap_inputs_that_only_the_product_reads(c, s, *workers, shared):
    s.bandwidth = 1e5
    rng = da.random.default_rng(0)
    a, b = rng.random((120, 40), chunks=40), rng.random((40, 80), chunks=40)
    expected = a.compute(scheduler="sync") @ b.compute(scheduler="sync")
    with Hold(workers, lambda key, mark: plain_block((0, 0))(key, mark) or role("parity")(key, mark)) as hold:
        futures = c.compute([dask_ccam.matmul(a, b, redundancy=1), *[a.sum()] * shared])
        await until(lambda: len(hold.held) == 2)
        (parity,) = (ts for ts in s.tasks.values() if ts.prefix.name == "ccam-parity")
        assert len(parity.dependencies) == 3 * shared
    assert_allclose(await futures[0], expected)
    with dask.config.set(NO_RESCUE), Hold(workers, plain_block((1, 1))):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), expected)
