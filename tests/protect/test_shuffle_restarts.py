"""What an earlier run of a shuffle leaves behind does not fail the next one."""

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, totals
from distributed.shuffle._exceptions import P2PConsistencyError
from distributed.shuffle._worker_plugin import ShuffleWorkerPlugin

import dask_ccam

VALUES = np.arange(64.0).reshape(8, 8)


def answer_stale(monkeypatch, runs, restart_first=True):
    """In these runs, the outputs get the number of an old run from the barrier, as from a late transfer."""
    barrier, seen = ShuffleWorkerPlugin.barrier, []

    def late(self, shuffle_id, run_ids):
        seen.append(max(run_ids))
        if restart_first and len(seen) == 1:
            return barrier(self, shuffle_id, [*run_ids, -1])  # Dask restarts a shuffle whose inputs disagree
        return barrier(self, shuffle_id, run_ids) - (len(seen) in runs)

    monkeypatch.setattr(ShuffleWorkerPlugin, "barrier", late)
    return seen


async def rechunked(client):
    with dask_ccam.protect():
        future = client.compute(da.from_array(VALUES, (2, -1)).rechunk((-1, 2), method="p2p"))
    try:
        return await future
    finally:
        future.release()


@ccam_cluster(workers=2)
async def test_a_stale_answer_after_a_restart_starts_the_shuffle_over(c, s, *workers, monkeypatch):
    seen = answer_stale(monkeypatch, {2})
    np.testing.assert_array_equal(await rechunked(c), VALUES)
    assert (len(seen), totals(s)["restarted_shuffles"]) == (3, 1)


@pytest.mark.parametrize("stale_runs, restart_first", [({2, 3}, True), ({1}, False)])
@ccam_cluster(workers=2)
async def test_an_error_that_no_restart_explains_reaches_the_user(
    c, s, *workers, monkeypatch, stale_runs, restart_first
):
    seen = answer_stale(monkeypatch, stale_runs, restart_first)
    with pytest.raises(P2PConsistencyError, match="stale"):
        await rechunked(c)
    assert len(seen) == max(stale_runs)
