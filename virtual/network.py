"""Dask's connections without sockets. Messages are serialized, and arrive in order, late or never."""

from __future__ import annotations

import asyncio
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, Literal

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, Comm, CommClosedError, Connector
from distributed.comm.registry import Backend
from distributed.protocol import dumps, loads
from distributed.utils import nbytes

from virtual import processes
from virtual.loop import Loop
from virtual.processes import Process

SCHEME = "virtual"
LATENCY = 0.0002, 0.0006  # seconds, at least and at most
BANDWIDTH = 1e9  # bytes per second
TCP_TIMEOUT = 30.0  # Dask's default


@dataclass(eq=False)
class Link:
    """The way between two hosts, in both directions."""

    delay: float = 0.0
    bandwidth: float = BANDWIDTH
    cuts: int = 0  # as by a firewall that drops packets: nobody is told
    ends: dict[End, None] = field(default_factory=dict)


class End(Comm):
    """One end of a connection."""

    other: End

    def __init__(self, network: Network, process: Process, local: str, peer: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self.process, self._network, self._loop = process, network, network.loop
        self._local_addr, self._peer_addr = f"{SCHEME}://{local}", f"{SCHEME}://{peer}"
        self.link = network.link(process.host, parse_host_port(peer)[0])
        self.link.ends[self] = None
        self._closed, self._last_due = False, 0.0
        self._unsent: deque[list[Any] | None] = deque()  # None is the end of the stream
        self._overdue = 0  # of those, how many only a cut holds back
        self._received: deque[list[Any] | None] = deque()
        self._reader: asyncio.Future[None] | None = None

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self._closed:
            raise CommClosedError("the connection is closed")
        context = {"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options}
        frames = dumps(msg, serializers=serializers, on_error=on_error, context=context)
        # The first frame holds real timings, whose length must not steer the run.
        self._send([bytearray(frame) for frame in frames], sum(map(nbytes, frames[1:])))
        return sum(map(nbytes, frames))

    def _send(self, frames: list[Any] | None, size: int) -> None:
        delay = self._network.latency() + self.link.delay + size / self.link.bandwidth
        self._last_due = max(self._last_due, self._loop.now + delay)
        self._unsent.append(frames)
        self._loop.call_at(self._last_due, self._due, context=self._network.context)

    def _due(self) -> None:
        self._overdue += 1
        self.deliver()

    def deliver(self) -> None:
        while self._overdue and not self.link.cuts:
            self._overdue -= 1
            self.other.receive(self._unsent.popleft())
        if self._closed and not self._unsent:
            self.link.ends.pop(self, None)

    def receive(self, frames: list[Any] | None) -> None:
        self._received.append(frames)
        if frames is None and len(self._received) == 1:
            self.abort()
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def read(self, deserializers: Any = None) -> Any:
        while not (self._received or self._closed):
            self._reader = self._loop.create_future()
            await self._reader
        if self._closed or (frames := self._received.popleft()) is None:
            self.abort()
            raise CommClosedError("the connection is closed")
        return loads(frames, deserialize=self.deserialize, deserializers=deserializers)

    def abort(self) -> None:
        if not self._closed:
            self._closed = True
            self._send(None, 0)
            if self._reader and not self._reader.done():
                self._reader.set_result(None)

    async def close(self) -> None:
        self.abort()

    def closed(self) -> bool:
        return self._closed


class Port(BaseListener):
    """Where a server listens."""

    prefix = f"{SCHEME}://"

    def __init__(
        self, network: Network, location: str, handler: Callable[..., Any], deserialize: bool
    ) -> None:
        super().__init__()
        self._network, self._handler, self.deserialize = network, handler, deserialize
        self.process, self._context = processes.current(), copy_context()
        port = parse_host_port(location, 0)[1] if location else 0
        self.location = unparse_host_port(self.process.host, port or next(network.port_numbers))

    async def start(self) -> None:
        self._network.ports[self.location] = self

    def stop(self) -> None:
        self._network.ports.pop(self.location, None)

    def accept(self, end: End) -> None:
        async def serve() -> None:
            try:
                await self.on_connection(end)
            except CommClosedError:
                return
            await self._handler(end)

        self._network.loop.create_task(serve(), context=self._context.copy())

    @property
    def listen_address(self) -> str:
        return self.prefix + self.location

    contact_address = listen_address


class Network(Backend, Connector):
    """All links and ports of one cluster."""

    def __init__(self, loop: Loop, rng: random.Random) -> None:
        self.loop, self._rng, self.context = loop, rng, Context()
        self.ports: dict[str, Port] = {}
        self.port_numbers = itertools.count(10_000)
        self._links: defaultdict[tuple[str, str], Link] = defaultdict(Link)

    def link(self, one: str, other: str) -> Link:
        return self._links[min(one, other), max(one, other)]

    def latency(self) -> float:
        return self._rng.uniform(*LATENCY)

    def cut(self, links: Sequence[Link]) -> Callable[[], None]:
        """Until the function that is returned is called. In time their connections fail, as TCP's do."""

        def time_out() -> None:
            for end in [end for link in links for end in link.ends]:
                end.abort()

        def mend() -> None:
            timer.cancel()
            for link in links:
                link.cuts -= 1
                for end in list(link.ends):
                    end.deliver()

        for link in links:
            link.cuts += 1
        timer = self.loop.call_later(TCP_TIMEOUT, time_out, context=self.context)
        return mend

    def close_all_of(self, process: Process) -> None:
        """As its host's kernel does when a process ends."""
        for port in [port for port in self.ports.values() if port.process is process]:
            port.stop()
        for end in [end for link in self._links.values() for end in link.ends if end.process is process]:
            end.abort()

    async def knock(self, location: str) -> Literal["open", "refused"]:
        """A host answers for a process that is stopped, but nothing answers over a link that is cut."""
        link = self.link(processes.current().host, self.get_address_host(location))
        await asyncio.sleep(2 * (self.latency() + link.delay))
        while link.cuts:
            await asyncio.sleep(1.0)  # when TCP first tries again
        return "open" if location in self.ports else "refused"

    async def connect(self, address: str, deserialize: bool = True, **_: Any) -> End:
        process = processes.current()
        if await self.knock(address) == "refused" or process.dead:
            raise CommClosedError("connection refused") from ConnectionRefusedError()
        port, local = self.ports[address], unparse_host_port(process.host, next(self.port_numbers))
        near = End(self, process, local, address, deserialize)
        far = End(self, port.process, address, local, port.deserialize)
        near.other, far.other = far, near
        port.accept(far)
        return near

    def get_connector(self) -> Connector:
        return self

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **_: Any) -> Port:
        return Port(self, loc, handle_comm, deserialize)

    def get_address_host(self, loc: str) -> str:
        return parse_host_port(loc, 0)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        return loc

    def get_local_address_for(self, loc: str) -> str:
        return processes.current().host
