"""A persisted matrix in a loop gets coded, and its products then wait for no holder."""

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, totals, until, wait_until
from distributed import Client, wait
from holding import Hold, frozen, role
from numpy.testing import assert_allclose

import dask_ccam
from dask_ccam._promotion import policy
from dask_ccam._promotion.policy import Memory
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from virtual import VirtualCluster
from virtual.processes import compute

RNG = np.random.default_rng(0)
VALUES = RNG.random((1200, 600))
FORMS = {
    "a @ x": (lambda a, x: a @ x, (600, 8)),
    "x @ a": (lambda a, x: x @ a, (8, 1200)),
    "a.T @ x": (lambda a, x: a.T @ x, (1200, 8)),
    "x @ a.T": (lambda a, x: x @ a.T, (8, 600)),
}


async def scattered(c, workers, values=VALUES, chunks=(300, 600)):
    layout = da.empty(values.shape, chunks=chunks)
    places, graph = da.core.slices_from_chunks(layout.chunks), {}
    for i, (index, place) in enumerate(zip(np.ndindex(layout.numblocks), places)):
        home = workers[i % len(workers)].address
        graph |= await c.scatter({("kept", *index): values[place].copy()}, workers=[home])
    return da.Array(graph, "kept", layout.chunks, values.dtype)


async def step(c, a, form="a @ x", values=VALUES):
    multiply, shape = FORMS[form]
    x = (RNG.random(shape) * 9).astype(values.dtype)
    with dask_ccam.enable():
        product = multiply(a, da.from_array(x))
    assert product.chunks == multiply(a, da.from_array(x)).chunks
    assert_allclose(await c.compute(product), multiply(values, x), rtol=1e-12)


def promoted(s):
    return [row for row in totals(s)["residents"] if row["kind"] == "promoted"]


async def promote(c, s, a, *args):
    for _ in range(3):
        assert not promoted(s)
        await step(c, a, *args)
    await until(lambda: [row["state"] for row in promoted(s)] == ["healthy"])


@pytest.mark.parametrize("chunks", [(300, 600), ((500, 100, 600), (250, 350))])
@pytest.mark.parametrize("form", FORMS)
@ccam_cluster()
async def test_a_frozen_holder_of_scattered_chunks_is_done_without(c, s, *workers, form, chunks):
    a = await scattered(c, workers, chunks=chunks)
    await promote(c, s, a, form)
    assert "multiplied 3 times" in promoted(s)[0]["note"]
    with frozen(workers[1]):
        for _ in range(2):
            await step(c, a, form)
    assert totals(s)["groups"]


@ccam_cluster()
async def test_a_late_block_is_decoded_without_a_verdict_and_integers_are_exact(c, s, *workers):
    values = RNG.integers(-(2**40), 2**40, VALUES.shape)
    a = await scattered(c, workers, values)
    await promote(c, s, a, "a @ x", values)
    for worker in workers[:2]:
        with Hold([worker], role("panel", "parity")):
            await step(c, a, "a @ x", values)
    assert totals(s)["decoded_blocks"] > 0


@ccam_cluster()
async def test_a_refused_decode_leaves_the_block_to_its_own_task(c, s, *workers):
    values = np.where(np.arange(1200)[:, None] % 50, VALUES, np.nan)
    a = c.persist(da.from_array(values, (300, 600)).map_blocks(np.copy))
    await wait(a)
    await promote(c, s, a, "a @ x", values)
    for worker in workers[:2]:
        with frozen(worker):
            await step(c, a, "a @ x", values)
        await until(lambda: plugin_of(s).profiles.state(worker.address) == "healthy")  # noqa: B023


@ccam_cluster()
async def test_an_error_in_the_race_leaves_the_blocks_to_their_own_tasks(c, s, *workers, monkeypatch):
    a = await scattered(c, workers)
    await promote(c, s, a)
    monkeypatch.setattr("dask_ccam._resident.worker.multiply_block", lambda *_: 1 / 0)
    await step(c, a)
    assert len(totals(s)["groups"]) == 1


@ccam_cluster()
async def test_the_blocks_go_with_the_array_and_under_memory_pressure(c, s, *workers):
    a = await scattered(c, workers)
    await promote(c, s, a)
    del a
    await until(lambda: not any(worker.data for worker in workers))
    a = await scattered(c, workers)
    await promote(c, s, a)
    ws = s.workers[workers[0].address]
    ws.memory_limit = ws.nbytes
    await until(lambda: not promoted(s))
    assert "short of memory" in totals(s)["events"][-1]["message"]
    await step(c, a)


