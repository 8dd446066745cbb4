"""Decorators that say whether a function may run a second time.

The marker is the function of the task, because fusion drops annotations and keeps functions.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, ParamSpec, TypeVar

import cloudpickle
from dask.tokenize import normalize_token
from dask.utils import funcname

from dask_ccam._effects.audit_events import MARKED_CALL

P = ParamSpec("P")
R = TypeVar("R")
Marker = Literal["once", "restartable", "repeatable"]


class MarkedFunction:
    """A function, with its author's word on whether it may run a second time."""

    __wrapped__: Callable[..., Any]

    def __init__(self, func: Callable[..., Any], marker: Marker) -> None:
        self.__name__ = self.__qualname__ = funcname(func)
        functools.update_wrapper(self, func, updated=())
        self.marker = marker
        if inspect.iscoroutinefunction(func):
            # `inspect` knows a coroutine function by these, and a worker awaits only what it knows.
            while isinstance(func, functools.partial):
                func = func.func
            self.__code__, self.__defaults__, self.__kwdefaults__ = func.__code__, None, None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.marker != "repeatable":
            sys.audit(MARKED_CALL, self.__name__, self.marker)  # it may be called from unknown code
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        bind = getattr(type(self.__wrapped__), "__get__", None)
        bound = bind(self.__wrapped__, instance, owner) if bind else self.__wrapped__
        if bound is self.__wrapped__:
            return self
        if isinstance(bound, MethodType) and bound.__func__ is self.__wrapped__:
            return MethodType(self, bound.__self__)
        return MarkedFunction(bound, self.marker)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the name by which the function itself would be pickled.
        if self._is_importable():
            return self.__qualname__
        return MarkedFunction, (self.__wrapped__, self.marker)

    def _is_importable(self) -> bool:
        module = self.__module__ or "__main__"
        by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
        if any(f"{module}.".startswith(f"{name}.") for name in by_value):
            return False
        found: Any = sys.modules.get(module)
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is self

    def __dask_tokenize__(self) -> object:
        what = (self.__module__, self.__qualname__) if self._is_importable() else self.__wrapped__
        return "ccam-marker", self.marker, normalize_token(what)

    def __repr__(self) -> str:
        return f"{self.marker}({self.__wrapped__!r})"


def _mark(func: Callable[P, R], marker: Marker) -> Callable[P, R]:
    if hasattr(type(func), "__dask_graph__"):
        raise TypeError(
            f"{marker}() takes a function, not a Dask collection. "
            f"Mark the function first: dask.delayed({marker}(func))"
        )
    if not callable(func):
        raise TypeError(f"{marker}() takes a function, not {type(func).__name__}")
    return MarkedFunction(func, marker)


def once(func: Callable[P, R]) -> Callable[P, R]:
    """Declare that a function has effects, so that dask_ccam never repeats a task that calls it.

    Without a marker, such a task may get a confined copy, which is stopped at its first effect. This spares
    that work, and covers what confinement cannot see.
    Dask itself still runs a task again if its worker dies.

    Parameters
    ----------
    func : callable
        It is not changed. The outermost marker holds for everything that it wraps.

    Returns
    -------
    callable
        A function with the same name, signature and behaviour.

    See Also
    --------
    repeatable, restartable

    Examples
    --------
    >>> @dask_ccam.once
    ... def publish(block):
    ...     return session.post(url, data=block.tobytes()).status_code
    """
    return _mark(func, "once")


def restartable(func: Callable[P, R]) -> Callable[P, R]:
    """Declare that a function has effects, but may start over once its first attempt is dead.

    Use this for a function that replaces its output whole, wherever an earlier attempt stopped. Under
    :func:`protect`, a worker that falls silent in the middle of it is ended, and the task runs elsewhere.
    Two attempts never run at once.

    Parameters
    ----------
    func : callable
        It is not changed. The outermost marker holds for everything that it wraps.

    Returns
    -------
    callable
        A function with the same name, signature and behaviour.

    See Also
    --------
    once, repeatable

    Examples
    --------
    >>> @dask_ccam.restartable
    ... def export(block, path):
    ...     np.savetxt(path, block)
    """
    return _mark(func, "restartable")


def repeatable(func: Callable[P, R]) -> Callable[P, R]:
    """Declare that a function may run twice at once, so that its second copies need no confinement.

    The attempt that loses may go on after the job has returned. Use this for a function that has no
    effects, or only harmless ones such as downloading its input or filling a cache.

    Parameters
    ----------
    func : callable
        It is not changed. The outermost marker holds for everything that it wraps.

    Returns
    -------
    callable
        A function with the same name, signature and behaviour.

    See Also
    --------
    once, restartable

    Examples
    --------
    >>> tiles = [dask.delayed(dask_ccam.repeatable(download))(url) for url in urls]
    """
    return _mark(func, "repeatable")
