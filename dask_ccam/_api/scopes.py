"""Which calls of `enable` and `protect` are in force. Threads and tasks end theirs in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Scope:
    """A bare call, or one entry into its `with` block."""

    protects: bool
    is_block: bool = False
    ended: bool = False
    # What was done inside a block, and is undone on leaving it
    started: list[Scope] = field(default_factory=list)
    disabled: list[Scope] = field(default_factory=list)


class Scopes:
    """The whole process rewrites while any scope is in force, and protects while one that protects is."""

    def __init__(self, switch: Callable[[bool, bool], None]) -> None:
        self._switch = switch
        self._lock = threading.RLock()
        self._in_force: set[Scope] = set()
        self._entered: ContextVar[tuple[Scope, ...]] = ContextVar("ccam-blocks", default=())

    def start(self, protects: bool) -> Scope:
        """A bare call. Inside a block that does as much, it ends with the block."""
        with self._lock:
            call = Scope(protects)
            if blocks := [block for block in self._own_blocks() if block.protects >= protects]:
                blocks[-1].started = [*(each for each in blocks[-1].started if not each.ended), call]
            self._in_force.add(call)
            self._apply()
            return call

    def is_in_force(self, scope: Scope) -> bool:
        return scope in self._in_force

    def enter(self, call: Scope) -> Scope:
        """A new block, which takes the place of the call."""
        with self._lock:
            block = Scope(call.protects, is_block=True)
            self._entered.set((*self._own_blocks(), block))
            self._in_force.add(block)
            self.end(call)
            return block

    def leave(self, blocks: list[Scope]) -> Scope:
        """End one of an object's blocks, and take it off that list: the caller's innermost, if it has one."""
        with self._lock:
            block = ([each for each in self._own_blocks() if each in blocks] or blocks)[-1]
            blocks.remove(block)
            self.end(block)
            return block

    def end(self, scope: Scope) -> None:
        with self._lock:
            for each in (scope, *scope.started):
                each.ended = True
                self._in_force.discard(each)
            self._in_force.update(each for each in scope.disabled if not each.ended)
            self._apply()

    def disable(self) -> None:
        """End all but the blocks of other threads and tasks, which were promised their whole length."""
        with self._lock:
            own = self._own_blocks()
            disabled = {scope for scope in self._in_force if not scope.is_block or scope in own}
            self._in_force -= disabled
            if own:
                own[-1].disabled += disabled
            self._apply()

    def _own_blocks(self) -> list[Scope]:
        return [block for block in self._entered.get() if not block.ended]

    def _apply(self) -> None:
        self._switch(bool(self._in_force), any(scope.protects for scope in self._in_force))
