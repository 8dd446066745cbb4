"""The `with protect():` blocks that the calling code's work belongs to, each known by an id."""

from __future__ import annotations

from contextvars import ContextVar

from dask_ccam._clock import new_id

Blocks = tuple[str, ...]  # one, after those that it is nested in

_open: dict[str, Blocks] = {}
_entered: ContextVar[Blocks] = ContextVar("ccam-job-blocks", default=())


def enter() -> str:
    block = new_id()[:16]
    _open[block] = (*_own(), block)
    _entered.set(_open[block])
    return block


def leave(block: str) -> None:
    _open.pop(block, None)


def _own() -> Blocks:
    return tuple(block for block in _entered.get() if block in _open)


def current() -> Blocks:
    """A thread without a block, such as one of a pool, works for the only one that is open."""
    if own := _own():
        return own
    chains = list(_open.values())
    return chains[-1] if chains and all(chain[-1] in chains[-1] for chain in chains) else ()
