"""Add routes to, and take them from, a running scheduler's HTTP server, which Dask has no API for."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tornado.routing import PathMatches, Rule
from tornado.web import RequestHandler

if TYPE_CHECKING:
    from distributed import Scheduler

PRIVATE_NAMES = (
    "distributed.http.routing:RoutingApplication.applications",
    "distributed.node:ServerNode.http_application",
    "tornado.routing:PathMatches.regex",
    "tornado.routing:RuleRouter.rules",
    "tornado.web:Application.wildcard_router",
)


def dask_bokeh_app(scheduler: Scheduler) -> Any:
    """The Bokeh application behind Dask's own dashboard, or None if there is no dashboard."""
    bokeh = sys.modules.get("bokeh.server.tornado")
    apps = scheduler.http_application.applications
    return next((app for app in apps if bokeh and isinstance(app, bokeh.BokehTornado)), None)


def _dask_route(scheduler: Scheduler, path: str) -> Rule | None:
    """The route that Dask has for `path`, under whatever prefix."""
    for rule in scheduler.http_application.wildcard_router.rules:
        if isinstance(rule.matcher, PathMatches) and rule.matcher.regex.pattern.endswith(f"{path}$"):
            return rule
    return None


def _url_prefix(scheduler: Scheduler) -> str:
    """The scheduler's `http_prefix`, which it does not keep, as "" or "/like/this"."""
    if (app := dask_bokeh_app(scheduler)) is not None:
        return app.prefix
    for path in ("/json/identity.json", "/health", "/metrics"):  # the config can turn each one off
        if (rule := _dask_route(scheduler, path)) and isinstance(rule.matcher, PathMatches):
            return rule.matcher.regex.pattern.removesuffix(f"{path}$")
    return ""


def add_route(
    scheduler: Scheduler, path: str, handler: type[RequestHandler], **arguments: Any
) -> Callable[[], None]:
    """Serve `path` ahead of any route that Dask has for it, until the returned function is called."""
    rules = scheduler.http_application.wildcard_router.rules
    rule = Rule(PathMatches(_url_prefix(scheduler) + path), handler, arguments)
    rules.insert(0, rule)
    return lambda: rules.remove(rule)


def append_to_route(scheduler: Scheduler, path: str, more: Callable[[], bytes]) -> Callable[[], None] | None:
    """Add `more()` to Dask's answer at `path`, until the returned function is called. None if it has none."""
    if (route := _dask_route(scheduler, path)) is None:
        return None

    class AppendingHandler(route.target):  # type: ignore[name-defined]
        """Dask's own handler, with more to say."""

        def get(self) -> None:
            super().get()
            self.write(more())

    return add_route(scheduler, path, AppendingHandler, **route.target_kwargs)