@pytest.mark.parametrize(("delay", "seconds"), [("1h", 3600), (0, 0)])
@ccam_cluster()
async def test_repair_waits_as_long_as_the_client_has_set(c, s, *workers, delay, seconds):
    a = await scattered(c, workers)
    with dask.config.set({"ccam.repair-delay": delay}), dask_ccam.enable():
        products = [a @ RNG.random((600, 8)) for _ in range(3)]
    for product in products:  # the scheduler, which shares this config, has the default again
        await c.compute(product)
    await until(lambda: promoted(s))
    (dataset,) = plugin_of(s).extension(ResidentRegistry).datasets.values()
    assert dataset.context.patience == seconds


@pytest.mark.parametrize(
    "config", [{"ccam.promote": "False"}, {"ccam.rescue": False}, {"ccam.redundancy": 0}]
)
@ccam_cluster()
async def test_it_can_be_turned_off(c, s, *workers, config):
    a = await scattered(c, workers)
    with dask.config.set(config):
        for _ in range(4):
            await step(c, a)
    for _ in range(4):
        await c.compute(dask_ccam.matmul(a, RNG.random((600, 8))))
    assert not totals(s)["residents"]


def test_explain_says_what_was_promoted_and_why():
    with Client(processes=False, n_workers=3, dashboard_address=None) as client, dask_ccam.enable():
        a = da.from_array(VALUES, (300, 600)).map_blocks(np.copy).persist()
        wait(a)
        for _ in range(3):
            (a @ RNG.random((600, 8))).compute()
        wait_until(lambda: promoted(client.cluster.scheduler))
        assert f"{a.name} is promoted: its 5.49 MiB" in repr(dask_ccam.explain(a @ np.ones((600, 8))))
        assert "promoted" not in repr(dask_ccam.explain(da.ones((9, 9)) @ np.ones(9)))


def test_memory_rules_leave_a_gap_between_promoting_and_giving_up():
    assert policy.has_room([Memory(1000, 100, 200)] * 4, 400, 20, 3, 4)
    assert not policy.has_room([Memory(1000, 300, 400)] * 4, 400, 20, 3, 4)
    assert not policy.is_pressed([Memory(1000, 450, 550), Memory(0, 10**9, 10**9)])
    assert policy.is_pressed([Memory(1000, 100, 700)])


def persisted(values=VALUES):
    wait(a := da.from_array(values, (300, 600)).map_blocks(np.copy).persist())
    return a


def panels(cluster):
    return sum("ccam-product" in line and "-> waiting" in line for line in cluster.trace)


@pytest.mark.parametrize(
    "multiply, shape",
    [
        *FORMS.values(),
        (lambda a, x: a @ x, (600,)),
        (lambda a, x: x @ a, (1200,)),
        (lambda a, x: a.dot(x), (600,)),
    ],
)
def test_a_bare_product_of_a_promoted_matrix_is_a_step(multiply, shape, monkeypatch):
    monkeypatch.setattr("dask_ccam._products.client.rewrite.MIN_FLOPS", 0)
    with VirtualCluster(4) as cluster, dask_ccam.enable():
        a = persisted()
        for turn in range(8):
            if turn == 6:
                before = panels(cluster)
                cluster.workers[1].process.stop()
            x = RNG.random(shape)
            product = multiply(a, da.from_array(x))
            assert_allclose(product.compute(), multiply(VALUES, x), rtol=1e-12)
            cluster.sleep(0.3 * (turn < 6))
        assert 0 < before == panels(cluster)
        cluster.workers[1].process.resume()
        assert_allclose((product + 1).compute(), multiply(VALUES, x) + 1, rtol=1e-12)
        assert dask_ccam.report().to_dict()["redundant_seconds"] > 0


def test_keys_that_come_back_with_other_contents_are_not_taken_for_the_promoted_ones():
    with VirtualCluster(4) as cluster, dask_ccam.enable():
        x = RNG.random((600, 8))
        for values in (VALUES, VALUES + 1):
            a = cluster.run(scattered(cluster.client, cluster.workers, values))
            for turn in range(6):
                assert_allclose((a @ x).compute(), values @ x, rtol=1e-12)
                cluster.sleep(0.3 * (turn < 5))
            assert promoted(cluster.scheduler)
            del a
            cluster.sleep(0.02)


@pytest.mark.parametrize("others, expected", [(0.0, True), (1.0, False)])
def test_a_loop_that_spends_its_time_on_other_work_promotes_nothing(others, expected):
    with VirtualCluster(4) as cluster, dask_ccam.protect():
        a = persisted()
        for _ in range(5):
            (a @ RNG.random((600, 8))).compute()
            cluster.client.submit(compute, others, pure=False).result()
        assert bool(promoted(cluster.scheduler)) == expected
