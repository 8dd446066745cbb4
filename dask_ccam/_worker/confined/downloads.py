"""Let a confined run read over HTTP.

The kernel lets it open no connection. Its worker opens one for it, but only for an HTTP library, and all that
is then sent, before any encryption, has to be whole GET and HEAD requests.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import ssl
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from dask_ccam import _tuning as tuning

MAX_MESSAGE = MAX_HEAD = 1 << 16
_LIBRARIES = ("http", "urllib3", "aiohttp", "aiohappyeyeballs", "httpcore")
_METHODS = (b"GET ", b"HEAD ", b"CONNECT ")  # the last asks a proxy for a tunnel, which is checked in turn
_NO_PLAIN_READ = re.compile(
    rb"^(upgrade|transfer-encoding|x-(http-)?method(-override)?)\s*:|^content-length\s*:(?!\s*0\s*$)",
    re.IGNORECASE | re.MULTILINE,
)
_TLS_HANDSHAKE = b"\x16\x03"


class Requests:
    """What has been sent on one connection."""

    def __init__(self) -> None:
        self._head = b""
        self.encrypted = False  # so it is checked one layer up

    def objection(self, data: bytes) -> str:
        """To sending these bytes next."""
        *heads, self._head = (self._head + data).split(b"\r\n\r\n")
        for head in filter(None, (*heads, self._head)):
            if not any(head.startswith(method) or method.startswith(head) for method in _METHODS):
                method = re.match(rb"[A-Z]{3,10}(?= )", head)
                return f"it sent an HTTP {method[0].decode()}" if method else "it sent to a socket"
        if any(map(_NO_PLAIN_READ.search, heads)) or len(self._head) > MAX_HEAD:
            return "it sent more than a plain HTTP GET"
        return ""


# On the worker


def serve(channel: socket.socket) -> None:
    """Answer one question of the child's. It may take long, and the child may be gone by then."""
    with contextlib.suppress(OSError, ValueError):
        question = json.loads(channel.recv(MAX_MESSAGE))
        reply = channel.dup()
        threading.Thread(target=_answer, args=(reply, *question), name="ccam-download", daemon=True).start()


def _answer(channel: socket.socket, what: str, args: list[Any]) -> None:
    with channel, contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        message: list[Any] = [None, None]  # an error's number, and its text or the answer
        descriptors = []
        try:
            if what == "look up":
                message[1] = socket.getaddrinfo(*args)
            else:
                connection = stack.enter_context(socket.socket(args[0], socket.SOCK_STREAM))
                connection.settimeout(tuning.LONGEST_WAIT)
                connection.connect(tuple(args[1]))
                descriptors.append(connection.fileno())
        except (OSError, TypeError, ValueError) as error:
            message = [getattr(error, "errno", None) or 0, str(error)]
        socket.send_fds(channel, [json.dumps(message).encode()], descriptors)


# In the child


def _called_by_an_http_library() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.partition(".")[0] in _LIBRARIES for module in modules)


class Downloads:
    """Takes the place of the ways in which Python connects and sends. Only a child may do that."""

    def __init__(self, channel: int, refuse: Callable[[str], NoReturn]) -> None:
        self._channel, self._refuse = socket.socket(fileno=channel), refuse
        self._asking = threading.Lock()
        self._connections: dict[int, Requests] = {}  # by descriptor
        self._layers: weakref.WeakKeyDictionary[Any, Requests] = weakref.WeakKeyDictionary()
        socket.getaddrinfo = self._look_up
        socket.socket.connect = lambda sock, address: self._connect(sock, address)  # type: ignore[method-assign]
        for name in ("send", "sendall"):
            self._guard(socket.socket, name, self._check_socket)
        for name in ("sendmsg", "sendfile"):
            self._guard(socket.socket, name, lambda sock, _: self._check_socket(sock, b"?"))
        for owner, name in (ssl.SSLSocket, "send"), (ssl.SSLSocket, "write"), (ssl.SSLObject, "write"):
            self._guard(owner, name, self.check)

    @staticmethod
    def _guard(owner: type, name: str, check: Callable[[Any, Any], None]) -> None:
        send = getattr(owner, name)

        def guarded(sender: Any, data: Any, *args: Any) -> Any:
            check(sender, data)
            return send(sender, data, *args)

        setattr(owner, name, guarded)

    def _ask(self, what: str, *args: Any) -> tuple[Any, list[int]]:
        with self._asking:
            os.write(self._channel.fileno(), json.dumps([what, args]).encode())
            message, descriptors, *_ = socket.recv_fds(self._channel, MAX_MESSAGE, 1)
        number, answer = json.loads(message)
        if number is not None:
            raise (socket.gaierror if what == "look up" else OSError)(number, answer)
        return answer, descriptors

    def _look_up(
        self, host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        host = host.decode() if isinstance(host, bytes) else host
        found = self._ask("look up", host, port, family, type, proto, flags)[0]
        return [(*entry[:-1], tuple(entry[-1])) for entry in found]

    def _connect(self, sock: Any, address: Any) -> None:
        is_tcp = sock.type == socket.SOCK_STREAM and sock.family in (socket.AF_INET, socket.AF_INET6)
        if not (is_tcp and _called_by_an_http_library()):
            self._refuse("it opened a socket")
        (connection,) = self._ask("connect", sock.family, address)[1]
        os.dup2(connection, sock.fileno())
        os.close(connection)
        sock.settimeout(sock.gettimeout())
        self._connections[sock.fileno()] = Requests()

    def _check_socket(self, sock: socket.socket, data: Any) -> None:
        if sock.family == socket.AF_UNIX or (requests := self._connections.get(sock.fileno())) is None:
            return  # an event loop wakes itself so; the kernel stops any other
        requests.encrypted = requests.encrypted or bytes(data[:2]) == _TLS_HANDSHAKE
        if not requests.encrypted and (objection := requests.objection(bytes(data))):
            self._refuse(objection)

    def check(self, sender: Any, data: Any) -> None:
        """What is handed to a layer above the socket."""
        requests = self._layers.setdefault(sender, Requests())
        readable = isinstance(data, bytes | bytearray | memoryview)
        if objection := requests.objection(bytes(data) if readable else b"?"):
            self._refuse(objection)
