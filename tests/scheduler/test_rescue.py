"""Rescue on an in-process cluster, where a test decides exactly when a worker stops."""

import asyncio
import itertools
import time

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from distributed import futures_of, wait
from distributed.metrics import monotonic
from holding import Hold, frozen, operands, role
from numpy.testing import assert_allclose

import dask_ccam
from dask_ccam import _tuning as tuning
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.health.links import Transfer
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.tasks import mark_of

UNFUSED = {"optimization.fuse.active": False}
LONG_LOADS = {
    "distributed.scheduler.default-task-durations": {"copy": "100s"},
    "distributed.scheduler.work-stealing": False,
}


def state_of(s, worker):
    return totals(s)["workers"][worker.address]["state"]


def holder_of(s, workers, key):
    (holder,) = s.tasks[key].who_has
    return next(worker for worker in workers if worker.address == holder.address)


async def suspected(s, worker):
    """Wait until the worker has been sidelined for long enough for any rescue to have begun."""
    await until(lambda: totals(s)["workers"][worker.address]["silence"] > 2.0)


def seats_of(s, *roles):
    """The block and the worker of each task of these roles that has been sent out."""
    marks = {ts: mark_of(ts) for ws in s.workers.values() for ts in ws.processing}
    return [(mark.block, ts.processing_on) for ts, mark in marks.items() if mark and mark.role in roles]


def first(matches):
    counter = itertools.count()
    return lambda key, mark: matches(key, mark) and next(counter) == 0


@ccam_cluster()
async def test_a_worker_frozen_from_the_start_is_left_out_and_taken_back(c, s, *workers):
    a, b, expected = operands(inner=2)
    with frozen(workers[0]):
        assert_allclose(await c.compute((dask_ccam.matmul(a, b) + 1).sum()), (expected + 1).sum())
        assert state_of(s, workers[0]) == "unresponsive"
    await until(lambda: state_of(s, workers[0]) == "healthy")


@pytest.mark.parametrize("stage", ["copy", "ccam-product", "negative", "sum"])
@ccam_cluster(config=UNFUSED)
async def test_each_stage_of_a_job_is_rescued(c, s, *workers, stage):
    a, b, expected = operands()
    x = np.negative(dask_ccam.matmul(a, b, redundancy=0)).rechunk(12).sum()
    with Hold(workers, first(lambda key, mark: stage in str(key))) as hold:
        future = c.compute(x, optimize_graph=False)
        await until(lambda: hold.held)
        with frozen(hold.held[0][0]):
            assert_allclose(await future, -expected.sum())
    assert totals(s)["rescued_tasks"] >= 1


@ccam_cluster(workers=4)
async def test_a_block_and_its_replica_run_on_different_workers(c, s, *workers):
    a, b, expected = operands()
    a, b = c.persist([a, b])
    await wait([a, b])
    with Hold(workers, role("panel", "parity")):
        future = c.compute(dask_ccam.matmul(a, b, code="replication", redundancy=1))
        await until(lambda: len(seats := seats_of(s, "panel", "parity")) == 12 and len(set(seats)) == 12)
    assert_allclose(await future, expected)


@ccam_cluster(workers=6)
async def test_replicas_of_other_blocks_do_not_cover_a_block_whose_two_workers_froze(c, s, *workers):
    a, b, expected = operands(rows=3, columns=1)
    count = itertools.count()
    with Hold(workers, lambda key, mark: mark and mark.block == (0, 0) and next(count) < 2) as hold:
        future = c.compute(dask_ccam.matmul(a, b, code="replication", redundancy=1))
        await until(lambda: len(hold.held) == 2)
        with frozen(hold.held[0][0]), frozen(hold.held[1][0]):
            assert_allclose(await future, expected)


@ccam_cluster()
async def test_a_block_that_could_not_get_out_through_a_slow_link_is_copied(c, s, *workers, monkeypatch):
    monkeypatch.setattr(Costs, "mark_seconds", lambda self, mark: 1000.0)
    a, b, expected = operands(rows=1, columns=1)
    with Hold(workers, first(role("panel"))) as hold:
        future = c.compute(dask_ccam.matmul(a, b, redundancy=0))
        await until(lambda: hold.held)
        trickle = Transfer(monotonic() + 100, bandwidth=0.1, waited=1.0, finished=False)
        plugin_of(s).profiles.links.slow[hold.held[0][0].address] = trickle
        assert_allclose(await future, expected)
    assert totals(s)["rescued_tasks"] >= 1


