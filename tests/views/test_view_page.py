"""The page in a real browser."""

import numpy as np
import synthetic
from browser import chromium_page, wait_for_row
from cluster_tools import LOOPBACK, process_cluster, wait_until
from distributed import LocalCluster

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
        encoded = [dask_ccam.encode(matrix, redundancy=1)]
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
