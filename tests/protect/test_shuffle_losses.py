"""A shuffle keeps its progress when a worker leaves it, in virtual time."""

import random
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_ccam
from dask_ccam._protect.shuffles.ledger import Ledger
from virtual import VirtualCluster
from virtual.processes import use_device

PARTS, ROWS = 12, 20_000  # too many rows for a copy, and read too quickly for parity
reads = Counter()


@pytest.fixture(autouse=True)
def _afresh():
    reads.clear()


def report(cluster):
    return dask_ccam.report(cluster.client).to_dict()


def read(number, at_random=False):
    reads[number] += 1
    use_device(0.1)
    rng = np.random.default_rng(random.getrandbits(32) if at_random else number)
    return pd.DataFrame({"key": rng.integers(0, 10**6, ROWS), "row": np.arange(ROWS) + number * ROWS})


def read_block(block_id=None):
    return read(block_id[0]).to_numpy().reshape(-1, 40)


def linger(part):
    use_device(0.1)
    return part


def table(**options):
    return dd.from_map(read, range(PARTS), meta=pd.DataFrame({"key": [0], "row": [0]}), **options)


def shuffled(**options):
    rows = table(**options).shuffle("key", shuffle_method="p2p")
    return rows.map_partitions(linger, meta=rows).compute().to_numpy()


def merged():
    rows = table().merge(table().rename(columns={"row": "other"}), shuffle_method="p2p", broadcast=False)
    return rows.map_partitions(linger, meta=rows).compute().to_numpy()


def rechunked():
    rows = da.map_blocks(read_block, chunks=((ROWS // 20,) * PARTS, (40,)), meta=np.empty((0, 0), int))
    columns = rows.rechunk((-1, 4), block_size_limit=1, method="p2p")  # or Dask joins the blocks first
    return columns.map_blocks(linger, meta=rows._meta).compute()


def kill(cluster):
    cluster.kill(cluster.workers[0].process)


def notice(cluster):
    cluster.give_notice(cluster.workers[0])


def retire(cluster):
    """As --lifetime does."""
    worker = cluster.workers[0]
    cluster.loop.create_task(worker.close_gracefully(), context=worker.process.context())


def freeze(cluster):
    cluster.workers[0].process.stop()


def in_a_fault(cluster, job, fault, moment):
    expected = job()
    reads.clear()
    with dask_ccam.protect():
        cluster.after(moment, fault, cluster)
        np.testing.assert_array_equal(job(), expected)


@pytest.mark.parametrize("moment", [0.25, 0.42])
@pytest.mark.parametrize("fault", [kill, notice, retire, freeze])
@pytest.mark.parametrize("job", [shuffled, merged, rechunked])
def test_only_the_share_of_the_worker_is_made_again(job, fault, moment):
    with VirtualCluster(4, nannies=True, limit=30) as cluster:
        in_a_fault(cluster, job, fault, moment)
        assert (report(cluster)["restarted_shuffles"], report(cluster)["moved_shuffle_shares"]) == (0, 1)
        # A retirement cuts a running task short. A frozen worker's fused transfers get a trial first.
        assert reads.total() - PARTS <= {notice: 0, retire: 1, kill: 4, freeze: 8}[fault]
        cluster.workers[0].process.resume()
        cluster.assert_clean()
        assert not [
            path for worker in cluster.workers for path in Path(worker.local_directory).glob("*sh*-*")
        ]


def test_a_new_worker_takes_a_lost_ones_share():
    def replace(cluster):
        kill(cluster)
        cluster.loop.create_task(cluster.new_worker(name="new").start())

    with VirtualCluster(4, limit=30) as cluster:
        in_a_fault(cluster, shuffled, replace, 0.25)
        unpacked = [line for line in cluster.trace if "p2pshuffle" in line and "on new (reschedule" in line]
        assert unpacked and report(cluster)["moved_shuffle_shares"] == 1


def test_inputs_that_come_out_differently_restart_the_shuffle():
    with VirtualCluster(4, nannies=True, limit=30) as cluster, dask_ccam.protect():
        cluster.after(0.25, kill, cluster)
        assert sorted(shuffled(at_random=True)[:, 1]) == list(range(PARTS * ROWS))
        assert report(cluster)["restarted_shuffles"] == 1


@pytest.mark.parametrize("setting", [{"ccam.backups": False}, {"distributed.p2p.storage.disk": False}])
def test_without_kept_shards_a_loss_restarts_it_as_in_dask(setting):
    with VirtualCluster(4, nannies=True, limit=30, config=setting) as cluster:
        in_a_fault(cluster, rechunked, kill, 0.25)
        assert report(cluster)["moved_shuffle_shares"] == 0 and reads.total() > PARTS + 4


def test_kept_shards_give_way_on_a_disk_that_is_nearly_full(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with VirtualCluster(2, limit=30) as cluster, dask_ccam.protect():
        kept = []
        folders = [Path(worker.local_directory) for worker in cluster.workers]
        for moment in (0.25, 0.5):
            cluster.after(
                moment, lambda: kept.append(sum(len(list(each.glob("ccam-*"))) for each in folders))
            )
        assert len(shuffled()) == PARTS * ROWS and kept == [2, 0]


def test_a_shuffle_ends_when_the_plugin_leaves_after_a_loss():
    def lose_both(cluster):
        kill(cluster)
        plugin = cluster.scheduler.plugins["ccam"]
        cluster.loop.call_later(0.1, plugin.detach, context=cluster.scheduler.process.context())

    with VirtualCluster(4, limit=30) as cluster:
        in_a_fault(cluster, shuffled, lose_both, 0.25)


def test_the_first_version_of_a_transfer_stands():
    ledger = Ledger(1, "abc")
    assert ledger.claim("x", "a", digest=7) == "send" and not ledger.is_needed
    assert ledger.claim("x", "b", digest=8) == ledger.claim("x", "b", digest=None) == "skip"
    assert (ledger.kept, ledger.bound) == ({"a": {"x"}}, {"a"})
    assert ledger.claim("x", "b", digest=7) == "send" and ledger.kept == {"b": {"x"}}
    ledger.lose("b")
    assert not ledger.is_whole(()) and ledger.claim("x", "c", digest=8) == "restart"
    assert ledger.claim("x", "c", digest=7) == "send" and ledger.is_whole(()) and not ledger.is_whole("c")
