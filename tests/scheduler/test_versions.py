"""A client and a cluster of different versions of the package."""

import contextlib
import operator
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner
from cluster_tools import LOOPBACK, ccam_cluster, plugin_of, process_cluster, wait_until
from distributed import Client, LocalCluster

import dask_ccam
from dask_ccam._api.install import _start
from dask_ccam._cli import ccam
from dask_ccam._versions import SameVersion, version_in

OURS, OTHER = dask_ccam.__version__, "0.0.7"
ON_SCHEDULER = f"version {OTHER} on the scheduler, but {OURS} on this client"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A folder that has the package under another version."""
    folder = tmp_path_factory.mktemp("other")
    init = Path(shutil.copytree(Path(dask_ccam.__file__).parent, folder / "dask_ccam")) / "__init__.py"
    init.write_text(init.read_text().replace(f'"{OURS}"', f'"{OTHER}"'))
    return folder


@contextlib.contextmanager
def running(folder, *command):
    """A `dask` command that imports the package from that folder."""
    command = [sys.executable, "-m", "dask", *command, "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module", params=[(), ("--preload", "dask_ccam")], ids=["bare", "preloaded"])
def other_cluster(request, other, tmp_path_factory):
    file = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    found = "--scheduler-file", str(file)
    with (
        running(other, "scheduler", "--port", "0", *found, *request.param),
        running(other, "worker", "--no-nanny", *found),
    ):
        wait_until(file.exists)
        yield str(file)


@pytest.fixture
def client(other_cluster):
    with Client(scheduler_file=other_cluster) as client:
        client.wait_for_workers(1)
        yield client


def ones():
    return da.ones((4, 4), chunks=2)


def test_every_call_that_needs_the_package_there_raises_and_none_warns(client):
    calls = [
        lambda: dask_ccam.matmul(ones(), ones()),
        lambda: dask_ccam.map_blocks(np.square, da.ones(4, chunks=2), degree=2),
        lambda: dask_ccam.encode(ones()),
        lambda: dask_ccam.persist(ones()),
        lambda: dask_ccam.replicate(ones()),
        dask_ccam.install,
        dask_ccam.report,
    ]
    for call in calls:
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match=ON_SCHEDULER):
            call()


@pytest.mark.parametrize("scope", ["protect", "enable"])
def test_existing_code_is_warned_once_and_runs_as_plain_dask(client, scope):
    with pytest.warns(RuntimeWarning, match=ON_SCHEDULER) as said, dask.config.set({"ccam.redundancy": 1}):
        for _ in range(2):
            with getattr(dask_ccam, scope)():
                assert client.submit(operator.neg, 1, pure=False).result() == -1
                assert (ones() @ ones()).sum().compute() == 64
                assert not (ones() @ ones()).name.startswith("ccam")
    assert len(said) == 1
    seen = client.run_on_scheduler(lambda dask_scheduler: [t[4] for t in dask_scheduler.transition_log])
    assert seen and not [stimulus for stimulus in seen if stimulus.startswith("ccam")]


def test_a_client_that_connects_under_protection_is_warned(other_cluster):
    with (
        pytest.warns(RuntimeWarning, match=ON_SCHEDULER) as said,
        dask_ccam.protect(),
        Client(scheduler_file=other_cluster) as client,
    ):
        assert client.gather(client.map(operator.neg, [1, 2], pure=False)) == [-1, -2]
        seen = client.run_on_scheduler(lambda dask_scheduler: [t[4] for t in dask_scheduler.transition_log])
    assert len(said) == 1
    assert seen and not [stimulus for stimulus in seen if stimulus.startswith("ccam")]


def test_the_report_command_says_so_without_a_traceback(client):
    result = CliRunner().invoke(ccam, ["report", client.scheduler.address])
    assert result.exit_code == 1 and f"Error: dask_ccam is {ON_SCHEDULER}" in result.output


def test_a_graph_that_was_built_before_its_client_is_refused(other_cluster):
    product = dask_ccam.matmul(ones(), ones())
    with Client(scheduler_file=other_cluster), pytest.raises(RuntimeError) as raised:
        product.compute()
    assert ON_SCHEDULER in str(raised.value.__cause__)


@ccam_cluster(workers=1, install=False)
async def test_a_client_that_states_no_version_is_refused(c, s, worker):
    with pytest.raises(RuntimeError, match=f"{OURS} on the scheduler, but 0.1.0 on this client"):
        await c.run_on_scheduler(_start)
    assert "ccam" not in s.plugins


@ccam_cluster(workers=3, install=False)
async def test_a_private_product_names_a_worker_of_another_version(c, s, *workers, monkeypatch):
    monkeypatch.setattr(dask_ccam, "__version__", OTHER)
    with pytest.raises(RuntimeError, match=f"^dask_ccam is version {OTHER} on the worker .* but {OURS} on"):
        await dask_ccam.private_matmul(np.eye(2), np.eye(2))


class Unknown:
    def __reduce__(self):
        return operator.truediv, (1, 0)


def test_the_version_is_checked_before_anything_else_is_unpickled(monkeypatch):
    assert pickle.loads(pickle.dumps(SameVersion([1], "here", "there"))) == [1]
    monkeypatch.setattr(dask_ccam, "__version__", OTHER)
    with pytest.raises(RuntimeError, match=f"{OTHER} on there, but {OURS} on here") as raised:
        pickle.loads(pickle.dumps(SameVersion(Unknown(), "here", "there")))
    assert version_in(repr(raised.value)) == OTHER
    assert version_in("ImportError()") is None


@contextlib.contextmanager
def other_workers(client, folder):
    """Two of them join."""
    count, worker = len(client.nthreads()), ("worker", client.scheduler.address, "--no-nanny")
    with running(folder, *worker), running(folder, *worker):
        client.wait_for_workers(count + 2)
        yield


@pytest.mark.parametrize("preload", [[], ["dask_ccam"]])
def test_workers_of_another_version_are_told_of_once(other, preload):
    text = f"version {OTHER} on the worker .* and 1 more, but {OURS} on the scheduler"
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"preload": preload}, **LOOPBACK) as cluster,
        Client(cluster) as client,
        other_workers(client, other),
    ):
        with pytest.warns(RuntimeWarning, match=text) as said, dask_ccam.protect():
            assert ones().sum().compute() == 16
        assert len(said) == 1
        with pytest.raises(RuntimeError, match=text):
            dask_ccam.encode(ones())
        assert not cluster.scheduler.get_events("warn")


def test_workers_of_another_version_that_join_later_are_told_of_once_and_avoided(other):
    text = f"version {OTHER} on the worker .*, but {OURS} on the scheduler"
    with process_cluster(1) as client, pytest.warns(UserWarning, match=text), other_workers(client, other):
        scheduler = client.cluster.scheduler
        wait_until(lambda: len(plugin_of(scheduler).agents.failed) == 2 and scheduler.get_events("warn"))
        assert dask_ccam.matmul(ones(), ones()).sum().compute() == 64
        assert len(scheduler.get_events("warn")) == 1
