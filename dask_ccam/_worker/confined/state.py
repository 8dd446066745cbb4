"""Notice the effects that make no system call: changes to the objects that a task can name."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import io
import logging
import operator
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from queue import SimpleQueue
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from distributed import Client, Worker, get_worker

from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._effects import libraries
from dask_ccam._effects.identity import attributes_of, names_in
from dask_ccam._effects.markers import MarkedFunction
from dask_ccam._worker.fingerprint import fingerprint

_ATOMS = frozenset({int, float, complex, bool, str, bytes, NoneType, range, object, *np.sctypeDict.values()})
_CACHE = type(functools.cache(abs))
# These hold their whole state as references.
_CONTAINERS = (list, dict, set, deque, tuple, frozenset, SimpleQueue, CellType, MappingProxyType)
_HOLDERS = (MethodType, functools.partial, staticmethod, classmethod, property)
_PLAIN = (object, SimpleNamespace, BaseException, threading.local)
# What is done with these is dropped, needs a system call, or has been answered for.
_IGNORED = (
    logging.Logger,
    logging.Handler,
    PurePath,
    Client,
    weakref.ref,
    np.dtype,
    np.ufunc,
    MarkedFunction,
)
_STATELESS = libraries.names("""
    lock RLock SemLock Pattern Struct ContextVar code mmap socket epoll PyCapsule ellipsis slice
    NotImplementedType getset_descriptor member_descriptor _tuplegetter _abc_data itemgetter attrgetter
    methodcaller GenericAlias UnionType fortran
""")
# Reading these is no effect, and they reach all of Dask.
_WORKER_PARTS = libraries.names("""
    data state loop io_loop rpc scheduler executors memory_manager monitor handlers extensions log
