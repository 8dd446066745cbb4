"""Read and check the user's options, from arguments and from Dask's config."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from dask.utils import parse_bytes, parse_timedelta

from dask_ccam._api.arrival import Arrival
from dask_ccam._codes import CODE_NAMES
from dask_ccam._config import read_flag, setting, warn_of_unknown_keys
from dask_ccam._products.client.plan import Settings
from dask_ccam._protocol.marks import Redundancy

# Every parity is a chain of tasks on the scheduler, in every group, whatever the size of the array.
MAX_REDUNDANCY = 32


class LossError(ValueError):
    """`lose_blocks` asks for more than the redundancy covers."""


@dataclass
class _Losses:
    """What one `lose_blocks` withholds, and the most coded blocks of any group that was built inside it."""

    indices: tuple[int, ...]
    largest_group: int = 0


# Not in Dask's config, which workers started meanwhile would inherit.
_losses: list[_Losses] = []


def read_code(code: str | None = None) -> str:
    name, value = _argument_or_config("code", code)
    if not isinstance(value, str) or _plain(value) not in CODE_NAMES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, CODE_NAMES))}, not {value!r}")
    return _plain(value)


def read_redundancy(redundancy: Redundancy | None = None) -> Redundancy:
    warn_of_unknown_keys()
    name, value = _argument_or_config("redundancy", redundancy)
    if isinstance(value, str) and _plain(value) == "auto":
        return "auto"
    count = as_integer(value)
    if count is None or not 0 <= count <= MAX_REDUNDANCY:
        raise ValueError(f'{name} must be "auto" or an integer from 0 to {MAX_REDUNDANCY}, not {value!r}')
    return count


def read_patience() -> float:
    value = setting("repair-delay")
    try:
        seconds = parse_timedelta(value)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        seconds = None
    if seconds is None or not seconds >= 0:
        raise ValueError(f'ccam.repair-delay must be a duration such as "10s", not {value!r}')
    return float(seconds)


def as_integer(value: object) -> int | None:
    """The integer that `value` is, or spells as text."""
    if isinstance(value, bool) or not isinstance(value, Integral | str):
        return None
    try:
        return int(value)
    except ValueError:
        return None


def read_settings(
    code: str | None = None, redundancy: Redundancy | None = None, lose: bool = True
) -> Settings:
    enabled = read_flag("enabled")
    settings = Settings(
        code=read_code(code),
        redundancy=read_redundancy(redundancy),
        rescue=read_flag("rescue") and enabled,
        enabled=enabled,
        rewrites=read_flag("rewrite"),
        panel_bytes=_read_bytes("panel-size"),
        task_bytes=None if setting("task-memory") is None else _read_bytes("task-memory"),
        lost=lost_blocks() if enabled and lose else (),
        arrival=Arrival() if enabled else None,
    )
    if settings.lost and settings.redundancy == "auto":
        raise LossError(
            'lose_blocks needs an explicit redundancy, as an argument or ccam.redundancy, not "auto"'
        )
    return settings


def lost_blocks() -> tuple[int, ...]:
    """The coded blocks that the innermost `testing.lose_blocks` withholds, in order."""
    return _losses[-1].indices if _losses else ()


def note_group(blocks: int) -> None:
    """Tell `lose_blocks` that a group of so many coded blocks has been built."""
    if _losses:
        _losses[-1].largest_group = max(_losses[-1].largest_group, blocks)


@contextmanager
def losing(indices: tuple[int, ...]) -> Iterator[None]:
    _losses.append(losses := _Losses(indices))
    try:
        yield
    finally:
        _losses.pop()
    # Only now, as a later product might have had larger groups.
    if losses.largest_group and (absent := [index for index in indices if index >= losses.largest_group]):
        warnings.warn(
            f"lose_blocks has not lost the blocks {absent}, as no group has them: "
            f"the largest has the blocks 0 to {losses.largest_group - 1}",
            stacklevel=3,
        )


def _plain(text: str) -> str:
    return text.strip().lower()


def _argument_or_config(key: str, argument: object) -> tuple[str, Any]:
    return (f"ccam.{key}", setting(key)) if argument is None else (key, argument)


def _read_bytes(key: str) -> int:
    value = setting(key)
    try:
        size = 0 if isinstance(value, bool) else parse_bytes(value)
    except (AttributeError, OverflowError, TypeError, ValueError):
        size = 0
    if size <= 0:
        raise ValueError(f'ccam.{key} must be a positive size such as "64 MiB", not {value!r}')
    return size
