"""The page in a real browser."""

import json
import re
import threading
from urllib.request import ProxyHandler, build_opener

import dask.array as da
import numpy as np
import pytest
import synthetic
from browser import chromium_page, plot_boxes, wait_for_row
from cluster_tools import LOOPBACK, process_cluster, wait_until
from distributed import LocalCluster, wait
from prometheus_client.parser import text_string_to_metric_families
from proxy import nginx

import dask_ccam
from dask_ccam._views.dashboard import attach


def on_loop(cluster, function, *args):
    async def call():
        return function(*args)

    return cluster.sync(call)


def test_a_frozen_worker_is_marked_during_a_job():
    matrix, vector = np.random.default_rng(0).random((300, 40)), np.arange(40.0)
    with chromium_page() as (page, errors), process_cluster(3) as client:
        # In a list, because Playwright's stack traces keep this frame's variables alive.
        # This code decodes whichever block the frozen worker has.
        encoded = [dask_ccam.encode(matrix, code="rkrp-nonsystematic", redundancy=1)]
        page.goto(client.dashboard_link.replace("/status", "/system"))
        page.get_by_role("link", name="Ccam", exact=True).click()
        wait_for_row(page, "1")
        marked = page.locator("tr:has(> td:first-child:text-is('1')):has(span:text-is('unresponsive'))")

        def step():
            vector[:] += 1
            np.testing.assert_allclose((encoded[0] @ vector).compute(), matrix @ vector)
            return marked.count()

        with dask_ccam.testing.freeze(client, 1):
            wait_until(step, timeout=120)
            wait_for_row(page, "1 unresponsive")
            page.get_by_text("decoded from parity").wait_for()
        marked.wait_for(state="detached")
        assert errors == []
        encoded.clear()


def test_the_page_updates_behind_a_prefix_and_shows_names_as_text():
    markup = "<b>$$x$$</b>"
    shown = synthetic.snapshot(0, frozen=(), rounds=0) | {"products": [], "residents": []}
    with (
        chromium_page() as (page, errors),
        LocalCluster(n_workers=0, scheduler_kwargs={"http_prefix": "/team/dask"}, **LOOPBACK) as cluster,
    ):
        detach = on_loop(cluster, attach, cluster.scheduler, lambda: shown)
        base = f"http://127.0.0.1:{cluster.scheduler.http_server.port}/team/dask"
        page.goto(f"{base}/ccam")
        page.get_by_text("There are no workers").wait_for()

        shown = synthetic.snapshot(50, name=lambda index: markup if index == 3 else index)
        page.get_by_text(f"Worker {markup} is unresponsive").wait_for()
        wait_for_row(page, f"{markup} unresponsive")
        assert page.locator("b, mjx-container").count() == 0

        for plot in ("workers", "timeline"):
            page.goto(f"{base}/individual-ccam-{plot}")
            wait_for_row(page, "49")
        page.goto(f"{base}/individual-ccam-summary")
        page.get_by_text("5 blocks decoded from parity").wait_for()
        assert errors == []

        contexts = list(cluster.scheduler.http_application.applications[-1].applications.values())
        with page.expect_console_message(lambda message: "Lost websocket" in message.text):
            on_loop(cluster, detach)
        documents = on_loop(cluster, lambda: [s.document for context in contexts for s in context.sessions])
        assert not any(document.session_callbacks for document in documents)


def test_the_plots_stack_on_a_phone_and_nothing_scrolls_sideways():
    with chromium_page(width=390) as (page, errors), LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        detach = on_loop(cluster, attach, cluster.scheduler, synthetic.eventful)
        page.goto(cluster.dashboard_link.replace("/status", "/ccam"))
        page.get_by_text("Why: it is marked once").wait_for()

        def plots_by_row():
            tops = [box["y"] for box in plot_boxes(page)]
            return [tops.count(top) for top in sorted(set(tops))]

        wait_until(lambda: plots_by_row() == [2, 2, 2])  # each plot beside its names
        boxes = plot_boxes(page) + [table.bounding_box() for table in page.locator("table:visible").all()]
        assert all(box["width"] > 100 and box["x"] + box["width"] <= 390 for box in boxes)
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        page.set_viewport_size({"width": 1500, "height": 820})
        wait_until(lambda: plots_by_row() == [4])
        assert errors == []
        on_loop(cluster, detach)


