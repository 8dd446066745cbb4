"""`optimize`, `enable` and `disable`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import dask
import dask.array as da
from dask.array.core import Array

from dask_ccam._api.containers import arrays_in, map_arrays
from dask_ccam._api.options import LossError, read_flag, read_patience, read_settings
from dask_ccam._api.planning import check_promises, install_if_on_cluster, warn_once
from dask_ccam._api.scopes import Scope, Scopes
from dask_ccam._compat.annotations import kept_annotation
from dask_ccam._compat.arrays import meta_of
from dask_ccam._compat.expression_arrays import expression_arrays_are_on
from dask_ccam._products.client.plan import Settings
from dask_ccam._products.client.recognise import ENDINGS, UnknownLayout, find_product
from dask_ccam._products.client.rewrite import (
    Verdict,
    judge,
    judge_all,
    mark_for_rescue,
    replace_all,
    replace_top,
)
from dask_ccam._promotion.client import shortcut_for
from dask_ccam._protect import client as protection
from dask_ccam._resident.client.stepped import SteppedArray

T = TypeVar("T")

EXPRESSION_ARRAYS = "it is an expression array, whose graph cannot be rewritten"

_enabled = False


class RewriteRefused(ValueError):
    """A product cannot be rewritten, and `ccam.strict` is set."""


def optimize(x: T) -> T:
    """The same array, with the products in its graph protected as :func:`matmul` protects its own.

    A product that cannot be rewritten keeps Dask's own tasks and gets only rescue, or raises under
    ``ccam.strict``; :func:`explain` tells which and why.

    Parameters
    ----------
    x
        A Dask array, or an xarray object, tuple, list or dict that holds some.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.ones((2000, 2000), chunks=1000)
    >>> optimize(x @ x).name.startswith("ccam-product")
    True
    """
    arrays_in(x, "optimize")
    settings = read_settings()
    return map_arrays(lambda array: _optimize_array(array, settings), x) if settings.enabled else x


def _optimize_array(array: Any, settings: Settings) -> Any:
    if not isinstance(array, Array):
        _refuse_if_strict("This array", EXPRESSION_ARRAYS)
        return array
    with _or_plain_dask():
        if any(str(name).startswith(ENDINGS) for name in array.dask.layers) and _layout_is_known():
            verdicts = judge_all(array.dask, settings)
            replaces = _accept(verdicts)
            graph, name = mark_for_rescue(array.dask, verdicts, settings), array.name
            if replaces:
                graph, name = replace_all(graph, name, verdicts)
            if graph is not array.dask and install_if_on_cluster(required=False):
                return Array(graph, name, array.chunks, meta=meta_of(array))
    return array


class enable:
    """Rewrite every product that this process builds from now on, as :func:`optimize` would.

    As a context manager, it puts things back as they were on leaving. Arrays that were built
    meanwhile stay protected. Blocks of several threads may overlap: it is on until the last has ended.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.ones((2000, 2000), chunks=1000)
    >>> with enable():
    ...     covariance = da.cov(x)
    """

    _protects = False

    def __init__(self) -> None:
        read_settings(lose=False)  # a bad setting is reported here, not at some later product
        read_flag("promote")
        read_patience()
        if read_flag("enabled") and expression_arrays_are_on():
            _refuse_if_strict("Every array", EXPRESSION_ARRAYS)
            self._warn_of_expression_arrays()
        self._blocks: list[Scope] = []
        self._call = self._started(_scopes.start(self._protects))

    def _started(self, scope: Scope) -> Scope:
        try:
            self._prepare()
        except BaseException:
            _scopes.end(scope)  # no `__exit__` will
            raise
        return scope

    def _prepare(self) -> None:
        """Called each time that it comes into force."""
        kept_annotation.acquire()
        _layout_is_known()

    def _warn_of_expression_arrays(self) -> None:
        warn_once("dask_ccam.enable() has no effect on expression arrays (array.query-planning)")

    def __enter__(self) -> Any:
        self._enter()

    def __exit__(self, *exc_info: object) -> None:
        self._leave()

    def _enter(self) -> Scope:
        prepared, block = _scopes.is_in_force(self._call), _scopes.enter(self._call)
        self._blocks.append(block if prepared else self._started(block))
        return block

    def _leave(self) -> Scope:
        return _scopes.leave(self._blocks)

    def __repr__(self) -> str:
        return "<dask_ccam: products are rewritten until disable()>"


def disable() -> None:
    """End :func:`enable` and :func:`protect`, for what is built and submitted from now on.

    A ``with`` block that another thread is in stays in force until that thread leaves it.
    """
    _scopes.disable()


def _rewrite_new_array(array: Any) -> Array | None:
    """The array plugin. Dask calls it for every array that it builds, so it has to say no quickly."""
    if not _enabled or type(array) is not Array or not array.name.startswith(ENDINGS):
        return None
    with _or_plain_dask():
        found = find_product(array.dask, array.name, (array.chunks, array.dtype))
        if found is None or not _layout_is_known():
            return None
        settings = read_settings()
        if settings.rescue and settings.redundancy == "auto" and read_flag("promote"):
            settings = replace(settings, promotes=True, patience=read_patience())
        verdict = judge(found, array.dask, settings)
        if not _accept([verdict]):
            graph = mark_for_rescue(array.dask, [verdict], settings)
            if graph is not array.dask and install_if_on_cluster(required=False):
                array.dask = graph  # in place, or the user's plugins would meet this name twice
        elif install_if_on_cluster(required=False):
            graph, name = replace_top(array.dask, verdict)
            result = Array(graph, name, array.chunks, meta=meta_of(array))
            assert verdict.plan
            shortcut = shortcut_for(verdict.plan.product, graph, result) if settings.promotes else None
            return SteppedArray.of(result, shortcut) if shortcut else result
    return None


class _OnlyOurPlugin(dict):
    """The value of `array_plugins` while the user has none.

    Dask iterates over it and finds the plugin. JSON and Dask's config merging see an empty mapping, so
    `dask.config.serialize` keeps working and workers inherit nothing.
    """

    def __iter__(self) -> Iterator[Any]:
        return iter((_rewrite_new_array,))

    def __add__(self, plugins: Sequence[Any]) -> list[Any]:
        return [*self, *plugins]

    def __radd__(self, plugins: Sequence[Any]) -> list[Any]:
        return [*plugins, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _switch(on: bool, protects: bool) -> None:
    global _enabled
    if on and _may_rewrite():
        _layout_error()  # under the scopes' lock, since it sets `array_plugins` too
    _enabled = on
    protection.switch(protects)
    others = [each for each in dask.config.get("array_plugins", None) or () if each is not _rewrite_new_array]
    if on:
        # Last, so that the user's plugins meet the replacement once: when it is built.
        dask.config.set(array_plugins=[*others, _rewrite_new_array] if others else _OnlyOurPlugin())
    elif others:
        dask.config.set(array_plugins=others)
    else:
        for spelling in ("array_plugins", "array-plugins"):
            dask.config.config.pop(spelling, None)


_scopes = Scopes(_switch)


def _accept(verdicts: Sequence[Verdict]) -> bool:
    """Whether anything is to be rewritten. Raises or warns as the settings ask."""
    for verdict in verdicts:
        if verdict.refused:
            _refuse_if_strict(f"The {verdict.found.family} of shape {verdict.found.shape}", verdict.reason)
        if verdict.plan:
            check_promises(verdict.plan)
    return any(verdict.plan for verdict in verdicts)


def _refuse_if_strict(subject: str, reason: str) -> None:
    if read_flag("strict"):
        raise RewriteRefused(f"{subject} cannot be rewritten (ccam.strict): {reason}")


@contextmanager
def _or_plain_dask() -> Iterator[None]:
    try:
        yield
    except (LossError, RewriteRefused, Warning):
        raise  # the user has asked for these
    except Exception as error:
        _give_up(error)


def _give_up(error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}"
    _refuse_if_strict("A product", reason)
    warn_once(f"dask_ccam leaves products to plain Dask {dask.__version__}, as its rewrite failed: {reason}")


def _may_rewrite() -> bool:
    return not expression_arrays_are_on() and read_flag("enabled")


def _layout_is_known() -> bool:
    if not _may_rewrite():
        return True
    if (error := _layout_error()) is not None:
        _give_up(error)
    return error is None


@functools.cache
def _layout_error() -> Exception | None:
    """Build each kind of product, and see that it is recognised as what it is."""
    try:
        with dask.config.set(array_plugins=()):
            a, b = da.ones((2, 3), chunks=(1, 2)), da.ones((3, 4), chunks=2)
            whole = da.ones((3, 3), chunks=3)
            samples = [
                (a @ b, a, b),
                (whole @ whole, whole, whole),
                (da.tensordot(a, b, 1), a, b),
                (da.einsum("ij,jk->ik", whole, whole), whole, whole),
            ]
        for sample, left, right in samples:
            found = find_product(sample.dask, sample.name)
            product = found.contraction.product if found and found.contraction else None
            if product is None or (product.left.name, product.right.name) != (left.name, right.name):
                raise UnknownLayout("this version of Dask builds its products in an unknown way")
    except Exception as error:
        return error
    return None
