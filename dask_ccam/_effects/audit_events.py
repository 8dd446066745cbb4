"""Which of Python's audit events are effects, and how to say so."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal

Kind = Literal["file", "weak"]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = (os.devnull, "/dev/zero", "/dev/stdout", "/dev/stderr", "/dev/tty")
MAX_PATH = 200  # characters in a description


def is_device(path: Any) -> bool:
    return not isinstance(path, int) and os.fsdecode(path) in _DEVICES


def is_cache(path: Any) -> bool:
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
    if is_cache(path) or is_device(path):
        return ""
    text = "a file" if isinstance(path, int) else os.fsdecode(path)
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


def _for_all(
    events: str, kind: Kind, describe: Callable[..., str]
) -> dict[str, tuple[Kind, Callable[..., str]]]:
    return dict.fromkeys(events.split(), (kind, describe))


# Each function takes the event's arguments, and returns "" if this one is harmless.
EFFECTS = {
    **_for_all("open", "file", _open),
    **_for_all("os.mkdir", "file", _mkdir),
    **_for_all("os.rename", "file", _changes("it renamed {}")),
    **_for_all("os.remove os.rmdir shutil.rmtree", "file", _changes("it removed {}")),
    **_for_all("os.link os.symlink _winapi.CopyFile2", "file", _changes("it created {}", position=1)),
    **_for_all(
        "os.truncate os.chmod os.chown os.utime os.setxattr os.removexattr", "file", _changes("it changed {}")
    ),
    **_for_all("sqlite3.connect", "file", _sqlite),
    **_for_all(
        "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.spawn os.startfile "
        "_winapi.CreateProcess",
        "file",
        _always("it started a subprocess"),
    ),
    **_for_all("socket.connect socket.bind", "weak", _always("it opened a socket")),
    **_for_all(
        "socket.sendto socket.sendmsg http.client.send smtplib.send ftplib.sendcmd",
        "weak",
        _always("it sent to a socket"),
    ),
}
