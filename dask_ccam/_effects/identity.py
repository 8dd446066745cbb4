"""Judge a task by the functions that it calls, wherever in it they are."""

from __future__ import annotations

import functools
import gc
import operator
import weakref
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from dask.utils import Dispatch, apply, methodcaller

from dask_ccam._compat.annotations import is_exempt
from dask_ccam._compat.task_internals import execute_subgraph, is_container
from dask_ccam._compat.task_spec import Alias, DataNode, Task, TaskRef
from dask_ccam._effects import libraries
from dask_ccam._effects.flags import Flag, flags_of
from dask_ccam._effects.libraries import Verdict
from dask_ccam._effects.markers import MarkedFunction
from dask_ccam._protocol.marks import MarkedTask

MAX_STEPS = 20_000  # objects looked at in one task; past that it is unknown, and has no siblings
SHORT = 64  # a longer container is searched only if a sample of it holds a function
SAMPLE = 2048

_DATA = frozenset(
    {int, float, complex, str, bytes, slice, range, type(...), np.ndarray, TaskRef, Alias}
    | set(np.sctypeDict.values())
    | {type(np.dtype(scalar)) for scalar in np.sctypeDict.values()}
)
_INERT = _DATA | {bool, NoneType}
_CALLERS = frozenset(map(id, (apply, operator.call, map, filter, functools.reduce, functools.partial)))
_NUMPY_FUNCTION = type(np.sum)
_CACHED_FUNCTION = type(functools.cache(abs))


@dataclass(frozen=True, slots=True)
class Identity:
    """What a task is, as far as that can be told without running it."""

    verdict: Verdict
    functions: Hashable = frozenset()  # equal for tasks that call the same unknown functions in the same way
    name: str = ""  # of the function that decided; empty if all are libraries' pure ones
    declared: bool = False  # a marker decided
    shuffles: bool = False  # part of a peer-to-peer shuffle, whatever the verdict
    exempt: bool = False  # annotated with ccam_rescue=False


PURE = Identity("pure")


