"""Judge a task by the functions that it calls, wherever in it they are."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import threading
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from dask.utils import Dispatch, apply, methodcaller
from fsspec.core import OpenFile

from dask_ccam._compat.annotations import is_exempt
from dask_ccam._compat.task_internals import execute_subgraph
from dask_ccam._compat.task_spec import Alias, DataNode, Task, TaskRef
from dask_ccam._effects import libraries
from dask_ccam._effects.libraries import Verdict
from dask_ccam._effects.markers import MarkedFunction
from dask_ccam._protocol.marks import MarkedTask

MAX_STEPS = 20_000  # objects looked at in one task; past that it is unknown
SHORT = 64
LONG = 2048  # a longer container of more than plain values is only sampled, and so is unknown

_DATA = frozenset(
    {int, float, complex, str, bytes, slice, range, type(...), np.ndarray, TaskRef, Alias}
    | set(np.sctypeDict.values())
    | {type(np.dtype(scalar)) for scalar in np.sctypeDict.values()}
)
_INERT = _DATA | {bool, NoneType}
_CALLERS = frozenset(map(id, (apply, operator.call, map, filter, functools.reduce, functools.partial)))
_NUMPY_FUNCTION = type(np.sum)
_CACHED_FUNCTION = type(functools.cache(abs))
_KINDS = {"unknown": "user", "effects": "writer", "restartable": "chunk_writer", "shuffle": "shuffle"}


@dataclass(frozen=True, slots=True)
class Identity:
    """What a task is, as far as that can be told without running it."""

    verdict: Verdict
    name: str = ""  # of the function that decided; empty if all are libraries' pure ones
    unknown: str = ""  # of the first code in it that nobody vouches for, whatever the verdict
    declared: bool = False  # a marker decided
    shuffles: bool = False  # part of a peer-to-peer shuffle, whatever the verdict
    exempt: bool = False  # annotated with ccam_rescue=False


PURE = Identity("pure")


class _Search:
    """The name of the first thing of each kind that has been found in one task or function."""

    once = restartable = repeatable = ""  # functions with these markers
    writer = chunk_writer = shuffle = ""  # libraries' functions
    user = ""  # any other function
    user_object = ""
    method = ""  # called on something that is a chunk only if the task belongs to a collection
    appends = ""  # a file that is opened without being replaced
    exempt = False
    calls = steps = 0

    def findings(self) -> dict[str, Any]:
        return {kind: name for kind, name in vars(self).items() if name and kind not in ("calls", "steps")}

    def merge(self, other: _Search) -> None:
        vars(self).update(other.findings() | self.findings())

    def identity(self, in_collection: bool) -> Identity:
        # A library's function may call the methods of a user's object. A marked one answers for them.
        unanswered = "" if self.repeatable or self.restartable else self.user_object
        unknown = self.user or ("" if in_collection else self.method) or unanswered
        shuffles = bool(self.shuffle)
        if name := self.once or self.writer or (self.appends and self.chunk_writer):
            return Identity("effects", name, unknown, bool(self.once), shuffles, self.exempt)
        if name := self.restartable or self.chunk_writer:
            return Identity("restartable", name, unknown, bool(self.restartable), shuffles)
        if unknown:
            return Identity("unknown", unknown, unknown, False, shuffles)
        if shuffles:
            return Identity("shuffle", self.repeatable or self.shuffle, "", bool(self.repeatable), True)
        return Identity("pure", self.repeatable, declared=True) if self.repeatable else PURE

    def task(self, task: Task) -> None:
        func, args = task.func, task.args
        if func is execute_subgraph:
            self.each(args[0].values())
            self.each([value.value if type(value) is DataNode else value for value in args[3:]])
            return
        if isinstance(task, MarkedTask):
            args = args[1:]
        if func is np.save and args and isinstance(args[0], str | os.PathLike):  # as in `to_npy_stack`
            self.chunk_writer, args = "save", args[1:]
        elif (known := _known.get(id(func)) or _learn(func)) is not _NOTHING:
            self.merge(known.search)
        elif id(func) in _CALLERS and args and isinstance(args[0], TaskRef | Alias | Task):
            self.user = self.user or "a function that another task returns"
        if not _INERT.issuperset(map(type, args)):
            self.each(args)
        if task.kwargs:
            self.each(task.kwargs.values())

    def each(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _INERT:
                continue
            self.steps += 1
            if self.steps > MAX_STEPS:
                raise OverflowError
            if kind is tuple and len(value) <= SHORT and _INERT.issuperset(map(type, value)):
                continue
            if isinstance(value, Task):
                self.calls += 1
                key = id(value.func)
                plain = _known.get(key) is _NOTHING and not value.kwargs and key not in _CALLERS
                if not (plain and _INERT.issuperset(map(type, value.args))):
                    self.task(value)
            elif kind is DataNode:
                self.each((value.value,))
            elif isinstance(value, (tuple, list, set, frozenset)):
                self.each(value) if len(value) <= SHORT else self.many(value)
            elif isinstance(value, dict):
                self.each(value.values()) if len(value) <= SHORT else self.many(value.values())
            elif callable(value):
                self.calls += 1
                if (known := _known.get(id(value)) or _learn(value)) is not _NOTHING:
                    self.merge(known.search)
            else:
                self.instance(value)

    def many(self, values: Collection[Any]) -> None:
        one_of_each = dict(zip(map(type, values), values))
        if _INERT.issuperset(one_of_each):
            return
        calls = self.calls
        self.each((*one_of_each.values(), *islice(values, 0, None, len(values) // 8)))
        if self.calls != calls or len(values) <= LONG:
            self.each(values)
        else:
            self.user_object = self.user_object or f"a {type(values).__name__} of {len(values)} items"

    def instance(self, value: object) -> None:
        kind = type(value)
        module = str(kind.__module__)
        if isinstance(value, OpenFile):
            self.appends = self.appends or ("" if "w" in value.mode else value.mode)
        elif not libraries.holds_data(module, kind.__name__):
            self.user_object = self.user_object or kind.__name__
            self.each(filter(callable, getattr(value, "__dict__", {}).values()))
        elif module.startswith(("dask.dataframe", "dask.array", "dask_ccam")):
            self.each(getattr(value, "__dict__", {}).values())

    def defined(self, module: str, qualname: str) -> bool:
        """Note a function or class, and say whether it is a library's."""
        verdict = libraries.judge(module, qualname)
        if (kind := _KINDS.get(verdict)) and not getattr(self, kind):
            setattr(self, kind, qualname.rpartition("<locals>.")[2])
        return verdict != "unknown"

    def function(self, func: Any) -> None:
        kind = type(func)
        if kind is MarkedFunction:
            setattr(self, func.marker, func.__name__)
        elif kind is FunctionType:
            self.python_function(func)
        elif isinstance(func, functools.partial):
            self.partial(func)
        elif kind is MethodType:
            self.each((func.__func__,))
            if not isinstance(func.__func__, MarkedFunction):
                self.owner(func.__self__)
        elif kind is methodcaller or kind is operator.methodcaller:
            self.method_by_name(func)
        elif kind is _NUMPY_FUNCTION or kind is _CACHED_FUNCTION:
            self.each((func.__wrapped__,))
        elif kind is np.ufunc:
            if func.__name__.endswith("(vectorized)"):  # by np.frompyfunc, which has no attribute for it
                self.each(filter(callable, gc.get_referents(func)))
        elif isinstance(func, type):
            self.defined(str(func.__module__), func.__qualname__)
        elif (
            str(kind.__module__).startswith(("builtins", "_cython"))
            and type(kind.__call__) is not FunctionType
        ):
            self.compiled_function(func)
        elif not isinstance(func, Dispatch):
            self.callable_object(func)

    def partial(self, func: functools.partial[Any]) -> None:
        self.each((func.func, *func.args, *func.keywords.values()))
        if is_exempt(func):
            self.exempt = True
            self.once = self.once or self.user or _name(func.func)
        elif type(func) is not functools.partial:
            self.defined(type(func).__module__, type(func).__qualname__)

    def python_function(self, func: FunctionType) -> None:
        # `functools.wraps` copies the names that a function bears, but not these.
        code = func.__code__
        ours = self.defined(str(func.__globals__.get("__name__")), code.co_qualname)
        held = dict(func.__kwdefaults__ or {})
        for name, cell in zip(code.co_freevars, func.__closure__ or ()):
            try:
                held[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        if ours:
            self.each(held[name] for name in code.co_freevars if name in held)
        else:
            self.each((*held.values(), *(func.__defaults__ or ())))
            self.global_names(func, {func})

    def global_names(self, func: FunctionType, seen: set[FunctionType]) -> None:
        """Look for `once` among the helpers that a user's function calls."""
        for value in map(func.__globals__.get, names_in(func.__code__)):
            if type(value) is MarkedFunction and value.marker == "once":
                self.once = self.once or value.__name__
            elif type(value) is FunctionType and value.__module__ == func.__module__ and value not in seen:
                seen.add(value)
                self.global_names(value, seen)

    def compiled_function(self, func: Any) -> None:
        owner = getattr(func, "__self__", None)
        if owner is None or isinstance(owner, ModuleType):
            home = getattr(func, "__objclass__", func)
        else:
            home = owner if isinstance(owner, type) else type(owner)
            if isinstance(owner, np.ufunc):
                self.each((owner,))
        module = getattr(home, "__module__", None) or getattr(owner, "__name__", "")
        self.defined(str(module), getattr(func, "__qualname__", type(func).__qualname__))

    def method_by_name(self, func: Any) -> None:
        by_dask = type(func) is methodcaller
        # The standard one shows its name only to pickle.
        reduced: Any = (None, (func.method,)) if by_dask else func.__reduce__()
        factory = reduced[0]
        name, *args = list(getattr(factory, "args", [])) + list(reduced[1])
        keywords = getattr(factory, "keywords", {})
        if name in libraries.WRITERS:
            self.writer = name
        elif by_dask and libraries.is_chunk_method(name):
            self.method = name
        else:
            self.user = self.user or name
        self.each((*args, *keywords.values()))

    def owner(self, instance: object) -> None:
        kind = instance if isinstance(instance, type) else type(instance)
        if libraries.judge(str(kind.__module__), "") == "unknown":
            self.user = self.user or kind.__name__
        if kind is not instance and self.user:
            self.each(attributes_of(instance).values())

    def callable_object(self, func: Any) -> None:
        kind = type(func)
        call = kind.__call__
        if type(call) is MarkedFunction:
            self.function(call)
        elif self.defined(str(kind.__module__), kind.__qualname__):
            # Such as compose, curry and np.vectorize, which keep their functions in slots or in C.
            self.each(held for held in gc.get_referents(func) if held is not kind)
        else:
            self.each(attributes_of(func).values())


def _name(func: object) -> str:
    return str(getattr(func, "__name__", type(func).__name__))


def names_in(code: CodeType) -> set[str]:
    """The globals, attributes and modules that some code mentions."""
    names = set(code.co_names)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            names |= names_in(inner)
    return names


def attributes_of(obj: Any) -> dict[str, Any]:
    """Its slots and its dict, read without running any code of its own."""
    found = {}
    for cls in type(obj).__mro__:
        for name, slot in vars(cls).items():
            if type(slot) is MemberDescriptorType and name not in ("__dict__", "__weakref__"):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(obj)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(obj, "__dict__")
    return found


@dataclass(frozen=True, slots=True)
class _Function:
    """All that one function holds, and the identity of a task that calls it on plain data."""

    search: _Search
    alone: Identity | None


_NOTHING = _Function(_Search(), PURE)
_known: dict[int, _Function] = {}  # by the function's id, for as long as it lives
_anchors: dict[int, object] = {}
_learning: dict[int, bool] = {}  # the functions being searched, and whether each account is whole
_searching = threading.RLock()


def _forget(key: int, _: object) -> None:
    del _known[key], _anchors[key]


def _learn(func: Any) -> _Function:
    key = id(func)
    if key in _learning:  # it refers to itself
        for inner in takewhile(key.__ne__, reversed(list(_learning))):
            _learning[inner] = False
        return _NOTHING
    search = _Search()
    _learning[key] = True
    try:
        search.function(func)
    finally:
        whole = _learning.pop(key)
    known = _NOTHING
    if search.findings():
        known = _Function(search, None if search.method else search.identity(False))
    if whole:
        _remember(func, known)
    return known


def _remember(func: Any, known: _Function) -> None:
    key = id(func)
    if type(func).__weakrefoffset__:
        _anchors[key] = weakref.ref(func, functools.partial(_forget, key))
    elif type(func) in (_NUMPY_FUNCTION, np.ufunc, methodcaller) and not known.search.user:
        _anchors[key] = func  # their modules keep them anyway
    else:
        return
    _known[key] = known


def _unknown(name: str) -> Identity:
    return Identity("unknown", name, name)


def classify(spec: object) -> Identity:
    """Judge a task's `run_spec`. It never raises."""
    if not isinstance(spec, Task):
        return PURE if isinstance(spec, DataNode | Alias) else _unknown(_name(spec))
    try:
        if (known := _known.get(id(spec.func))) is None and type(spec.func) is FunctionType:
            with _searching, contextlib.suppress(Exception):  # the full search says what that means
                known = _learn(spec.func)
        if (
            known
            and known.alone
            and not spec.kwargs
            and _DATA.issuperset(map(type, spec.args))
            and id(spec.func) not in _CALLERS
            and spec.func is not np.save
        ):
            return known.alone
        search = _Search()
        try:
            with _searching:
                search.task(spec)
        except Exception:  # too large, too deep, or an object that objects to being looked at
            search.user = search.user or _name(spec.func)
        return search.identity(type(spec.key) is tuple)
    except Exception:
        return _unknown(type(spec).__name__)