@ccam_cluster()
async def test_a_gram_matrix_is_rescued(c, s, *workers):
    x = da.random.default_rng(0).random((400, 10), chunks=(20, 10))
    expected = await c.compute(x.T @ x)
    with Hold(workers, first(lambda key, mark: "panel" in str(key))) as hold:
        future = c.compute(dask_ccam.matmul(x.T, x))
        await until(lambda: hold.held)
        with frozen(hold.held[0][0]):
            assert_allclose(await future, expected)


@ccam_cluster()
async def test_stranded_inputs_are_recomputed_and_their_futures_stay_finished(c, s, *workers):
    a, b, expected = operands(inner=2)
    a, b = c.persist([a, b])
    await wait([a, b])
    with frozen(holder_of(s, workers, (a.name, 0, 0))):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
        assert not [
            step for step in s.story((a.name, 0, 0)) if step.key == (a.name, 0, 0) and step.start == "memory"
        ]


@ccam_cluster(workers=3)
async def test_a_stranded_input_is_made_again_where_its_readers_idle(
    c, s, holder, busy, idle, *, monkeypatch
):
    monkeypatch.setattr(Costs, "mark_seconds", lambda self, mark: 1000.0)
    a, b, expected = operands(rows=2, columns=1)
    other, factor, _ = operands(rows=1, columns=1, seed=1)
    with dask.annotate(workers=[holder.address], allow_other_workers=True):
        a = a.map_blocks(np.copy)
    a, b = c.persist([a, b], optimize_graph=False)
    await wait([a, b])
    with Hold([busy], role("panel")) as hold:
        with dask.annotate(workers=[busy.address]):
            elsewhere = c.compute(dask_ccam.matmul(other, factor, redundancy=0), optimize_graph=False)
        await until(lambda: hold.held)
        with dask.annotate(workers=[idle.address]):
            product = dask_ccam.matmul(a, b, redundancy=0)
        with frozen(holder):
            assert_allclose(await c.compute(product, optimize_graph=False), expected)
    await elsewhere


@ccam_cluster()
async def test_a_copy_of_an_input_ranks_ahead_of_its_readers(c, s, *workers):
    a, b, expected = operands(inner=2)
    a, b = c.persist([a, b], priority=-1)
    await wait([a, b])
    key = (a.name, 0, 0)
    with frozen(holder_of(s, workers, key)):
        with Hold(workers, lambda key, mark: "ccam-rescue" in str(key)):
            future = c.compute(dask_ccam.matmul(a, b))
            copies = plugin_of(s).copies.running
            await until(lambda: s.tasks[key] in copies)
            copy, readers = s.tasks[copies[s.tasks[key]].key], s.tasks[key].waiters
            assert copy.priority < min(reader.priority for reader in readers) < s.tasks[key].priority
        assert_allclose(await future, expected)


@ccam_cluster()
async def test_a_stuck_transfer_turns_to_another_holder(c, s, *workers):
    data = np.arange(64.0).reshape(8, 8)
    future = await c.scatter(data, workers=[workers[0].address])
    a = da.from_delayed(future, data.shape, data.dtype)
    with frozen(workers[0]):
        with dask.annotate(workers=[workers[1].address]):
            x = dask_ccam.matmul(a, a)
        result = c.compute(x, optimize_graph=False)
        await suspected(s, workers[0])
        assert not result.done()
        assert s.tasks[future.key].state == "memory"  # the only copy is kept
        workers[2].update_data({future.key: data})
        s.add_keys(workers[2].address, [future.key])
        assert_allclose(await result, data @ data)


@ccam_cluster(workers=2)
async def test_a_transfer_that_nobody_waits_for_makes_way_for_the_next(c, s, sender, receiver):
    unwanted = await c.scatter(np.zeros(8), workers=[sender.address])
    chunks = await c.scatter({("eye", 0, 0): np.eye(8)}, workers=[sender.address])
    a = da.Array(chunks, "eye", ((8,), (8,)), dtype=float)
    with frozen(sender):
        reader = c.submit(len, unwanted, workers=[receiver.address])
        await until(lambda: receiver.state.in_flight_tasks)
        await reader.cancel()
        await until(lambda: receiver.state.tasks[unwanted.key].state == "cancelled")
        with dask.annotate(workers=[receiver.address]):
            x = dask_ccam.matmul(a, a)
        result = c.compute(x, optimize_graph=False)
        await until(lambda: [ts.key for ts in receiver.state.in_flight_tasks] == list(chunks))
    assert_allclose(await result, np.eye(8))


