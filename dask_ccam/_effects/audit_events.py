"""Which of Python's audit events are effects, and how to say so."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

MARKED_CALL = "dask_ccam.marked_call"

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = (os.devnull, "/dev/zero", "/dev/stdout", "/dev/stderr", "/dev/tty")
_SHARDS = re.compile(r"(shuffle|ccam-shards)-[0-9a-f]{32}-\d+")  # a worker's own files, of one run
MAX_PATH = 200  # characters in a description


def _is_device(path: Any) -> bool:
    return not isinstance(path, int) and os.fsdecode(path) in _DEVICES


def _is_cache(path: Any) -> bool:
    """Whether it is a place for Python's bytecode or numba's machine code."""
    if isinstance(path, int):
        return False
    path = os.fsdecode(path)
    parts = path.replace(os.sep, "/").split("/")
    if "__pycache__" in parts or {"pyc", "nbi", "nbc"} & set(parts[-1].split(".")[1:]):
        return True
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return "/.cache/numba/" in path or bool(chosen and f"{path}{os.sep}".startswith(os.path.join(chosen, "")))


def _on_path(template: str, path: Any) -> str:
    if _is_cache(path) or _is_device(path):
        return ""
    text = "a file" if isinstance(path, int) else os.fsdecode(path)
    if _SHARDS.search(text):
        return ""
    # An undecodable name could not be sent to the scheduler.
    return template.format(text.encode(errors="replace").decode()[-MAX_PATH:])


def _open(path: Any, mode: str | None, flags: int) -> str:
    # A descriptor was judged when it was opened.
    return _on_path("it opened {} for writing", path) if flags & _WRITING and type(path) is not int else ""


def _mkdir(path: Any, *_: Any) -> str:
    return "" if os.path.isdir(path) else _on_path("it made the folder {}", path)


def _sqlite(database: Any) -> str:
    name = os.fsdecode(database)
    options = name.partition("?")[2].split("&") if name.startswith("file:") else []
    return "" if name in ("", ":memory:") or {"mode=ro", "mode=memory"} & set(options) else "it used SQLite"


def _changes(template: str, position: int = 0) -> Callable[..., str]:
    return lambda *args: _on_path(template, args[position])


def _always(description: str) -> Callable[..., str]:
    return lambda *_: description


def _for_all(events: str, describe: Callable[..., str]) -> dict[str, Callable[..., str]]:
    return dict.fromkeys(events.split(), describe)


# Each function takes the event's arguments, and returns "" if this one is harmless.
ON_FILES: dict[str, Callable[..., str]] = {
    "open": _open,
    "os.mkdir": _mkdir,
    "os.rename": _changes("it renamed {}"),
    **_for_all("os.remove os.rmdir shutil.rmtree", _changes("it removed {}")),
    **_for_all("os.link os.symlink _winapi.CopyFile2", _changes("it created {}", position=1)),
    **_for_all(
        "os.truncate os.chmod os.chown os.utime os.setxattr os.removexattr", _changes("it changed {}")
    ),
    "sqlite3.connect": _sqlite,
    **_for_all(
        "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.spawn os.startfile "
        "_winapi.CreateProcess",
        _always("it started a subprocess"),
    ),
    MARKED_CALL: "it called {}, which is marked with {}()".format,
}
# A library's reader of remote data does these too.
ON_SOCKETS = {
    **_for_all("socket.connect socket.bind", _always("it opened a socket")),
    **_for_all("socket.sendto socket.sendmsg smtplib.send ftplib.sendcmd", _always("it sent to a socket")),
}
EFFECTS = ON_FILES | ON_SOCKETS


def describe_effect(event: str, args: tuple[Any, ...]) -> str:
    """Of an event in `EFFECTS`. It is "" if this one is harmless."""
    try:
        return EFFECTS[event](*args)
    except Exception:  # arguments that the call itself is about to refuse
        return ""
