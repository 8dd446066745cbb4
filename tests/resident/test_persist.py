"""`persist` on a cluster: what it takes, what it rebuilds, and how long its parity lives."""

import asyncio

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import xarray as xr
from cluster_tools import ccam_cluster, start_worker, totals, until
from distributed import Client, futures_of
from resident_tools import assert_fails, blocked, blocks_on, kill, parity_on, repaired, row_of, scattered

import dask_ccam

AT_ONCE = {"ccam.repair-delay": 0}
PATIENT = {"ccam.repair-delay": "1h"}
rng = np.random.default_rng(0)


def holder_of(s, future, workers):
    return next(w for w in workers if s.workers.get(w.address) in s.tasks[future.key].who_has)


def events(s):
    return [event["message"] for event in totals(s)["events"]]


@ccam_cluster(workers=5, config=AT_ONCE)
async def test_scattered_futures_outlive_their_workers(c, s, *workers):
    values = [rng.random((3, 40, i)) for i in range(9)] + [{"a": [1, 2]}, None, b"x" * 1000]
    futures = await c.scatter(values, hash=False)
    assert await dask_ccam.persist(futures, redundancy=2) == futures
    assert [row_of(s)[name] for name in ("kind", "state", "spare")] == ["persisted", "healthy", 2]
    async with blocked(*workers[2:]):
        lost = [f for f in futures if holder_of(s, f, workers) in workers[:2]]
        await kill(s, *workers[:2])
        readers = c.map(lambda value: value, futures)
    for found in (await c.gather(readers), await c.gather(futures)):
        assert [x.tobytes() for x in found[:9]] == [x.tobytes() for x in values[:9]]
        assert found[9:] == values[9:]
    await until(lambda: totals(s)["rebuilt_chunks"] == len(lost) > 0)  # it is counted after the adoption
    await repaired(s, n=3, spare=2)
    await until(lambda: "has been repaired" in events(s)[-1])


def unrepeatable(block):
    return block + np.random.default_rng().random(block.shape)


def table():
    columns = {"x": rng.random(900), "n": pd.array([1, None, 3] * 300), "text": ["a", None, "ccc"] * 300}
    frame = pd.DataFrame(columns, index=pd.date_range("2020", periods=900, tz="UTC"))
    return dd.from_pandas(frame.assign(kind=frame.text.astype("category")), npartitions=5)


COLLECTIONS = {
    "ragged": lambda: da.zeros((9, 5, 4), chunks=((4, 0, 5), (1, 4), 4)).map_blocks(unrepeatable),
    "masked": lambda: da.ma.masked_less(da.zeros((90, 9), chunks=20).map_blocks(unrepeatable), 0.5),
    "sparse": lambda: da.eye(200, chunks=100).map_blocks(sparse.COO),
    "scipy": lambda: da.eye(200, chunks=100).map_blocks(scipy.sparse.csr_array),
    "dataframe": table,
    "xarray": lambda: xr.Dataset(
        {"t": ("x", da.zeros(50, chunks=20).map_blocks(unrepeatable)), "u": ("x", da.arange(50, chunks=20))}
    ),
}


@pytest.mark.parametrize("kind", COLLECTIONS)
@ccam_cluster(workers=3, config=PATIENT)
async def test_every_kind_of_collection_is_rebuilt_and_not_recomputed(c, s, *workers, kind):
    x = COLLECTIONS[kind]()
    kept = await dask_ccam.persist(x, redundancy=1)
    assert type(kept) is type(x)
    futures = futures_of(kept)
    before, inputs = await c.gather(futures), [set(s.tasks[f.key].dependencies) for f in futures]
    await kill(s, holder_of(s, futures[0], workers))
    for old, new in zip(before, await c.gather(futures)):
        assert type(old) is type(new)
        if kind == "dataframe":
            pd.testing.assert_frame_equal(old, new, check_exact=True)
        elif kind in ("sparse", "scipy"):
            np.testing.assert_array_equal(old.todense(), new.todense())
        else:
            assert (old.shape, old.tobytes()) == (new.shape, new.tobytes())
    assert totals(s)["rebuilt_chunks"] > 0
    await until(lambda: [s.tasks[f.key].dependencies for f in futures] == inputs)


@ccam_cluster(workers=4, config=AT_ONCE)  # so that stripes widen again after a late replacement
async def test_ten_kills_one_after_another(c, s, *workers):
    a = rng.integers(0, 2**62, (70, 5, 3))
    x, workers = await dask_ccam.persist(await scattered(c, a, 7), redundancy=1), list(workers)
    try:
        for turn in range(10):
            total = c.compute((x + turn).max(axis=0))  # new tasks, since Dask fails one at its fourth death
            await kill(s, workers.pop(0))
            workers.append(await start_worker(s))
            np.testing.assert_array_equal(await total, a.max(axis=0) + turn)
            await repaired(s, n=4, spare=1)
        np.testing.assert_array_equal(await c.compute(x), a)
    finally:
        await asyncio.gather(*(worker.close() for worker in workers))


