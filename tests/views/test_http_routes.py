"""What `attach` serves, on real schedulers with imagined snapshots."""

import json
import subprocess
import sys

import dask
import pytest
import synthetic
from distributed import Client, Scheduler
from loops import run_async
from prometheus_client.parser import text_string_to_metric_families
from tornado.httpclient import AsyncHTTPClient

import dask_ccam
from dask_ccam._views.dashboard import attach


def scheduler(dashboard=True, **options):
    return Scheduler(host="127.0.0.1", dashboard=dashboard, dashboard_address="127.0.0.1:0", **options)


async def get(server, path):
    url = f"http://127.0.0.1:{server.http_server.port}{path}"
    response = await AsyncHTTPClient().fetch(url, raise_error=False, request_timeout=90)
    return response.code, response.body.decode()


async def metrics(server, prefix=""):
    _, text = await get(server, f"{prefix}/metrics")
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.parametrize("dashboard", [True, False])
@pytest.mark.parametrize("prefix", ["", "/team/dask"])
@run_async
async def test_attach_detach_and_attach_again(prefix, dashboard, caplog):
    async with scheduler(dashboard, http_prefix=prefix or "/") as server:

        async def served():
            plots = json.loads((await get(server, f"{prefix}/individual-plots.json"))[1]).values()
            return {
                "json": (await get(server, f"{prefix}/ccam/report.json"))[0] == 200,
                "metrics": ("dask_ccam_decoded_blocks_total",) in await metrics(server, prefix),
                "page": (await get(server, f"{prefix}/ccam"))[0] == 200,
                "plot": (await get(server, f"{prefix}/individual-ccam-timeline"))[0] == 200,
                "nav": (await get(server, f"{prefix}/system"))[1].count('href="ccam"'),
                "jupyterlab": sum("ccam" in path for path in plots),
            }

        expected = dict.fromkeys(["json", "metrics"], True)
        expected |= dict.fromkeys(["page", "plot", "nav"], dashboard) | {"jupyterlab": 3 * dashboard}
        for _ in range(2):
            detach = attach(server, synthetic.snapshot)
            assert await served() == expected
            detach()
            detach()
        assert not any((await served()).values())
        assert not [record for record in caplog.records if record.name.startswith("dask_ccam")]


@run_async
async def test_schedulers_in_one_process_keep_their_own_figures():
    async with scheduler() as first, scheduler() as second:
        detach_first = attach(first, lambda: synthetic.snapshot(8, slow=(5,)))
        detach_second = attach(second, lambda: synthetic.snapshot(4, frozen=()))
        found = await metrics(first)
        assert [found["dask_ccam_workers", state] for state in ("healthy", "slow", "unresponsive")] == [
            6,
            1,
            1,
        ]
        assert found["dask_ccam_worker_straggling", "3"] == 1
        assert found["dask_ccam_worker_speed_ratio", "5"] == 0.15
        assert found["dask_ccam_resident_arrays", "degraded"] == 1
        assert found["dask_ccam_redundant_seconds_total",] == 25
        assert ("dask_scheduler_clients",) in found

        detach_first()
        assert (await metrics(second))["dask_ccam_workers", "healthy"] == 4
        assert json.loads((await get(second, "/ccam/report.json"))[1]) == synthetic.snapshot(4, frozen=())
        assert (await get(second, "/ccam"))[0] == 200
    detach_second()  # after its scheduler has closed


@run_async
async def test_metrics_tell_of_waits_fences_products_and_resident_data():
    awkward = 'a"b\\c\n{d} \N{SNOWMAN}'
    names = {1: 2, 2: "2", 3: awkward}
    async with scheduler(False) as server:
        detach = attach(server, lambda: synthetic.eventful(name=lambda index: names.get(index, f"w{index}")))
        found = await metrics(server)
        detach()
    totals = {"moved_tasks": 4, "copied_tasks": 3, "fenced_workers": 1, "restarted_shuffles": 2}
    totals |= {"rebuilt_chunks": 9, "refused_decodes": 6}
    expected = {(f"{name}_total",): value for name, value in totals.items()} | {
        ("waiting_tasks", "it has started and may have effects", "export", awkward): 2,
        ("longest_wait_seconds",): 8,
        ("workers", "healthy"): 5,
        ("worker_straggling", awkward): 1,
        ("worker_straggling", f"2 ({synthetic.address(1)})"): 0,
        ("running_products",): 1,
        ("product_tasks_remaining",): 18,
        ("resident_arrays", "recomputing"): 1,
        ("resident_kinds", "promoted"): 1,
        ("resident_spare_workers",): 1,
        ("resident_spare_hosts",): 1,
    }
    assert {key: found.get((f"dask_ccam_{key[0]}", *key[1:])) for key in expected} == expected


@run_async
async def test_the_routes_come_with_the_plugin_or_with_a_preload():
    async with scheduler() as server, Client(server.address, asynchronous=True) as client:
        assert (await get(server, "/ccam"))[0] == 404
        await dask_ccam.install(client)
        assert (await get(server, "/ccam"))[0] == 200
    async with scheduler(preload=["dask_ccam"]) as server:
        assert (await get(server, "/ccam"))[0] == 200
        assert 'href="ccam"' in (await get(server, "/system"))[1]


@run_async
async def test_a_broken_snapshot_spares_dasks_own_metrics():
    async with scheduler() as server:
        detach = attach(server, lambda: 1 / 0)
        assert (await get(server, "/ccam/report.json"))[0] == 500
        assert ("dask_scheduler_clients",) in await metrics(server)
        detach()


@run_async
async def test_a_page_that_cannot_be_mounted_is_logged_and_leaves_nothing(monkeypatch, caplog):
    monkeypatch.setattr("dask_ccam._compat.bokeh_app.template_variables", lambda scheduler: {})
    async with scheduler() as server:
        detach = attach(server, synthetic.snapshot)
        assert "without this part of its dashboard: page" in caplog.text
        assert len(server.http_application.applications) == 1
        assert (await get(server, "/ccam/report.json"))[0] == 200
        detach()


@run_async
async def test_metrics_stay_off_where_the_config_turns_them_off():
    with dask.config.set({"distributed.scheduler.http.routes": ["distributed.http.health"]}):
        async with scheduler(False, http_prefix="/x") as server:
            detach = attach(server, synthetic.snapshot)
            assert (await get(server, "/x/metrics"))[0] == 404
            assert (await get(server, "/x/ccam/report.json"))[0] == 200
            detach()


def test_json_is_served_without_bokeh_and_prometheus():
    script = """
import asyncio, sys
sys.modules["bokeh"] = sys.modules["prometheus_client"] = None
from distributed import Scheduler
from tornado.httpclient import AsyncHTTPClient
from dask_ccam._views.dashboard import attach

async def main():
    async with Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as server:
        attach(server, lambda: {"decoded_blocks": 7})
        url = f"http://127.0.0.1:{server.http_server.port}/ccam/report.json"
        print((await AsyncHTTPClient().fetch(url)).body.decode())

asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(result.stdout) == {"decoded_blocks": 7}, result.stderr
    assert "dask_ccam" not in result.stderr
