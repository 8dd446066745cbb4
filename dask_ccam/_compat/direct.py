"""A connection from the client to a coroutine on a worker, past the scheduler and the worker's task state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client, Worker
from distributed.comm import Comm, connect
from distributed.core import Status, clean_exception, send_recv
from distributed.protocol.pickle import dumps

from dask_ccam._versions import SameVersion

PRIVATE_NAMES = (
    "distributed.core:Status.dont_reply",
    "distributed.core:clean_exception",
    "distributed.core:send_recv",
    "distributed.worker:run",
)

Serve = Callable[[Comm], Awaitable[None]]


async def open_channel(client: Client, address: str, serve: Serve) -> Comm:
    """Connect to a worker, which runs `serve` on its end. It returns once the worker has answered."""
    comm = await connect(address, **client.connection_args)
    try:
        function = dumps(SameVersion(_add_handler, "this client", f"the worker {address}"))
        reply = await send_recv(comm, op="run", function=function, args=dumps((serve,)))
        raise_if_error(reply)
        await comm.write({"op": _operation(serve)})
    except BaseException:
        comm.abort()
        raise
    return comm


def raise_if_error(reply: dict[str, Any]) -> None:
    """Raise the exception that a worker sent in place of a reply."""
    if "exception" in reply:
        raise clean_exception(**reply)[1] or RuntimeError(reply["exception_text"])


def _operation(serve: Serve) -> str:
    return f"ccam_{serve.__name__}"


def _add_handler(serve: Serve, dask_worker: Worker) -> None:
    async def handler(comm: Comm) -> Status:
        await serve(comm)
        return Status.dont_reply

    dask_worker.handlers[_operation(serve)] = handler
