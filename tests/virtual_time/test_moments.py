"""Faults at moments that only virtual time can hit."""

import dask.array as da
import numpy as np
import pytest
from distributed import SchedulerPlugin, wait

import dask_ccam
from virtual import VirtualCluster, compute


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