""")
_REDUCERS = ("__reduce__", "__reduce_ex__")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Opaque(Exception):
    """The task names an object whose changes could not be seen."""


@functools.cache
def _has_hidden_state(kind: type) -> bool:
    def is_native(cls: type) -> bool:
        made_in_c = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
        return made_in_c or cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE

    known = (*_CONTAINERS, *_HOLDERS, *_PLAIN, *_ATOMS)
    return not issubclass(kind, (*_CONTAINERS, BaseException)) and any(
        is_native(cls) for cls in kind.__mro__ if cls not in known and cls.__name__ != "Generic"
    )


def _is_stateless(obj: Any) -> bool:
    """Of the objects that are made in C. Every binding library has its own types of function."""
    name = type(obj).__name__
    is_function = callable(obj) and hasattr(obj, "__name__")
    return is_function or name in _STATELESS or name.startswith("pybind11_detail")


def _members(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return gc.get_referents(container)


def _same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def _without_dunders(namespace: Any) -> list[Any]:
    """Importing a submodule, issuing a warning and pickling all leave marks that are no effects."""
    items = vars(namespace).items()
    return [
        x for item in items if not (item[0].startswith("__") or type(item[1]) is ModuleType) for x in item
    ]


def _is_importable(func: FunctionType) -> bool:
    """Otherwise it came by value, with globals of its own."""
    return (
        getattr(sys.modules.get(func.__globals__.get("__name__", "")), "__dict__", None) is func.__globals__
    )


class NamedState:
    """A record of all that a task can reach by name and that outlives it."""

    def __init__(self, lasting: Iterable[Any], private: Iterable[Any], worker: Worker | None) -> None:
        """Changes to the `private` objects concern nobody, but they may lead to others."""
        self._checks: list[tuple[str, Callable[[], bool]]] = []
        self._streams: list[Any] = []
        self._worker = worker
        self._names: set[str] = set()  # that the user's code mentions
        self._namespaces: list[tuple[Any, bool]] = []  # modules, searched only for those names
        self._seen: dict[tuple[int, bool], Any] = {}
        self._pending = [(obj, False, "its argument") for obj in private]
        self._pending += [(obj, True, "its input") for obj in lasting]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            self._look_up_names()

    def change(self) -> str:
        """What has changed since, if anything. Buffered bytes are flushed, which the kernel then stops."""
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        return next((label for label, unchanged in self._checks if not unchanged()), "")

    def _follow(self, objects: Iterable[Any], lasting: bool, label: str) -> None:
        self._pending += [
            (obj, lasting, label)
            for obj in objects
            if type(obj) not in _ATOMS and (id(obj), lasting) not in self._seen
        ]

    def _look_up_names(self) -> None:
        # A function may import a module by itself, and reach its worker.
        self._follow(filter(None, map(sys.modules.get, self._names)), True, "a module")
        if self._worker and "get_worker" in self._names:
            self._follow([self._worker], True, "its worker")
        for namespace, lasting in self._namespaces:
            for name in self._names & namespace.keys():
                self._follow([namespace[name]], lasting, name)

    def _watch(self, label: str, read: Callable[[], list[Any]]) -> None:
        before = read()
        self._checks.append((label, lambda: _same(before, read())))

    def _watch_value(self, label: str, obj: Any) -> None:
        if (before := fingerprint(obj)) is None:
            raise Opaque(f"{label}, a {type(obj).__name__}")
        self._checks.append((label, lambda: fingerprint(obj) == before))

    def _visit(self, obj: Any, lasting: bool, label: str) -> None:
        kind = type(obj)
        if kind in _ATOMS or (id(obj), lasting) in self._seen:
            return
        self._seen[id(obj), lasting] = obj
        if issubclass(kind, _IGNORED):
            return
        if kind is FunctionType:
            self._function(obj, lasting, label)
        elif issubclass(kind, ModuleType | type):
            self._namespace(obj)
        elif issubclass(kind, Worker):
            self._attributes_of_worker(obj)
        elif kind is _CACHE:  # it may fill, but what it holds must stay as it is
            for held in gc.get_referents(obj):
                self._follow(_members(held) if type(held) is dict else [held], lasting, label)
        elif kind is BuiltinFunctionType:
            self._follow([obj.__self__], lasting, label)
        elif issubclass(kind, GraphNode):
            self._follow(attributes_of(obj).values(), lasting, label)
        else:
            self._instance(obj, lasting, label)

    def _function(self, func: FunctionType, lasting: bool, label: str) -> None:
        held = [*(func.__closure__ or ()), func.__defaults__, func.__kwdefaults__]
        module = str(func.__globals__.get("__name__"))
        if func is get_worker:  # under any name
            self._names.add("get_worker")
        if libraries.is_self_contained(module):
            if "<locals>" in func.__code__.co_qualname:  # perhaps a wrapper of the user's function
                self._follow(func.__closure__ or (), False, label)
            return
        importable = _is_importable(func)
        self._names |= names_in(func.__code__)
        self._follow([*held, vars(func)], lasting or importable, f"the state of {func.__name__}")
        if importable:
            self._follow([sys.modules[module]], True, module)
        elif (id(func.__globals__), lasting) not in self._seen:
            self._seen[id(func.__globals__), lasting] = func.__globals__
            self._namespaces.append((func.__globals__, lasting))
            if lasting:
                self._watch(f"a global of {func.__name__}", lambda: _members(func.__globals__))

    def _namespace(self, owner: Any) -> None:
        is_class = isinstance(owner, type)
        if libraries.is_self_contained(str(owner.__module__ if is_class else owner.__name__)):
            return
        self._watch(f"a variable of {owner.__name__}", functools.partial(_without_dunders, owner))
        self._namespaces.append((vars(owner), True))
        if is_class:
            methods = (
                value for name, value in vars(owner).items() if name.startswith("__") and callable(value)
            )
            self._follow([*owner.__bases__, *methods], True, owner.__name__)

    def _attributes_of_worker(self, worker: Worker) -> None:
        self._watch("an attribute of its worker", lambda: _members(vars(worker)))
        keys = set(worker.data)
        self._checks.append(("its worker's data", lambda: set(worker.data) == keys))
        own = {name: value for name, value in vars(worker).items() if name not in _WORKER_PARTS}
        plugins = [p for p in worker.plugins.values() if not libraries.is_self_contained(type(p).__module__)]
        self._namespaces.append(({**own, "plugins": plugins}, True))

    def _instance(self, obj: Any, lasting: bool, label: str) -> None:
        kind: type = type(obj)
        package = str(kind.__module__).partition(".")[0]
        ours = libraries.is_self_contained(package)
        if not ours:
            self._follow([kind], True, label)
            # It may have been unpickled as an object that the process already had.
            lasting = lasting or any(getattr(kind, name) is not getattr(object, name) for name in _REDUCERS)
        if package in ("numba", "llvmlite", "fsspec") or any(obj is each for each in _reseeded()):
            self._follow([getattr(obj, "py_func", None)], False, label)
        elif isinstance(obj, np.ndarray) or package in ("pandas", "pyarrow"):
            if lasting and not _is_beyond_reach(obj):
                self._watch_value(label, obj)
        elif package in ("h5py", "netCDF4", "h5netcdf"):  # they keep what is written in buffers of their own
            if _may_be_written(obj, package):
                raise Opaque(f"{label}, an open file")
        elif isinstance(obj, ctypes.CDLL):
            raise Opaque(f"{label}, a C library")
        elif isinstance(obj, io.IOBase) and not isinstance(obj, io.StringIO | io.BytesIO):
            self._stream(obj, label)
        elif kind is GeneratorType and not lasting:
            self._follow(gc.get_referents(obj), False, label)
        elif not _has_hidden_state(kind):
            self._plain(obj, lasting, label, lenient=ours and package not in sys.stdlib_module_names)
        elif lasting and not _is_stateless(obj):
            self._watch_value(label, obj)
        else:
            self._follow(gc.get_referents(obj), False, label)
            self._follow([getattr(obj, "__self__", None)] if callable(obj) else [], lasting, label)

    def _stream(self, stream: Any, label: str) -> None:
        if stream.closed:
            return
        if stream.writable():
            self._streams.append(stream)
        elif stream.seekable():  # the next reader would go on from there
            with contextlib.suppress(OSError):
                position = stream.tell()
                self._checks.append((label, lambda: not stream.closed and stream.tell() == position))

    def _plain(self, obj: Any, lasting: bool, label: str, lenient: bool) -> None:
        if isinstance(obj, _CONTAINERS):
            self._follow(_members(obj), lasting, label)
            if lasting and not isinstance(obj, tuple | frozenset):
                self._watch(label, functools.partial(_members, obj))
            if type(obj) in _CONTAINERS:
                return
        before = attributes_of(obj)
        if lenient:  # a library's object may work things out as they are first needed
            before = {
                name: value for name, value in before.items() if "cache" not in name and value is not None
            }
        self._follow(before.values(), lasting, label)

        def read() -> list[Any]:
            now = attributes_of(obj)
            added = [
                name
                for name in now.keys() - before.keys()
                if (not lenient or name.endswith("_"))
                and not isinstance(getattr(type(obj), name, None), functools.cached_property)
            ]
            return [*map(now.get, before), *added]

        if lasting:
            self._watch(label, read)


def _reseeded() -> Iterator[Any]:
    """The global generators, which a child seeds afresh."""
    return (draw.__self__ for draw in (random.random, np.random.rand))  # type: ignore[attr-defined]


def _may_be_written(obj: Any, package: str) -> bool:
    if package == "h5py":
        return bool(hasattr(obj, "id") and obj and obj.file.mode != "r")
    return getattr(obj, "mode", None) != "r"  # netCDF4 does not tell


def _is_beyond_reach(obj: Any) -> bool:
    """Whether an array cannot be changed without the kernel's noticing."""
    return isinstance(obj, np.ndarray) and (
        not obj.flags.writeable or (isinstance(obj, np.memmap) and obj.mode in ("r+", "w+"))
    )
