"""Headless Chromium, for the tests that look at the page."""

import shutil
from contextlib import contextmanager

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium_page(width=1500, height=820):
    """Yield a page, and the list that its console errors and uncaught exceptions go to."""
    playwright = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("bokeh")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        page, errors = browser.new_page(viewport={"width": width, "height": height}), []
        page.set_default_timeout(90_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page, errors


def wait_for_row(page, label):
    """Wait until the plots, which are canvases, have a row with this label."""
    page.wait_for_function(
        """label => [...(window.Bokeh?.documents[0]?._all_models.values() ?? [])].some(
            model => model.type == "ColumnDataSource" && model.get_column("label")?.includes(label))""",
        arg=label,
    )


def plot_boxes(page):
    """Where each visible plot is."""
    return [box for plot in page.locator(".bk-Figure").all() if (box := plot.bounding_box())]