def test_a_real_cluster_behind_a_prefix_is_shown_before_and_after_a_restart():
    def decode_a_block():
        with dask_ccam.testing.lose_blocks([0]):
            a = da.ones((4, 4), chunks=(2, 4))
            np.testing.assert_allclose(dask_ccam.matmul(a, np.eye(4), redundancy=1).compute(), 1)

    def fetch(path):
        with build_opener(ProxyHandler({})).open(f"{base}{path}") as reply:
            return reply.read().decode()

    with (
        chromium_page() as (page, errors),
        process_cluster(2, scheduler_kwargs={"http_prefix": "/team/dask"}) as client,
    ):
        base = f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/team/dask"
        page.goto(f"{base}/ccam")
        decode_a_block()
        page.get_by_text("1 block decoded from parity").wait_for()

        client.restart(timeout=120)
        decode_a_block()
        page.get_by_text("2 blocks decoded from parity").wait_for()  # on the page that was left open

        listed = json.loads(fetch("/individual-plots.json")).values()  # as JupyterLab finds its panes
        summary, timeline, workers = sorted(path.rpartition("/")[2] for path in listed if "ccam" in path)
        for pane in (timeline, workers):
            page.goto(f"{base}/{pane}")
            wait_for_row(page, "0")
            wait_until(lambda: len(plot_boxes(page)) >= 2)
            assert page.locator(".navbar").count() == 0
        page.goto(f"{base}/{summary}")
        page.get_by_text("2 blocks decoded from parity").wait_for()
        assert errors == []

        families = list(text_string_to_metric_families(fetch("/metrics")))
        samples = {family.name: family.samples for family in families}
        assert len(samples) == len(families) and "dask_scheduler_clients" in samples
        assert [sample.value for sample in samples["dask_ccam_decoded_blocks"]] == [2]
        assert sorted(sample.labels["worker"] for sample in samples["dask_ccam_worker_straggling"]) == [
            "0",
            "1",
        ]


def test_a_job_has_a_row_with_its_name_and_outcome():
    def write_report(number):
        return 1 / number

    with chromium_page() as (page, errors), process_cluster(2) as client:
        page.goto(client.dashboard_link.replace("/status", "/ccam"))
        for numbers, text in ((range(1, 9), "8 of 8.*finished"), (range(4), "3 of 4.*failed")):
            with dask_ccam.protect():
                wait(client.map(write_report, numbers, pure=False))
            page.locator("tr", has_text=re.compile(f"write_report.*{text}")).wait_for()
        assert errors == []


@pytest.mark.parametrize("how", ["uninstalled", "frozen"])
def test_a_page_that_gets_no_news_says_so(how):
    with chromium_page() as (page, _), process_cluster(1) as client:
        page.goto(client.dashboard_link.replace("/status", "/ccam"))
        healthy, stale = map(page.get_by_text, ("The only worker is healthy", "This page is out of date"))
        healthy.wait_for()
        page.wait_for_function("Bokeh.documents[0].roots()[0].ccam_watch")
        thaw = threading.Event()
        try:
            dask_ccam.uninstall() if how == "uninstalled" else client.cluster.loop.add_callback(thaw.wait)
            stale.wait_for()
            assert healthy.count() == 0
        finally:
            thaw.set()
        dask_ccam.install() if how == "uninstalled" else healthy.wait_for()


def test_with_many_workers_a_death_stays_in_view_and_other_events_can_be_opened():
    shown = synthetic.snapshot(40) | {"products": [], "residents": [], "groups": []}
    shown["events"] = [synthetic.event(60, synthetic.address(1), "left the cluster", lasting=True)]
    shown["events"] += [synthetic.event(9 - i, "", f"notice {i}") for i in range(9)]

    def ticking():
        shown["time"] += 1
        return shown

    with chromium_page(1280, 720) as (page, errors), LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        detach = on_loop(cluster, attach, cluster.scheduler, ticking)
        page.goto(cluster.dashboard_link.replace("/status", "/ccam"))
        wait_for_row(page, "39")
        wait_until(lambda: 0 < (page.get_by_text("left the cluster").bounding_box() or {"y": 0})["y"] < 700)
        assert not page.get_by_text("notice 0").is_visible()
        page.get_by_text("5 more").dispatch_event("pointerdown")
        opened = shown["time"]
        wait_until(lambda: shown["time"] > opened + 2)
        page.get_by_text("notice 0").wait_for()
        assert errors == []
        on_loop(cluster, detach)


def test_the_page_is_live_behind_nginx(tmp_path):
    with process_cluster(2, scheduler_kwargs={"http_prefix": "/team/dask"}) as client:
        port = client.cluster.scheduler.http_server.port
        with nginx(tmp_path, "/team/dask/", port) as base, chromium_page() as (page, errors):
            page.goto(f"{base}/team/dask/system")
            page.get_by_role("link", name="Ccam", exact=True).click()
            page.get_by_text("All 2 workers are healthy").wait_for()
            with dask_ccam.protect():
                wait(client.map(abs, range(5)))
            page.locator("tr", has_text=re.compile("abs.*5 of 5")).wait_for()
            assert page.url == f"{base}/team/dask/ccam" and errors == []
            assert page.request.get(f"{base}/team/dask/ccam/report.json").json()["jobs"][0]["name"] == "abs"