class _Search:
    """What has been found so far in one task or function. It keeps none of their objects alive."""

    once = writer = shuffle = repeatable = ""  # the name of the first function of each kind
    method = ""  # called on something that is a chunk only if the task belongs to a collection
    fused: tuple[Any, ...] = ({}, None, ())  # the arguments of the fused task that the search is in
    exempt = False
    calls = steps = 0
    suspects = 0  # how often something was met whose flags matter

    def __init__(self) -> None:
        self.users: dict[Hashable, str] = {}  # unknown functions, and their names
        self.objects: dict[Hashable, str] = {}  # unknown classes of arguments
        self.details: set[Flag] = set()

    def found_nothing(self) -> bool:
        named = self.once or self.writer or self.shuffle or self.repeatable or self.method
        return not (named or self.users or self.objects)

    def identity(self, in_collection: bool) -> Identity:
        users = self.users
        if self.method and not in_collection:
            users = {**users, ("method", self.method): self.method}
        shuffles = bool(self.shuffle)
        functions = frozenset((*users, *self.objects, *self.details))
        if self.once or self.writer:
            name = self.once or self.writer
            return Identity("effects", functions, name, bool(self.once), shuffles, self.exempt)
        if shuffles:
            return Identity("shuffle", functions, self.shuffle, False, True)
        # A library's function may call the methods of a user's object. A marked one answers for them.
        if unknown := users or (not self.repeatable and self.objects):
            return Identity("unknown", functions, next(iter(unknown.values())))
        return Identity("pure", name=self.repeatable, declared=True) if self.repeatable else PURE

    def merge(self, other: _Search) -> None:
        self.once = self.once or other.once
        self.writer = self.writer or other.writer
        self.shuffle = self.shuffle or other.shuffle
        self.repeatable = self.repeatable or other.repeatable
        self.method = self.method or other.method
        self.exempt |= other.exempt
        self.users.update(other.users)
        self.objects.update(other.objects)
        self.details.update(other.details)
        self.suspects += bool(other.users)

    def task(self, task: Task) -> None:
        func, args = task.func, task.args
        if func is execute_subgraph:
            self.subgraph(args)
            return
        if isinstance(task, MarkedTask):
            args = args[1:]
        suspects = self.suspects
        if (known := _known.get(id(func)) or _learn(func)) is not _NOTHING:
            self.merge(known.search)
        elif id(func) in _CALLERS and args and isinstance(args[0], TaskRef | Alias):
            self.user(("result", args[0].key), "a function that another task returns")
        elif id(func) in _CALLERS and args and isinstance(args[0], Task):
            self.user(object(), "a function that another task returns")
        if not _INERT.issuperset(map(type, args)):
            self.each(args)
        if task.kwargs:
            self.each(task.kwargs.values())
        if self.suspects != suspects and not is_container(task):
            self.details |= flags_of(args, task.kwargs, dict(zip(self.fused[2], self.fused[3:])))

    def subgraph(self, args: tuple[Any, ...]) -> None:
        outer, self.fused = self.fused, args
        self.each(args[0].values())
        self.fused = outer
        self.each([value.value if type(value) is DataNode else value for value in args[3:]])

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
        if isinstance(values, list | tuple):
            sample = values[:: len(values) // SAMPLE + 1]
        else:
            sample = list(islice(values, SAMPLE))
        calls = self.calls
        self.each(dict(zip(map(type, sample), sample)).values())
        self.each(sample[:: len(sample) // 8])
        if self.calls != calls:
            self.steps += len(values)
            self.each(values if self.steps <= MAX_STEPS else [()])

    def instance(self, value: object) -> None:
        kind = type(value)
        module = str(kind.__module__)
        if not libraries.holds_data(module) or (module == "builtins" and hasattr(value, "__dict__")):
            self.objects[module, kind.__qualname__] = kind.__name__
            state = getattr(value, "__dict__", {})
            self.each(filter(callable, state.values()))
            self.details |= _switches(state)
        elif module.startswith(("dask.dataframe", "dask.array", "dask_ccam")):
            self.each(getattr(value, "__dict__", {}).values())

    def user(self, signature: Hashable, name: str) -> None:
        self.users[signature] = name
        self.suspects += 1

    def defined(self, module: str, qualname: str, code: CodeType | None = None) -> bool:
        """Note a function or class, and say whether it is a library's."""
        verdict = libraries.judge(module, qualname)
        name = qualname.rpartition("<locals>.")[2]
        if verdict == "unknown":
            self.user((module, qualname, code), name)
        elif verdict == "effects":
            self.writer = name
        elif verdict == "shuffle":
            self.shuffle = name
        return verdict != "unknown"

    def function(self, func: Any) -> None:
        kind = type(func)
        if kind is MarkedFunction:
            setattr(self, "repeatable" if func.repeatable else "once", func.__name__)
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
            constructor = getattr(func.__init__, "__code__", None)  # type: ignore[misc]
            self.defined(str(func.__module__), func.__qualname__, constructor)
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
            self.once = self.once or next(iter(self.users.values()), "") or _name(func.func)
        elif type(func) is not functools.partial:
            self.defined(type(func).__module__, type(func).__qualname__)
        if self.users:
            self.details |= flags_of(func.args, func.keywords, {})

    def python_function(self, func: FunctionType) -> None:
        # `functools.wraps` copies the names that a function bears, but not these.
        code = func.__code__
        ours = self.defined(str(func.__globals__.get("__name__")), code.co_qualname, code)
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
        if self.users:
            self.details |= _switches(held) | _switches(dict(enumerate(func.__defaults__ or ())))

    def global_names(self, func: FunctionType, seen: set[FunctionType]) -> None:
        """A notebook's function is the same only while its helpers and switches are."""
        used = {name: func.__globals__[name] for name in _names_in(func.__code__) if name in func.__globals__}
        self.details |= _switches(used)
        for name, value in used.items():
            if type(value) is MarkedFunction and not value.repeatable:
                self.once = self.once or value.__name__
            elif type(value) is FunctionType and value.__module__ == func.__module__ and value not in seen:
                seen.add(value)
                self.details.add((name, value.__code__))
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
            self.user(("method", name), name)
            self.details |= flags_of(args, keywords, {})
        self.each((*args, *keywords.values()))

    def owner(self, instance: object) -> None:
        kind = instance if isinstance(instance, type) else type(instance)
        if libraries.judge(str(kind.__module__), "") == "unknown":
            self.user((kind.__module__, kind.__qualname__), kind.__name__)
        if kind is not instance and self.users:
            self.attributes(instance)

    def attributes(self, instance: object) -> None:
        slots = [
            name
            for cls in type(instance).__mro__
            for name, each in vars(cls).items()
            if type(each) is MemberDescriptorType
        ]
        state = {name: getattr(instance, name, None) for name in slots} | getattr(instance, "__dict__", {})
        self.each(state.values())
        self.details |= _switches(state)

    def callable_object(self, func: Any) -> None:
        kind = type(func)
        call = kind.__call__
        if type(call) is MarkedFunction:
            self.function(call)
        elif self.defined(str(kind.__module__), kind.__qualname__, getattr(call, "__code__", None)):
            # Such as compose, curry and np.vectorize, which keep their functions in slots or in C.
            self.each(held for held in gc.get_referents(func) if held is not kind)
        else:
            self.attributes(func)


def _name(func: object) -> str:
    return str(getattr(func, "__name__", type(func).__name__))


def _switches(values: dict[Any, Any]) -> set[Flag]:
    return {(name, value) for name, value in values.items() if value is None or type(value) is bool}


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType)
    )


@dataclass(frozen=True, slots=True)
class _Function:
    """All that one function holds, and the identity of a task that calls it on plain data."""

    search: _Search
    alone: Identity | None


_NOTHING = _Function(_Search(), PURE)
_known: dict[int, _Function] = {}  # by the function's id, for as long as it lives
_anchors: dict[int, object] = {}
_learning: dict[int, bool] = {}  # the functions being searched, and whether each account is whole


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
    if not search.found_nothing():
        known = _Function(search, None if search.method else search.identity(False))
    if whole:
        _remember(func, known)
    return known


def _remember(func: Any, known: _Function) -> None:
    key = id(func)
    if type(func).__weakrefoffset__:
        _anchors[key] = weakref.ref(func, functools.partial(_forget, key))
    elif type(func) in (_NUMPY_FUNCTION, np.ufunc, methodcaller) and not known.search.users:
        _anchors[key] = func  # their modules keep them anyway
    else:
        return
    _known[key] = known


def classify(spec: object) -> Identity:
    """Judge a scheduler's `run_spec`. It never raises. Call it from one thread at a time."""
    if not isinstance(spec, Task):
        return PURE if isinstance(spec, DataNode | Alias) else Identity("unknown", object(), _name(spec))
    try:
        known = _known.get(id(spec.func))
        if (
            known
            and known.alone
            and not spec.kwargs
            and _DATA.issuperset(map(type, spec.args))
            and id(spec.func) not in _CALLERS
        ):
            return known.alone
        search = _Search()
        try:
            search.task(spec)
        except Exception:  # too large, too deep, or an object that objects to being looked at
            search.user(object(), _name(spec.func))
        return PURE if search.found_nothing() else search.identity(type(spec.key) is tuple)
    except Exception:
        return Identity("unknown", object(), type(spec).__name__)
