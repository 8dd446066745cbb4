"""The watchdog keeps speaking for a busy worker, whatever happens to its connection."""

import asyncio
import threading
from time import monotonic
from types import SimpleNamespace

import pytest
from cluster_tools import until
from distributed.comm import listen

from dask_ccam._protocol import messages
from dask_ccam._worker import watchdog


@pytest.mark.parametrize("fault", ["dropped while idle", "dropped while busy", "refused at first"])
def test_it_connects_again(fault, monkeypatch):
    comms, signs, state = [], [], SimpleNamespace(busy=True, asked_in_vain=0)
    connect, refusals = watchdog.connect, [OSError()] * 2 * (fault == "refused at first")

    async def flaky_connect(*args, **kwargs):
        assert isinstance(asyncio.get_running_loop(), asyncio.SelectorEventLoop)
        if refusals:
            raise refusals.pop()
        return await connect(*args, **kwargs)

    async def serve(comm):
        comms.append(comm)
        try:
            while True:
                signs.append((comm, await comm.read()))
        except OSError:
            comm.abort()

    def last_pulse():
        state.asked_in_vain += not state.busy
        return (monotonic() - 1, 0.01) if state.busy else None

    async def main():
        async with listen("tcp://127.0.0.1:0", serve) as listener:
            scheduler = SimpleNamespace(address=listener.contact_address)
            worker = SimpleNamespace(scheduler=scheduler, connection_args={})
            before = set(threading.enumerate())
            dog = watchdog.Watchdog(worker, "worker", last_pulse)
            (thread,) = set(threading.enumerate()) - before
            try:
                dog.wake()
                await until(lambda: signs)
                if fault == "dropped while idle":
                    state.busy = False
                    await until(lambda: state.asked_in_vain)
                comms[0].abort()
                state.busy = True
                dog.wake()
                await until(lambda: signs[-1][0] is not comms[0])
            finally:
                dog.stop()
            await until(lambda: not thread.is_alive() and all(comm.closed() for comm in comms))

    monkeypatch.setattr(watchdog, "connect", flaky_connect)
    asyncio.run(main())
    assert {(sign["op"], sign["worker"]) for _, sign in signs} == {(messages.ALIVE, "worker")}
