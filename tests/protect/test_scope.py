"""Which jobs `protect()` covers, and what it leaves as it is in plain Dask."""

import asyncio
import gc
import operator
import subprocess
import sys
import traceback
from collections import Counter

import dask
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from distributed import Client, get_client, get_worker, wait
from distributed.utils import open_port
from holding import Hold, frozen

import dask_ccam
from dask_ccam import _tuning as tuning
from dask_ccam._worker.confined import parent as confined

calls = Counter()


@pytest.fixture(autouse=True)
def fresh():
    calls.clear()
    yield
    dask_ccam.disable()


def on(worker):
    return {"workers": [worker.address], "allow_other_workers": True}


def is_protected(s, future):
    return plugin_of(s).tasks.peek(s.tasks[future.key]).protected


async def finished(c, number):
    await wait(future := c.submit(operator.neg, number))
    return future


@ccam_cluster(workers=1, install=False)
async def test_it_covers_what_is_submitted_until_it_ends(c, s, worker):
    with dask_ccam.protect():
        with dask_ccam.protect():
            inner = await finished(c, 1)
        outer = await finished(c, 2)
    after = await finished(c, 3)
    with dask_ccam.enable():
        enabled = await finished(c, 4)
    dask_ccam.protect()
    called = await finished(c, 5)
    with dask.config.set({"ccam.rescue": "False"}):
        without_rescue = await finished(c, 6)
    dask_ccam.disable()
    disabled = await finished(c, 7)
    assert all(is_protected(s, future) for future in (inner, outer, called))
    assert not any(is_protected(s, future) for future in (after, enabled, without_rescue, disabled))


@pytest.mark.parametrize("value", ["soon", -1, True])
def test_a_bad_fence_after_is_named_at_once(value):
    with dask.config.set({"ccam.fence-after": value}), pytest.raises(ValueError, match=r"ccam\.fence-after"):
        dask_ccam.protect()


@ccam_cluster(workers=3, config={"ccam.protect": True})
async def test_the_scheduler_can_protect_every_client(c, s, victim, *others):
    async with Client(s.address, asynchronous=True) as other:
        with frozen(victim):
            assert await other.submit(operator.neg, 1, **on(victim)) == -1
    assert totals(s)["rescued_tasks"] == 1


def load_store_sales(number):
    return -number


@ccam_cluster(workers=3)
async def test_a_pure_function_is_copied_whatever_its_name(c, s, *workers, monkeypatch):
    monkeypatch.setattr(tuning, "OVERDUE_FLOOR", 0.1)
    with dask_ccam.protect():
        siblings = c.map(load_store_sales, range(3), key=[("sales", i) for i in range(3)])
        await wait(siblings)
        with Hold(workers, lambda key, mark: key == ("sales", 3)):
            assert await c.submit(load_store_sales, 3, key=("sales", 3)) == -3
    assert (totals(s)["rescued_tasks"], totals(s)["moved_tasks"]) == (1, 0)


@ccam_cluster(workers=3)
async def test_without_confinement_only_known_functions_get_copies(c, s, victim, *others, monkeypatch):
    monkeypatch.setattr(confined, "obstacle", lambda: "nothing can be confined here")
    functions = operator.neg, dask_ccam.repeatable(load_store_sales), load_store_sales
    with dask_ccam.protect():
        await wait(futures := [c.submit(np.multiply, np.ones(10**4), 1, **on(victim))])
        futures = [c.submit(func, futures[0], **on(victim)) for func in functions]
        await wait(futures)
        with frozen(victim):
            sums = [c.submit(np.sum, future) for future in futures]
            await wait(sums[:2])
            await until(
                lambda: any("nothing can be confined" in row["reason"] for row in totals(s)["waiting"])
            )
            assert not sums[2].done()
    assert await c.gather(sums) == [-(10**4)] * 3


@ccam_cluster(workers=0, real=True)
async def test_a_worker_that_is_known_by_a_host_name_gets_its_permits(c, s):
    port = open_port("127.0.0.1")
    async with start_worker(s, port=port, contact_address=f"tcp://localhost:{port}"):
        await until(lambda: all(agent.hired for agent in plugin_of(s).agents.states.values()))
        with dask_ccam.protect():
            assert await c.submit(dask_ccam.once(load_store_sales), 1) == -1


def fails_twice(number):
    calls[number] += 1
    if calls[number] <= 2:
        raise ZeroDivisionError("not yet")
    return number


@ccam_cluster(workers=2)
async def test_errors_tracebacks_and_retries_are_dasks(c, s, *workers):
    async def outcome(number):
        future = c.submit(fails_twice, number, retries=1)
        frames = traceback.extract_tb(await future.traceback())
        return repr(await future.exception()), [frame.name for frame in frames], calls[number]

    await dask_ccam.uninstall(c)
    plain = await outcome(1)
    await dask_ccam.install(c)
    with dask_ccam.protect():
        assert await outcome(2) == plain
        assert await c.submit(fails_twice, 3, retries=2) == 3


