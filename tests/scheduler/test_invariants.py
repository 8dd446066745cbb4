"""The states of attempts and holds, and the check of them against the scheduler."""

import operator

import pytest
from cluster_tools import ccam_cluster, plugin_of, until
from holding import Hold

import dask_ccam
from dask_ccam._compat import holds


def everything(key, mark):
    return True


@ccam_cluster(workers=1)
async def test_a_held_task_counts_as_waiting_only_while_it_is_held(c, s, worker, *, monkeypatch):
    plugin = plugin_of(s)
    monkeypatch.setattr(plugin.permits, "must_wait", lambda ts: True)
    with dask_ccam.protect():
        future = c.submit(operator.neg, 1, key="held", workers=["absent"])
    await until(lambda: plugin.adapter.holds.reasons)
    ts = s.tasks["held"]
    assert plugin.adapter.holds.reasons == {ts: holds.Hold.EARLIER}
    assert (ts.prefix.states["waiting"], ts.prefix.states["no-worker"]) == (1, 0)
    plugin.validate_state()

    monkeypatch.undo()
    await until(lambda: not plugin.adapter.holds.reasons)
    assert (ts.prefix.states["waiting"], ts.prefix.states["no-worker"]) == (0, 1)
    plugin.validate_state()
    await c.cancel(future)


@ccam_cluster(workers=2, config={"distributed.scheduler.work-stealing-interval": "1h"})
async def test_a_stolen_task_is_booked_on_its_thief(c, s, victim, thief):
    plugin = plugin_of(s)
    with Hold([victim, thief], everything) as hold, dask_ccam.protect():
        busy = c.map(operator.neg, [1, 2], workers=[victim.address, thief.address])
        await until(lambda: len(hold.held) == 2)
        future = c.submit(operator.neg, 3, workers=[victim.address], allow_other_workers=True)
        await until(lambda: future.key in victim.state.tasks)
        ts = s.tasks[future.key]
        assert plugin.adapter.ask_to_move(ts, s.workers[thief.address])
        await until(lambda: future.key in thief.state.tasks)
        assert [worker for worker, load in plugin.placer.load.items() if ts in load] == [thief.address]
        plugin.validate_state()
    assert await c.gather([*busy, future]) == [-1, -2, -3]


BREAKAGES = {
    "has gone on from": lambda patch, plugin, ts, record: patch.setattr(record.attempt, "id", -1),
    "waits for": lambda patch, plugin, ts, record: patch.setattr(record.attempt, "state", "cancelled"),
    "is still booked": lambda patch, plugin, ts, record: patch.setattr(record, "attempt", None),
    "miscounted": lambda patch, plugin, ts, record: patch.setattr(record.submission, "unfinished", 2),
    "still has Hold": lambda patch, plugin, ts, record: patch.setattr(
        plugin.adapter.holds, "reasons", {ts: holds.Hold.AGENT}
    ),
}


@pytest.mark.parametrize("complaint", BREAKAGES)
@ccam_cluster(workers=1)
async def test_a_broken_state_is_noticed(c, s, worker, *, complaint):
    plugin = plugin_of(s)
    with Hold([worker], everything) as hold, dask_ccam.protect():
        future = c.submit(operator.neg, 1)
        await until(lambda: hold.held)
        ts = s.tasks[future.key]
        with pytest.MonkeyPatch.context() as patch:
            BREAKAGES[complaint](patch, plugin, ts, plugin.tasks.records[ts])
            with pytest.raises(AssertionError, match=complaint):
                plugin.validate_state()
        plugin.validate_state()
    assert await future == -1