@ccam_cluster(workers=4, config=AT_ONCE)
async def test_stripes_shrink_with_the_cluster_and_grow_back(c, s, *workers):
    a = rng.random((60, 30))
    x = await dask_ccam.persist(await scattered(c, a, 10), redundancy=1)
    for n in (3, 2):
        await kill(s, workers[n])
        await repaired(s, n=n, spare=1)
    await kill(s, workers[1])
    await until(lambda: row_of(s)["state"] == "degraded")
    async with start_worker(s), start_worker(s), start_worker(s):
        await repaired(s, n=4, spare=1)
        await until(lambda: row_of(s)["nbytes"] < 1.4 * a.nbytes)
        await kill(s, workers[0])
        np.testing.assert_array_equal(await c.compute(x), a)


@ccam_cluster(workers=3, config=PATIENT)
async def test_too_many_losses_name_the_chunk(c, s, *workers):
    futures = await dask_ccam.persist(await c.scatter([np.ones(9), np.zeros(9)]), redundancy=1)
    kept = holder_of(s, futures[1], workers)
    async with blocked(*workers):
        reader = c.submit(np.sum, futures[0])
        await kill(s, *(w for w in workers if w is not kept))
    for future in (reader, futures[0], c.submit(len, futures[0])):
        await until(lambda: future.status == "error")  # noqa: B023
        await assert_fails(future, dask_ccam.DataLost, f"{futures[0].key}.*1 of the 3 blocks.*2 are needed")
    assert not (await futures[1]).any()
    assert row_of(s)["state"] == "lost"
    await until(lambda: "is lost" in events(s)[-1])


@ccam_cluster(workers=3, config=PATIENT)
async def test_too_many_losses_are_recomputed_where_dask_can(c, s, *workers):
    x = await dask_ccam.persist(da.arange(40, chunks=7).rechunk(10) + 1, redundancy=1)
    await kill(s, *workers)
    await until(lambda: row_of(s)["state"] == "recomputing")
    async with start_worker(s), start_worker(s):
        np.testing.assert_array_equal(await c.compute(x), np.arange(40) + 1)
        await repaired(s, n=2, spare=1)


@ccam_cluster(workers=3, config=PATIENT)
async def test_a_chunk_changed_in_place_gives_an_error_and_no_wrong_value(c, s, *workers):
    futures = await dask_ccam.persist(await c.scatter([np.ones(9), np.zeros(9)]), redundancy=1)
    holder_of(s, futures[1], workers).data[futures[1].key] = np.full(9, 5.0)
    await kill(s, holder_of(s, futures[0], workers))
    await until(lambda: futures[0].status == "error")
    await assert_fails(futures[0], dask_ccam.DataLost, "changed other chunks of its stripe in place")


@ccam_cluster(workers=4, config=PATIENT)
async def test_what_is_left_of_a_released_collection_stays_safe(c, s, *workers):
    futures = await dask_ccam.persist(await c.scatter([np.full(99, i) for i in range(6)]), redundancy=1)
    last = futures.pop()
    async with blocked(*workers):
        del futures
        await until(lambda: len(s.clients[c.id].wants_what) == 1)
        await kill(s, holder_of(s, last, workers))
    assert (await last == 5).all()
    await until(lambda: len(s.tasks) == 2)
    await repaired(s, n=2, spare=1)


@ccam_cluster(workers=3, config=PATIENT)
async def test_a_published_collection_outlives_its_client(c, s, *workers):
    a = rng.random((40, 3))
    async with Client(s.address, asynchronous=True) as first:
        x = await dask_ccam.persist(await scattered(first, a, 10), redundancy=1, client=first)
        await first.publish_dataset(x=x)
    await until(lambda: first.id not in s.clients)
    await kill(s, workers[0])
    np.testing.assert_array_equal(await c.compute(await c.get_dataset("x")), a)
    await c.unpublish_dataset("x")
    await until(lambda: not any(map(parity_on, workers[1:])))


@ccam_cluster(workers=4)
async def test_persisting_again_only_ever_adds_redundancy(c, s, *workers):
    x = await dask_ccam.persist(da.arange(60, chunks=10), redundancy=1)
    name = row_of(s)["name"]
    assert (await dask_ccam.persist(x, redundancy=0)).name == x.name
    assert (row_of(s)["name"], row_of(s)["spare"]) == (name, 1)
    await dask_ccam.persist(x, redundancy=2)
    assert row_of(s)["spare"] == 2
    await until(lambda: sum(len(parity_on(w)) for w in workers) == 6)


