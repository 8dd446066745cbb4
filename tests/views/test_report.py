"""`report()` and `dask ccam report` against real schedulers."""

import json
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner
from cluster_tools import LOOPBACK, process_cluster, wait_until
from distributed import Client, Scheduler
from loops import run_async

import dask_ccam
from dask_ccam._cli import ccam

TOTALS = ("decoded_blocks", "recomputed_blocks", "rescued_tasks")


def test_it_needs_a_client():
    with pytest.raises(ValueError, match=r"needs an open distributed\.Client"):
        dask_ccam.report()
    with pytest.raises(TypeError, match="not str"):
        dask_ccam.report("tcp://127.0.0.1:8786")


@run_async
async def test_without_the_plugin_totals_are_zero_and_nothing_is_logged(caplog):
    async with Scheduler(**LOOPBACK) as scheduler, Client(scheduler.address, asynchronous=True) as client:
        report = await dask_ccam.report()
        assert [report.to_dict()[total] for total in TOTALS] == [0, 0, 0]
        assert "not installed" in repr(report) and "not installed" in report._repr_html_()
        assert "ccam" not in scheduler.plugins and "ccam_report" not in caplog.text

        await dask_ccam.install(client)
        assert "There are no workers" in repr(await dask_ccam.report(client))
        await dask_ccam.uninstall(client)
        assert "not installed" in repr(await dask_ccam.report(client))
    with pytest.raises(ValueError, match="closed"):
        dask_ccam.report(client)


@run_async
async def test_a_scheduler_that_forbids_running_functions_still_reports():
    with dask.config.set({"distributed.scheduler.blocked-handlers": ["run_function"]}):
        async with (
            Scheduler(preload=["dask_ccam"], **LOOPBACK) as scheduler,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            assert "There are no workers" in repr(await dask_ccam.report(client))


def test_every_view_agrees_while_a_worker_is_frozen():
    with process_cluster(2) as client:
        with dask_ccam.testing.lose_blocks([0]):
            a = da.ones((4, 4), chunks=(2, 4))
            np.testing.assert_allclose(dask_ccam.matmul(a, np.eye(4), redundancy=1).compute(), 1)

        def fetch(path):
            with build_opener(ProxyHandler({})).open(client.dashboard_link.replace("/status", path)) as reply:
                return reply.read().decode()

        wait_until(lambda: dask_ccam.report().to_dict()["decoded_blocks"])
        with dask_ccam.testing.freeze(client, 0):
            command = ["report", client.scheduler.address]
            views = [
                dask_ccam.report().to_dict(),
                json.loads(fetch("/ccam/report.json")),
                json.loads(CliRunner().invoke(ccam, [*command, "--json"]).stdout),
            ]
            assert [(view["decoded_blocks"], len(view["workers"])) for view in views] == [(1, 2)] * 3
            assert "\ndask_ccam_decoded_blocks_total 1.0\n" in fetch("/metrics")
            assert "1 block decoded from parity" in CliRunner().invoke(ccam, command).stdout


def test_the_command_explains_a_bad_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "nonsense://127.0.0.1:1"):
            result = CliRunner().invoke(ccam, ["report", address, "--timeout", "0.2"])
            assert result.exit_code == 1 and f"cannot reach a scheduler at {address}" in result.output
    assert "it is empty" in CliRunner().invoke(ccam, ["report", ""]).output


def test_the_commands_cost_other_dask_commands_no_imports():
    script = (
        "import sys, dask.cli; old = set(sys.modules); import dask_ccam._cli; print(*set(sys.modules) - old)"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "dask_ccam._cli" in imported
    assert not {"numpy", "numba", "scipy", "distributed", "bokeh", "matplotlib"} & set(imported)
