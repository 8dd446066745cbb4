"""Faults at moments that only virtual time can hit."""

import random
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import SchedulerPlugin, futures_of, wait

import dask_ccam
from dask_ccam._protocol import messages
from virtual import VirtualCluster, compute
from virtual.cluster import HEAD


class When(SchedulerPlugin):
    def __init__(self, key, state, action):
        self.moment, self.action = (key, state), action

    def transition(self, key, start, finish, *args, **kwargs):
        if (key, finish) == self.moment:
            self.moment = None
            self.action()


@pytest.mark.parametrize("seed", range(4))
def test_a_holder_that_dies_as_its_reader_is_sent_is_not_waited_for(seed):
    with VirtualCluster(2, seed=seed, limit=10) as cluster, dask_ccam.protect():
        client, (holder, reader) = cluster.client, cluster.workers
        source = client.submit(compute, 0.1, workers=[holder.address], allow_other_workers=True)
        results = [client.submit(repr, source, workers=[reader.address], pure=False) for _ in range(2)]
        # The task and the news of the death then travel together, as they do under load.
        cluster.scheduler.stream_comms[reader.address].interval = 0.5
        cluster.scheduler.add_plugin(When(source.key, "memory", lambda: cluster.kill(holder.process)))
        assert client.gather(results) == ["None"] * 2


def test_a_chunk_that_is_released_while_it_is_rebuilt_leaves_no_lineage():
    with VirtualCluster(4) as cluster:
        kept = dask_ccam.persist(da.from_array(np.ones((6, 4)), (2, 4)).map_blocks(np.copy), redundancy=1)
        wait(kept)
        holder = next(worker for worker in cluster.workers if (kept.name, 0, 0) in worker.data)
        for worker in cluster.workers:
            worker.process.cpu.change(0.001)
        cluster.kill(holder.process)
        cluster.sleep(0.05)
        del kept
        cluster.assert_clean()


def test_a_direct_gather_does_not_knock_at_a_holder_that_has_just_died():
    with VirtualCluster(2, limit=10) as cluster, dask_ccam.protect():
        wait(result := cluster.client.submit(abs, -1))
        holder = next(worker for worker in cluster.workers if result.key in worker.data)
        cluster.network.link(holder.process.host, HEAD).delay = 0.05  # so the scheduler still names it
        cluster.kill(holder.process)
        assert cluster.client.gather(result, direct=True) == 1


def total(block):
    compute(0.1)
    return block.sum()


def test_a_reader_that_freezes_with_its_permit_in_hand_gets_a_copy():
    with VirtualCluster(2, limit=10) as cluster, dask_ccam.protect():
        dask_ccam.install(cluster.client)
        (holder, reader), grant = cluster.workers, cluster.scheduler.handlers[messages.PERMIT]

        async def freeze_and_grant(worker, key, run_id):
            reader.process.stop()
            return await grant(worker, key, run_id)

        cluster.scheduler.handlers[messages.PERMIT] = freeze_and_grant
        with dask.annotate(workers=[holder.address]):
            source = dask.delayed(np.ones)(4)
        with dask.annotate(workers=[reader.address], allow_other_workers=True):
            result = dask.delayed(total)(source)
        assert result.compute(optimize_graph=False) == 4
        assert reader.process.stopped


def test_a_block_with_a_finished_panel_on_a_frozen_worker_is_not_counted_on():
    a, b = np.arange(576.0).reshape(24, 24), np.ones((24, 8))
    with VirtualCluster(4, flops=5e3, limit=20) as cluster:
        dask_ccam.install(cluster.client)
        plugin = cluster.scheduler.plugins["ccam"]
        product = dask_ccam.matmul(da.from_array(a, 8), da.from_array(b, 8), redundancy=1).persist()

        def finished_panels():
            members = ((ts, block) for race in plugin.races for ts, block in race.members.items())
            return [(ts, block) for ts, block in members if ts.key != block and ts.who_has]

        while not finished_panels():
            cluster.sleep(0.01)
        (panel, block), race = finished_panels()[0], next(iter(plugin.races))
        elsewhere = object()  # a straggler that has this result, and no task
        with (
            patch.object(panel, "who_has", {elsewhere}),
            patch.object(plugin.adapter, "sidelined", {elsewhere}),
        ):
            assert block in race._troubled()
        np.testing.assert_allclose(product.compute(), a @ b)


def draw(seconds):
    compute(seconds)
    return random.random()


def test_a_first_attempt_that_reports_after_its_copy_was_adopted_is_no_holder():
    with VirtualCluster(2, limit=20) as cluster, dask_ccam.protect():
        dask_ccam.install(cluster.client)
        late, other = cluster.workers
        result = cluster.client.submit(draw, 1.0, workers=[late.address], allow_other_workers=True)
        cluster.sleep(0.3)
        cluster.network.link(late.process.host, HEAD).delay = 2.0
        wait(result)
        for _ in range(50):
            assert cluster.client.who_has([result])[result.key] == (other.address,)
            cluster.sleep(0.1)


def test_a_result_from_before_its_workers_agent_can_be_replaced():
    with VirtualCluster(1, limit=20) as cluster, dask_ccam.protect():
        client = cluster.client
        results = client.map(total, [np.full(2, i) for i in range(6)])
        cluster.sleep(0.1)
        new = cluster.run(cluster.new_worker().start())
        wait(results)
        cluster.sleep(0.5)
        assert new.data
        new.process.stop()
        assert client.gather(results, direct=True) == [0, 2, 4, 6, 8, 10]


def test_a_late_report_does_not_take_the_adopted_result_from_a_reader_on_that_worker():
    with VirtualCluster(2, limit=20) as cluster, dask_ccam.protect():
        dask_ccam.install(cluster.client)
        late = cluster.workers[0]
        source = cluster.client.submit(draw, 1.0, workers=[late.address], allow_other_workers=True)
        reader = cluster.client.submit(repr, source, workers=[late.address])
        cluster.sleep(0.3)
        mend = cluster.network.cut([cluster.network.link(late.process.host, HEAD)])
        wait(source)
        cluster.sleep(0.5)
        mend()
        assert reader.result() == repr(source.result())


def test_a_paused_worker_keeps_its_chunk_of_a_stripe():
    with VirtualCluster(3, limit=20) as cluster:
        wait(kept := dask_ccam.persist(da.ones(8, chunks=4), redundancy=1))
        chunks = [cluster.scheduler.tasks[key] for key in kept.__dask_keys__()]
        (home,), (other,) = (chunk.who_has for chunk in chunks)
        cluster.pause(next(worker for worker in cluster.workers if worker.address == home.address))
        cluster.sleep(0.1)
        future = next(future for future in futures_of(kept) if future.key == chunks[0].key)
        wait(cluster.client.submit(len, future, workers=[other.address]))
        cluster.sleep(5)  # Dask's memory manager drops a paused worker's replica first
        assert home in chunks[0].who_has