def where(_):
    return get_worker().address


@ccam_cluster(workers=2)
async def test_restrictions_and_resources_bind(c, s, first, second):
    async with start_worker(s, resources={"GPU": 1}) as special:
        with dask_ccam.protect(), frozen(first), frozen(special):
            futures = [c.submit(where, 0, workers=[first.address]), c.submit(where, 1, resources={"GPU": 1})]
            await until(lambda: len(totals(s)["waiting"]) == 2)
            assert {row["reason"] for row in totals(s)["waiting"]} == {"no other worker may run it"}
        assert await c.gather(futures) == [first.address, special.address]


@pytest.mark.parametrize("direct", [False, True])
@ccam_cluster(workers=3)
async def test_a_result_reaches_the_client_past_its_frozen_holder(c, s, victim, *others, direct):
    with dask_ccam.protect():
        await wait(future := c.submit(operator.neg, 1, **on(victim)))
    with frozen(victim):
        assert await c.gather(future, direct=direct) == -1


@ccam_cluster(workers=3)
async def test_a_gather_inside_a_task_does_not_wait_for_a_frozen_holder(c, s, victim, runner, spare):
    def outer(key):
        return get_client().get_dataset(key).result()

    with dask_ccam.protect():
        await wait(inner := c.submit(operator.neg, 1, **on(victim)))
    await c.publish_dataset(inner=inner)
    with frozen(victim):
        assert await c.submit(outer, "inner", workers=[runner.address]) == -1
    await c.unpublish_dataset("inner")
    await runner.client.close()
    dask.config.config.pop("scheduler", None)  # the two default clients closed in the wrong order


@ccam_cluster(workers=3)
async def test_retirement_keeps_working(c, s, leaving, *others):
    with dask_ccam.protect():
        await wait(future := c.submit(load_store_sales, 1, **on(leaving)))
        await c.retire_workers([leaving.address])
        assert await future == -1
    assert s.task_prefixes["load_store_sales"].state_counts["memory"] == 1


@ccam_cluster(workers=2)
async def test_an_idle_suspect_is_no_thief_and_leaves_tasks_stealable(c, s, busy, suspect):
    stealing = s.extensions["stealing"]
    with frozen(suspect), Hold([busy], lambda key, mark: True):
        with dask_ccam.protect():
            running = c.submit(int, workers=[busy.address])
        await until(lambda: s.workers[suspect.address] in plugin_of(s).adapter.sidelined)
        futures = c.map(where, range(40), **on(busy))
        await until(lambda: len(busy.state.tasks) == 41)
        stealing.balance()
        assert all(s.tasks[future.key] in stealing.key_stealable for future in futures)
        assert not stealing.in_flight
    await wait([running, *futures])


def sizes(plugin):
    """The lengths of all containers that the plugin's objects reach."""
    total, seen, pending = 0, {id(vars(plugin.scheduler))}, [plugin]  # the patches lead to Dask's own
    while pending:
        item = pending.pop()
        ours = type(item).__module__.startswith("dask_ccam")
        container = isinstance(item, dict | list | set | frozenset | tuple)
        if id(item) not in seen and (ours or container):
            seen.add(id(item))
            total += len(item) if container else 1
            pending += gc.get_referents(item)
    return total


@pytest.mark.parametrize("jobs", [200, pytest.param(2000, marks=pytest.mark.slow)])
@ccam_cluster(workers=2, timeout=240)
async def test_memory_is_flat_on_a_scheduler_that_is_never_idle(c, s, *workers, jobs):
    async def run(numbers):
        for number in numbers:
            shared = c.submit(load_store_sales, number)
            assert await c.submit(sum, c.map(operator.add, [1, 2], [shared] * 2)) == 3 - 2 * number
        del shared
        await until(lambda: len(s.tasks) == 1)
        await asyncio.sleep(0)
        return sizes(plugin_of(s))

    with dask_ccam.protect():
        never = c.submit(operator.neg, 0, resources={"none has it": 1})
        before = await run(range(50))
        assert await run(range(50, 50 + jobs)) < before + jobs / 4
        assert plugin_of(s).busy and not never.done()


EXPRESSIONS = """
import warnings, dask
dask.config.set({"array.query-planning": True})
import dask.array as da, dask_ccam
from cluster_tools import process_cluster

with process_cluster(2) as client, dask_ccam.testing.freeze(client, 0), warnings.catch_warnings():
    warnings.filterwarnings("error", ".*dask_ccam")
    with dask_ccam.protect():
        assert (da.ones((40, 40), chunks=10) + 1).sum().compute() == 3200
    assert dask_ccam.report().to_dict()["rescued_tasks"]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_expression_arrays_are_rescued(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"))
    subprocess.run([sys.executable, "-c", EXPRESSIONS], check=True, timeout=120)