@ccam_cluster()
async def test_the_gather_of_a_result_does_not_wait_for_its_frozen_holder(c, s, *workers):
    a, b, expected = operands()
    future = c.compute(dask_ccam.matmul(a, b).sum())
    await wait(future)
    with frozen(holder_of(s, workers, future.key)):
        assert_allclose(await future, expected.sum())


@ccam_cluster(workers=7)
async def test_in_stormy_weather_a_late_block_is_copied_without_a_verdict(c, s, *workers, monkeypatch):
    monkeypatch.setattr(tuning, "OVERDUE_FLOOR", 1e6)
    monkeypatch.setattr(tuning, "LATE_FLOOR", 1e6)
    for _ in range(5):
        plugin_of(s).straggler_rate.record(monotonic(), hit=True)
    a, b, expected = operands()
    with Hold(workers, first(role("panel"))):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
    assert totals(s)["rescued_tasks"] >= 1
    assert not plugin_of(s).adapter.doubted


@ccam_cluster(workers=1, config=UNFUSED | LONG_LOADS)
async def test_an_idle_worker_takes_a_long_ancestor_that_dask_leaves_waiting(c, s, busy, *, monkeypatch):
    monkeypatch.setattr(tuning, "JAM_FLOOR", 1e6)
    monkeypatch.setattr(tuning, "OVERDUE_FLOOR", 1e6)
    monkeypatch.setattr(tuning, "LATE_FLOOR", 1e6)
    a, b, expected = operands(rows=1, columns=1)
    with Hold([busy], lambda key, mark: "copy" in str(key)) as hold:
        future = c.compute(dask_ccam.matmul(a, b), optimize_graph=False)
        await until(lambda: hold.held and busy.state.ready)
        async with start_worker(s) as idle:
            await until(lambda: any("copy" in str(key) for key in idle.data))
            hold.free.set()
            assert_allclose(await future, expected)


@ccam_cluster()
async def test_holding_a_block_of_a_lost_race_does_not_spin(c, s, *workers, monkeypatch):
    review, reviews = RunningRace.review, []

    def lost(running):
        owed, running.exhausted = review(running), True
        reviews.append(running)
        return owed

    a, b, expected = operands()
    with monkeypatch.context() as patch:
        patch.setattr(RunningRace, "review", lost)
        patch.setattr(Rescuer, "awaits_input", lambda self, ts: len(reviews) < 5000)
        future = c.compute(dask_ccam.matmul(a, b, redundancy=1))
        await until(lambda: reviews)
        await asyncio.sleep(0.1)
        assert len(reviews) < 5000
    assert_allclose(await future, expected)


@ccam_cluster(workers=1)
async def test_endless_deferred_work_leaves_the_scheduler_its_turn(c, s, worker):
    calls, stop = itertools.count(), asyncio.Event()

    def again():
        if not stop.is_set() and next(calls) < 10**7:
            plugin_of(s).defer(again)

    again()
    for _ in range(3):
        await asyncio.sleep(0)
    stop.set()
    assert next(calls) < 10**7


class Source:
    """An input that is not the same each time that it is read."""

    broken = False

    @staticmethod
    def changing(block):
        return block * time.monotonic_ns()

    @staticmethod
    def fragile(block):
        if Source.broken:
            raise FileNotFoundError
        return block


@ccam_cluster(config=UNFUSED)
async def test_data_that_fails_to_recompute_is_kept(c, s, *workers, monkeypatch):
    a, b, expected = operands(rows=1)
    a = c.persist(a.map_blocks(Source.fragile, meta=a._meta).rechunk((4, 8)), optimize_graph=False)
    await wait(a)
    await until(lambda: sum(ts.state == "memory" for ts in s.tasks.values()) == 2)
    monkeypatch.setattr(Source, "broken", True)
    with frozen(holder := holder_of(s, workers, (a.name, 0, 0))):
        future = c.compute(dask_ccam.matmul(a, b))
        await suspected(s, holder)
    assert_allclose(await future, expected)
    assert_allclose(await c.compute(dask_ccam.matmul(a, b) + 1), expected + 1)


