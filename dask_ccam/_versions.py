"""Notice that two processes have different versions of this package, whatever the other one is."""

from __future__ import annotations

import re
from importlib import import_module
from operator import getitem
from typing import Any

VERSION: str = import_module("dask_ccam").__version__

_FOUND = re.compile(r"dask_ccam is version (\S+) on ")
# Text, because no function of ours is sure to exist at the other end.
_CHECK = """
from dask_ccam import __version__ as found
if found != version:
    raise RuntimeError(message.format(found))
"""


def mismatch(found: str, where: str, version: str, other: str) -> str:
    return (
        f"dask_ccam is version {found} on {where}, but {version} on {other}. "
        "Install the same version on the client, the scheduler and every worker."
    )


def version_in(error: str) -> str | None:
    """The version that was found, if the text of this error tells of a mismatch."""
    return match[1] if (match := _FOUND.search(error)) else None


class SameVersion:
    """Unpickles as `value`. Under another version it raises a `RuntimeError` before `value` is looked at."""

    def __init__(self, value: object, sender: str, receiver: str) -> None:
        self._value = value
        self._check = _Check(mismatch("{}", receiver, VERSION, sender))

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._check, self._value), 1)


class _Check:
    """The comparison, made as it is unpickled."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_CHECK, {"version": VERSION, "message": self._message})
