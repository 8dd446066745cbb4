"""The plugin among unusual workers, other versions of Dask, and errors of its own."""

import itertools
import logging
import multiprocessing
import operator
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from distributed import wait
from holding import Hold, frozen, operands, plain_block, role, sabotage
from numpy.testing import assert_allclose

import dask_ccam
from dask_ccam._codes import InaccurateDecode
from dask_ccam._compat import names
from dask_ccam._compat import scheduler as compat
from dask_ccam._compat.task_spec import Task


@ccam_cluster(workers=0)
async def test_a_process_pool_as_the_default_executor(c, s):
    a, b, expected = operands()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with start_worker(s, executor={"default": pool}):
            assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
            with dask_ccam.protect():
                assert await c.submit(operator.neg, 1) == -1


@ccam_cluster(workers=3, install=False, worker_kwargs={"blocked_handlers": ["plugin-add"]})
async def test_workers_that_refuse_the_agent_run_plain_dask_after_one_warning(c, s, *workers):
    a, b, expected = operands()
    with pytest.warns(UserWarning, match="as plain Dask") as caught:
        await dask_ccam.install(c)
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), expected)
        await until(lambda: caught)
    assert len(caught) == 1


def test_the_plugin_fits_the_installed_dask():
    script = """
from dask_ccam._compat.names import entries, exists, missing_names
print(missing_names() + [entry for entry in entries() if "(" in entry and not exists(entry)])
"""  # in a process that has no patches yet
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def sample(self, key, wait=True, *, stimulus_id, **options): ...


@pytest.mark.parametrize(
    ("parameters", "fits"),
    [
        ("key, wait, stimulus_id=, ...", True),
        ("key, wait, stimulus_id=", False),
        ("key, wait, stimulus_id, ...", False),
        ("wait, key, stimulus_id=, ...", False),
        ("key, wait, ...", False),
    ],
)
def test_a_function_must_have_the_parameters_that_are_listed(parameters, fits):
    assert names.exists(f"{__name__}:sample({parameters})") is fits


@pytest.mark.parametrize("name", ["_gone", "_task_to_msg(ts, duration)"])
@ccam_cluster(workers=2, install=False)
async def test_a_dask_that_lacks_a_name_runs_plain_after_one_warning(c, s, *workers, monkeypatch, name):
    monkeypatch.setattr(compat, "PRIVATE_NAMES", (f"distributed.scheduler:Scheduler.{name}",))
    a, b, expected = operands()
    with pytest.warns(UserWarning, match=f"lacks .*{re.escape(name)}") as caught, dask_ccam.protect():
        for redundancy in (0, 1):
            assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=redundancy)), expected)
        await until(lambda: caught)
    assert len(caught) == 1 and "ccam" not in s.plugins


@ccam_cluster(workers=2)
async def test_an_error_in_our_gather_leaves_it_to_dask(c, s, *workers, monkeypatch):
    a, b, expected = operands()
    await wait(future := c.compute(dask_ccam.matmul(a, b).sum()))
    monkeypatch.setattr(plugin_of(s).adapter, "fetch", lambda *_: 1 / 0)
    assert_allclose(await future, expected.sum())
    assert isinstance(plugin_of(s).boundary.errors.pop(), ZeroDivisionError)


@ccam_cluster(workers=3)
async def test_only_a_sign_of_life_is_a_recovery(c, s, victim, *others):
    a, b, expected = operands()
    state = lambda: totals(s)["workers"][victim.address]  # noqa: E731
    with frozen(victim):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
        await until(lambda: state()["silence"] > 3.5)
        assert state()["state"] == "unresponsive"
        assert not [event for event in totals(s)["events"] if "recovered" in event["message"]]
    await until(lambda: state()["state"] == "healthy")


@ccam_cluster(workers=4)
async def test_a_held_task_is_not_shown_as_lacking_a_worker(c, s, *workers):
    a, b, expected = operands(rows=2, columns=1)
    with Hold(workers, lambda key, mark: bool(mark)):
        future = c.compute(dask_ccam.matmul(a, b, code="rkrp-nonsystematic", redundancy=1))
        await until(lambda: s.unrunnable)
        assert not any(prefix.states["no-worker"] for prefix in s.task_prefixes.values())
    assert_allclose(await future, expected)


@ccam_cluster(workers=3)
async def test_a_refused_decode_is_counted_and_not_logged(c, s, *workers, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    a, b, expected = operands(rows=2, columns=1)

    def refuse():
        raise InaccurateDecode("too inexact")

    async def make_inaccurate(worker, key):
        worker.state.tasks[key].run_spec = Task(key, refuse)

    sabotage(workers, role("decode"), make_inaccurate)
    with Hold(workers, plain_block((0, 0))):
        future = c.compute(dask_ccam.matmul(a, b, redundancy=1))
        await until(lambda: totals(s)["refused_decodes"])
    assert_allclose(await future, expected)
    assert not [
        r.message for r in caplog.records if r.levelno >= logging.WARNING and "garbage" not in r.message
    ]


versions, written = itertools.count(1), []


def changing(block):
    return block * next(versions)


@dask_ccam.once
def export(block, number):
    written.append(number)
    return np.zeros(4000)  # too large for a receipt


@ccam_cluster(workers=2)
async def test_a_changed_input_repeats_no_finished_write(c, s, first, second):
    written.clear()
    async with start_worker(s) as victim:
        await until(lambda: plugin_of(s).agents.states[victim.address].hired)
        with dask_ccam.protect(), Hold([second], lambda key, mark: key == "gate"):
            gate = c.submit(int, key="gate", workers=[second.address])
            source = c.submit(changing, np.ones(4000), workers=[victim.address], allow_other_workers=True)
            early = c.submit(export, source, 0, workers=[first.address])
            late = c.submit(lambda block, gate: export(block, 1), source, gate, workers=[second.address])
            await wait(early)
            s.request_remove_replicas(first.address, [source.key], stimulus_id="test")
            await until(lambda: source.key not in first.data)
            await victim.close()
            await until(lambda: s.tasks[source.key].state == "memory")
        await wait([early, late])
    assert written == [0, 1]