@pytest.mark.parametrize("redundancy", [0, 1])
@pytest.mark.parametrize("fault", ["freeze", "die"])
@ccam_cluster(config=UNFUSED | {"distributed.scheduler.active-memory-manager.start": False})
async def test_an_input_that_comes_out_differently_is_not_mixed(c, s, *workers, fault, redundancy):
    # Large enough not to be kept as a receipt, from which it would come back the same.
    a = da.ones((8, 400), chunks=(8, 400)).map_blocks(Source.changing, meta=np.empty((0, 0)))
    b = da.ones((400, 24), chunks=(400, 8)).map_blocks(np.copy)
    x = dask_ccam.matmul(a, b, redundancy=redundancy)
    with Hold(workers, lambda key, mark: key == (b.name, 0, 2)) as hold:
        future = c.compute(x, optimize_graph=False)
        await until(lambda: hold.held and s.tasks[x.name, 0, 0].who_has and s.tasks[x.name, 0, 1].who_has)
        old = next(w.data[x.name, 0, 0][0, 0] for w in workers if (x.name, 0, 0) in w.data)
        async with start_worker(s) as victim:
            source = s.tasks[a.name, 0, 0]
            await until(lambda: plugin_of(s).agents.states[victim.address].hired)
            s.request_acquire_replicas(victim.address, [source.key], stimulus_id="test")
            await until(lambda: s.workers[victim.address] in source.who_has)
            for ws in source.who_has - {s.workers[victim.address]}:
                s.request_remove_replicas(ws.address, [source.key], stimulus_id="test")
            with frozen(victim):
                if fault == "die":
                    victim.batched_stream.comm.abort()
                await until(lambda: any("differently" in event["message"] for event in totals(s)["events"]))
                hold.free.set()
                result = await future
    assert_allclose(result, result[0, 2 * 8])
    assert result[0, 0] > old


class Journal:
    writes = []  # noqa: RUF012

    def __setitem__(self, index, value):
        Journal.writes.append(index)


@pytest.mark.parametrize("fuse", [True, False])
@ccam_cluster()
async def test_a_write_is_never_run_twice(c, s, *workers, fuse):
    a, b, _ = operands()
    Journal.writes.clear()
    x = da.store(dask_ccam.matmul(a, b) + 1, Journal(), lock=False, compute=False)
    with Hold(workers, first(lambda key, mark: "store" in str(key))) as hold:
        future = c.compute(x, optimize_graph=fuse)
        await until(lambda: hold.held)
        worker, key = hold.held[0]
        with frozen(worker):
            await suspected(s, worker)
            assert s.tasks[key].processing_on.address == worker.address
            assert len(Journal.writes) < 6
    await future
    assert len(Journal.writes) == len(set(map(str, Journal.writes))) == 6


@ccam_cluster()
async def test_a_finished_write_on_a_frozen_worker_is_neither_waited_for_nor_repeated(c, s, *workers):
    a, b, _ = operands()
    Journal.writes.clear()
    x = c.persist(da.store(dask_ccam.matmul(a, b), Journal(), lock=False, compute=False))
    await wait(x)
    with frozen(holder_of(s, workers, futures_of(x)[0].key)):
        await c.gather(futures_of(x))
    assert len(Journal.writes) == 6


@ccam_cluster()
async def test_what_follows_a_finished_write_on_the_same_frozen_worker_is_rescued(c, s, victim, *others):
    Journal.writes.clear()
    here = {"workers": [victim.address], "allow_other_workers": True}
    with dask_ccam.protect():
        await wait(written := c.submit(dask_ccam.once(Journal().__setitem__), 0, 1, **here))
        with frozen(victim):
            assert await c.submit(str, written, **here) == "None"
    assert Journal.writes == [0]


@pytest.mark.parametrize("how", ["annotation", "config"])
@ccam_cluster(config=UNFUSED)
async def test_users_can_exempt_tasks(c, s, *workers, how):
    a, b, expected = operands()
    with dask.config.set({"ccam.rescue": how != "config"}):
        x = dask_ccam.matmul(a, b)
    with dask.annotate(ccam_rescue=how != "annotation"):
        x = np.negative(x)
    with Hold(workers, first(lambda key, mark: "negative" in str(key))) as hold:
        future = c.compute(x)
        await until(lambda: hold.held)
        worker, key = hold.held[0]
        with frozen(worker):
            await suspected(s, worker)
            assert s.tasks[key].processing_on.address == worker.address
    assert_allclose(await future, -expected)