@ccam_cluster(workers=5, config=AT_ONCE | {"distributed.worker.memory.rebalance.measure": "managed"})
async def test_stripes_stay_spread(c, s, *workers):
    values = [rng.random(500) for _ in range(8)]
    futures = await c.scatter(values, workers=[workers[0].address])
    await dask_ccam.persist(futures, redundancy=1)
    await until(lambda: not s.replicated_tasks)
    homes = await c.who_has(futures)
    await c.replicate(futures)
    await c.amm.run_once()
    await until(lambda: not s.replicated_tasks)
    assert await c.who_has(futures) == homes
    ballast = await c.scatter(np.ones(10**5), workers=[workers[0].address])
    for ws in s.workers.values():
        ws.memory_limit = 0
    await c.rebalance(futures)
    assert await c.who_has(futures) == homes
    del ballast
    assert len(await c.retire_workers([worker.address for worker in workers[:2]])) == 2
    await repaired(s, n=3, spare=1)
    await kill(s, workers[2])
    np.testing.assert_array_equal(await c.gather(futures), values)


@ccam_cluster(workers=3, config=PATIENT, worker_kwargs={"memory_limit": "10 GB"})
async def test_spilled_chunks_and_parity_rebuild(c, s, *workers):
    kept = await dask_ccam.persist(table(), redundancy=1)
    before = await c.compute(kept)
    for worker in workers:
        while worker.data.fast:
            worker.data.evict()
    assert all(key in w.data.slow for w in workers for key in parity_on(w))
    await kill(s, workers[0])
    pd.testing.assert_frame_equal(await c.compute(kept), before, check_exact=True)


@ccam_cluster(workers=3)
async def test_bad_input_and_failing_tasks_raise(c, s, *workers):
    with pytest.raises(TypeError, match="not ndarray"):
        dask_ccam.persist([np.ones(3)])
    with pytest.raises(ValueError, match="at least 4 workers"):
        await dask_ccam.persist(da.ones(3), redundancy=3)
    failing = c.submit(divmod, 1, 0)
    with pytest.raises(ZeroDivisionError):
        await dask_ccam.persist([failing])
    failing.release()
    assert await dask_ccam.persist([]) == []


@ccam_cluster(workers=3, config=PATIENT)
async def test_uninstalling_leaves_the_chunks_and_fails_those_not_yet_rebuilt(c, s, *workers):
    futures = await dask_ccam.persist(await c.scatter([np.ones(9), np.zeros(9)]), redundancy=1)
    async with blocked(*workers):
        await kill(s, holder_of(s, futures[0], workers))
        await dask_ccam.uninstall(c)
    await until(lambda: futures[0].status == "error" and len(s.tasks) == 2)
    await assert_fails(futures[0], dask_ccam.DataLost, "uninstalled")
    assert not (await futures[1]).any()
    assert "remove_replica" not in vars(s)


@ccam_cluster(workers=2, install=False, config={"ccam.enabled": False})
async def test_while_disabled_it_is_dasks_own_persist(c, s, *workers):
    x = await dask_ccam.persist(da.arange(20, chunks=5), redundancy=1)
    assert "ccam" not in s.plugins
    assert set(s.tasks) == {future.key for future in futures_of(x) if future.status == "finished"}
    assert await c.compute(x.sum()) == 190


@pytest.mark.parametrize("keep", [dask_ccam.persist, dask_ccam.encode])
@ccam_cluster(workers=3)
async def test_blocks_go_at_once_with_their_client(c, s, *workers, keep):
    async with Client(s.address, asynchronous=True) as other:
        kept = await keep(da.ones((60, 4), chunks=(10, 4)), redundancy=1, client=other)
        assert kept.shape == (60, 4) and any(map(blocks_on, workers)) | any(map(parity_on, workers))
        s.remove_client(other.id)
        await asyncio.sleep(0)  # the plugin hears of it in the next turn of the loop
        assert not any(ws.has_what for ws in s.workers.values())


@ccam_cluster(workers=4, config=AT_ONCE)
async def test_tiny_chunks_share_their_tasks_and_are_rebuilt_one_by_one(c, s, *workers):
    values = list(rng.random((240, 100)))
    futures = await c.scatter(values, hash=False)
    before = s.n_tasks
    await dask_ccam.persist(futures, redundancy=1)
    assert s.n_tasks - before < len(values) / 8
    assert row_of(s)["nbytes"] < 1.7 * 240 * 800
    for victim, n in zip(workers, (3, 2)):
        await kill(s, victim)
        await repaired(s, n=n, spare=1)
    np.testing.assert_array_equal(await c.gather(futures), values)


@ccam_cluster(workers=4, config=PATIENT)
async def test_a_few_chunks_do_not_keep_the_parity_of_many(c, s, *workers):
    values = list(rng.random((240, 100)))
    futures = await dask_ccam.persist(await c.scatter(values, hash=False), redundancy=1)
    await asyncio.sleep(0.5)
    del futures[12:]
    await until(lambda: row_of(s)["nbytes"] < 2 * 12 * 800 and row_of(s)["state"] == "healthy", timeout=20)
    await kill(s, workers[0])
    np.testing.assert_array_equal(await c.compute(dask.delayed(list)(futures)), values[:12])
