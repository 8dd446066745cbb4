"""Patches of `distributed.Client`, for a whole process."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import dask.base
import distributed.client
from dask.typing import Key
from distributed import Client
from distributed.utils import thread_state

from dask_ccam import _tuning as tuning
from dask_ccam._compat.patches import Patches, ProcessPatches

PRIVATE_NAMES = (
    "distributed.client:Client._instances",
    "distributed.client:Client._send_to_scheduler(msg)",
    "distributed.client:Client._send_to_scheduler_safe(msg)",
    "distributed.client:gather_from_workers(who_has, rpc, ...)",
)


@ProcessPatches
def labelled_graphs(
    patches: Patches,
    label: Callable[[], str | None],
    prepare: Callable[[Client], Awaitable[None] | None],
    understood: Callable[[Client], bool],
) -> None:
    """Send each graph with the stimulus id that `label` gives, which any scheduler accepts.

    If `prepare` returns an awaitable, that graph and all later messages of its client wait for it. A graph
    goes without its label unless by then that is `understood` by the client's cluster.
    """
    send, send_on_loop = Client._send_to_scheduler, Client._send_to_scheduler_safe
    held: WeakKeyDictionary[Client, tuple[list[dict[str, Any]], asyncio.Future[None]]] = WeakKeyDictionary()

    def send_labelled(client: Client, msg: dict[str, Any]) -> None:
        if msg.get("op") == "update-graph" and (stimulus_id := label()):
            msg["stimulus_id"] = stimulus_id
        send(client, msg)

    def send_now(client: Client, msg: dict[str, Any]) -> None:
        if msg.get("op") == "update-graph" and not understood(client):
            msg.pop("stimulus_id", None)
        send_on_loop(client, msg)

    def flush(client: Client, _: object) -> None:
        for msg in held.pop(client)[0]:
            send_now(client, msg)

    def send_when_prepared(client: Client, msg: dict[str, Any]) -> None:
        labelled = msg.get("op") == "update-graph" and "stimulus_id" in msg
        if labelled and client not in held and (preparing := prepare(client)):
            held[client] = [], asyncio.ensure_future(preparing)
            held[client][1].add_done_callback(functools.partial(flush, client))
        if (
            held
            and client in held
            and msg.get("op") not in ("heartbeat-client", "close-client", "close-stream")
        ):
            held[client][0].append(msg)
        else:
            send_now(client, msg)

    patches.set(Client, "_send_to_scheduler", send_labelled)
    patches.set(Client, "_send_to_scheduler_safe", send_when_prepared)


@ProcessPatches
def watched_gathers(patches: Patches, question: str) -> None:
    """Give up a gather straight from the workers once the scheduler answers `question` with yes.

    The client then asks the scheduler for the results, which has them made again elsewhere. The users are
    the addresses of the schedulers that have the plugin.
    """
    gather = distributed.client.gather_from_workers

    async def watched(who_has: Mapping[Key, Collection[str]], rpc: Any, **options: Any) -> Any:
        fetch = asyncio.ensure_future(gather(who_has, rpc, **options))
        try:
            await asyncio.wait([fetch], timeout=tuning.SLOW_TICK)  # most are over by then, and ask nothing
            client = None if fetch.done() else next((c for c in Client._instances if c.rpc is rpc), None)
            while client and client.scheduler and client.scheduler.address in watched_gathers.users:
                try:
                    stuck = await getattr(client.scheduler, question)(holders=list(who_has.items()))
                except Exception:  # the plugin has left
                    break
                if stuck and not fetch.done():
                    return {}, list(who_has), [], []
                if (await asyncio.wait([fetch], timeout=tuning.RETRY_PAUSE))[0]:
                    break
            return await fetch
        finally:
            fetch.cancel()

    patches.set(distributed.client, "gather_from_workers", watched)


@ProcessPatches
def watched_schedulers(patches: Patches, chosen: Callable[[Any], None]) -> None:
    """Tell `chosen` of the `get` that each computation is about to use, if that is no `Client`'s.

    Libraries ask for the synchronous scheduler to look at small things, so that request is passed over.
    """
    get_scheduler = dask.base.get_scheduler

    @functools.wraps(get_scheduler)
    def watched(get: Any = None, scheduler: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = get_scheduler(get, scheduler, *args, **kwargs)
        is_aside = scheduler in ("sync", "synchronous", "single-threaded") or hasattr(thread_state, "key")
        if not (found is None or is_aside or isinstance(getattr(found, "__self__", None), Client)):
            chosen(found)
        return found

    patches.set(dask.base, "get_scheduler", watched)
