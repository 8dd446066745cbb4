"""Put the plugin on a scheduler, and take it off again."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import pkgutil
import warnings
import weakref
from functools import partial
from typing import Any

from distributed import Client, Scheduler, get_client

from dask_ccam._api.clients import require_client
from dask_ccam._clock import monotonic
from dask_ccam._compat.annotations import kept_annotation
from dask_ccam._compat.client import labelled_graphs, watched_gathers, watched_schedulers
from dask_ccam._compat.scheduler import SchedulerAdapter, receiving_scheduler
from dask_ccam._config import warn_of_unknown_keys
from dask_ccam._protect import client as protection
from dask_ccam._protocol.messages import NAME, STUCK, TAKE_DIGESTS
from dask_ccam._versions import VERSION, mismatch

AGENT_PATIENCE = 5.0
FIRST_VERSION = "0.1.0"  # the only one whose clients do not state theirs

_tried: weakref.WeakSet[Client] = weakref.WeakSet()
_uninstalled: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_unsupported: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_pending: dict[Client, asyncio.Future[None]] = {}
_mismatches: weakref.WeakKeyDictionary[Client, str] = weakref.WeakKeyDictionary()


def preload(scheduler: Scheduler) -> None:
    """Start the plugin, on the scheduler's event loop. On a Dask that it does not fit, say so instead."""
    from dask_ccam._api.features import FEATURES
    from dask_ccam._compat.names import missing_names
    from dask_ccam._scheduler.plugin import StragglerPlugin
    from dask_ccam._views.dashboard import attach

    _uninstalled.discard(scheduler)
    if NAME in scheduler.plugins or scheduler in _unsupported:
        return
    if missing := missing_names():
        _unsupported.add(scheduler)
        lacks = f"This version of Dask lacks {', '.join(missing)}, which dask_ccam's plugin needs."
        SchedulerAdapter(scheduler).warn(f"{lacks} Jobs run as plain Dask.")
        return
    plugin = StragglerPlugin(scheduler, FEATURES)
    kept_annotation.acquire(plugin)  # graphs are optimised here too
    plugin.on_stop.append(partial(kept_annotation.release, plugin))
    plugin.attach()
    plugin.on_stop.append(attach(scheduler, plugin.snapshot))


def graph_arrived() -> None:
    """A graph that needs the plugin is being unpickled, perhaps by a scheduler."""
    scheduler = receiving_scheduler()
    if scheduler and NAME not in scheduler.plugins and scheduler not in _uninstalled:
        preload(scheduler)


async def _start(dask_scheduler: Scheduler, version: str = FIRST_VERSION) -> str | None:
    """Returns what keeps a client of that version from using the workers."""
    from dask_ccam._api.worker_versions import WorkerVersions

    if version != VERSION:
        raise RuntimeError(mismatch(VERSION, "the scheduler", version, "this client"))
    preload(dask_scheduler)
    plugin: Any = dask_scheduler.plugins.get(NAME)
    deadline = monotonic() + AGENT_PATIENCE
    while plugin and not plugin.agents.ready and monotonic() < deadline:
        await asyncio.sleep(0.01)
    return plugin.extension(WorkerVersions).admit_client() if plugin else None


def _stop(dask_scheduler: Scheduler) -> None:
    _uninstalled.add(dask_scheduler)
    plugin: Any = dask_scheduler.plugins.get(NAME)
    if plugin:
        plugin.detach()


async def scheduler_mismatch(client: Client) -> str | None:
    """What to say if the scheduler has another version. It is asked without any code of ours."""
    found = await client.run_on_scheduler(pkgutil.resolve_name, "dask_ccam:__version__")
    return None if found == VERSION else mismatch(found, "the scheduler", VERSION, "this client")


def versions_agree(client: Client) -> bool:
    """As far as is known. If they do not, the client's jobs are left to plain Dask."""
    return client not in _mismatches


async def _install(client: Client) -> None:
    await client
    if await client.run_on_scheduler(importlib.util.find_spec, "dask_ccam") is None:
        raise ImportError(
            f"dask_ccam is not installed on the scheduler at {client.scheduler.address}. "
            "Install it on the scheduler and on every worker."
        )
    problem = await scheduler_mismatch(client) or await client.run_on_scheduler(_start, version=VERSION)
    _tried.add(client)
    if problem:
        _mismatches[client] = problem
        raise RuntimeError(problem)
    _mismatches.pop(client, None)
    watched_gathers.acquire(client.scheduler.address, STUCK)
    kept_annotation.acquire()


async def _uninstall(client: Client) -> None:
    from dask_ccam._resident.steps.links import tell_of_steps

    await tell_of_steps(client)  # while there is a plugin to hear it
    _tried.discard(client)
    watched_gathers.release(client.scheduler.address)
    await client.run_on_scheduler(_stop)
    if not (protection.is_on() or _pending or any(other.status == "running" for other in _tried)):
        labelled_graphs.release()
        watched_schedulers.release()
        kept_annotation.release()


def _client(client: Client | None, caller: str) -> Client:
    try:
        client = get_client() if client is None else client
    except ValueError:
        raise RuntimeError(f"{caller} needs a distributed.Client, and none is open") from None
    return require_client(client, caller)


def install(client: Client | None = None) -> Any:
    """Install the plugin on the scheduler, as the first product would. Await it on an async client."""
    warn_of_unknown_keys()
    client = _client(client, "install")
    return client.sync(_install, client)


def uninstall(client: Client | None = None) -> Any:
    """Remove the plugin and its patches. Running jobs finish as plain Dask; resident arrays are dropped."""
    client = _client(client, "uninstall")
    return client.sync(_uninstall, client)


async def _install_or_warn(client: Client, required: bool) -> None:
    try:
        await _install(client)
    except Exception as error:
        if client.status == "running" and not (required and client in _mismatches):
            warnings.warn(f"Jobs will not be protected: {error}", RuntimeWarning, stacklevel=1)
    finally:
        del _pending[client]


def start_installing(client: Client, required: bool = False) -> asyncio.Future[None] | None:
    """On the client's event loop. Returns what to wait for, unless its first use is over."""
    if client not in _tried:
        _tried.add(client)
        _pending[client] = asyncio.ensure_future(_install_or_warn(client, required))
    return _pending.get(client)


async def _finish_installing(client: Client, required: bool) -> None:
    if pending := start_installing(client, required):
        await asyncio.shield(pending)


async def _take_digests(client: Client) -> None:
    await _finish_installing(client, False)
    with contextlib.suppress(OSError, ValueError):  # the plugin, or the scheduler, has left
        await getattr(client.scheduler, TAKE_DIGESTS)()


def take_digests() -> None:
    """Of the data that is on the current cluster already, before a worker that holds some can freeze."""
    try:
        client = Client.current()
    except ValueError:
        return
    if client.status != "running" or not client.futures or not versions_agree(client):
        return
    if client.asynchronous:
        client.loop.add_callback(_take_digests, client)
    else:
        client.sync(_take_digests, client)


def ensure_installed(client: Client | None = None, required: bool = False) -> bool:
    """Install on first use, and warn if that fails. Without a client it does nothing.

    False if the cluster is known to have another version. If our code is `required` there, that raises.
    """
    kept_annotation.acquire()
    try:
        client = client or Client.current()
    except ValueError:
        return True
    if client.status != "running":
        return True
    if client.asynchronous:
        start_installing(client)
    elif client not in _tried or client in _pending:
        client.sync(_finish_installing, client, required)
    if required and client in _mismatches:
        raise RuntimeError(_mismatches[client])
    return versions_agree(client)