class Counter:
    def ping(self):
        return "pong"


@ccam_cluster()
async def test_other_jobs_are_left_alone(c, s, *workers):
    a, b, expected = operands()
    actor = await c.submit(Counter, actor=True, workers=[workers[0].address])
    with frozen(workers[0]):
        theirs = c.submit(abs, -1, workers=[workers[0].address], allow_other_workers=True)
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
        assert s.tasks[theirs.key].processing_on.address == workers[0].address
        assert await actor.ping() == "pong"
    assert await theirs == 1
    assert len(s.workers) == 4


@ccam_cluster(config=UNFUSED)
async def test_restrictions_and_resources_bind_parities_and_second_copies(c, s, *workers):
    a, b, expected = operands()
    options = {"resources": {"GPU": 1}}
    async with start_worker(s, **options) as one, start_worker(s, **options) as two:
        await until(lambda: all(post.hired for post in plugin_of(s).agents.states.values()))
        with dask.annotate(resources={"GPU": 1}):
            x = dask_ccam.matmul(a, b, redundancy=1)
        with Hold(workers, lambda key, mark: bool(mark)) as trespassers, frozen(one):
            assert_allclose(await c.compute(x), expected)
        assert not trespassers.held
        assert two.state.executed_count >= 6


@ccam_cluster(config=UNFUSED)
async def test_a_task_that_may_run_nowhere_else_waits(c, s, *workers):
    a, b, expected = operands()
    with dask.annotate(workers=[workers[0].address]):
        x = dask_ccam.matmul(a, b)
    with frozen(workers[0]):
        future = c.compute(x)
        await suspected(s, workers[0])
        assert {ts.processing_on.address for ts in s.tasks.values() if ts.group.name == x.name} == {
            workers[0].address
        }
    assert_allclose(await future, expected)


@ccam_cluster(config=UNFUSED)
async def test_a_loose_restriction_gives_way(c, s, *workers):
    a, b, expected = operands()
    a = c.persist(a, workers=[workers[0].address], allow_other_workers=True)
    await wait(a)
    with frozen(workers[0]):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)


@ccam_cluster()
async def test_a_job_finishes_with_all_workers_but_one_frozen(c, s, *workers):
    a, b, expected = operands(rows=8, columns=4, inner=3)
    with frozen(workers[0]), frozen(workers[1]), frozen(workers[2]):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)


@ccam_cluster(workers=2)
async def test_workers_that_join_take_over_waiting_products(c, s, *workers):
    a, b, expected = operands(rows=6, size=400)
    with Hold(workers, role("panel")) as hold:
        x = c.persist(dask_ccam.matmul(a, b, redundancy=0))
        await until(lambda: len(hold.held) == 2)
        async with start_worker(s) as newcomer:
            await until(lambda: any(future.done() for future in futures_of(x)))
            assert newcomer.state.executed_count
    assert_allclose(await c.compute(x), expected)


@ccam_cluster()
async def test_an_error_in_the_plugin_leaves_a_plain_computation(c, s, *workers, monkeypatch, caplog):
    a, b, expected = operands(inner=2)
    plugin = plugin_of(s)
    targets = [
        (plugin.placer, "choose"),
        (plugin.races, "start"),
        (plugin.observer, "finished"),
        (plugin.extension(Groups), "begin"),
    ]
    for seed, (part, method) in enumerate(targets):
        with monkeypatch.context() as patch:
            patch.setattr(part, method, lambda *args, **kwargs: 1 / 0)
            x = dask_ccam.matmul(a + seed - seed, b, code="polynomial", redundancy=1)
            assert_allclose(await c.compute(x), expected)
        assert isinstance(plugin.boundary.errors.pop(), ZeroDivisionError)
        await asyncio.sleep(0)
        plugin.boundary.errors.clear()
    assert "go on as plain Dask" in caplog.text


@ccam_cluster()
async def test_without_parity_a_straggler_changes_no_bit(c, s, *workers):
    a, b, _ = operands(inner=9)
    calm = await c.compute(dask_ccam.matmul(a, b, redundancy=0))
    await until(lambda: not s.tasks)
    with Hold(workers, first(role("panel"))) as hold:
        future = c.compute(dask_ccam.matmul(a, b, redundancy=0))
        await until(lambda: hold.held)
        with frozen(hold.held[0][0]):
            assert (await future).tobytes() == calm.tobytes()
    assert totals(s)["rescued_tasks"] >= 1
