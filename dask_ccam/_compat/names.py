"""The list of private names that the library relies on. Each module of this package has its part.

An entry is "package.module:Class.attribute". That of a function goes on with its parameters, as in
"(ts, stimulus_id=, ...)": "=" marks one that is only a keyword, and "..." allows more that are optional.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from dask_ccam import _compat

# Without these, the plugin cannot run.
_PLUGIN = ("departures", "holds", "leases", "scheduler", "shuffle", "shuffle_run", "task_spec", "worker")


def entries(*modules: str) -> list[str]:
    modules = modules or tuple(module.name for module in pkgutil.iter_modules(_compat.__path__))
    loaded = (importlib.import_module(f"{_compat.__name__}.{module}") for module in modules)
    return [entry for module in loaded for entry in getattr(module, "PRIVATE_NAMES", ())]


def _takes(func: Callable[..., Any], listed: list[str]) -> bool:
    actual = [p for p in inspect.signature(func).parameters.values() if p.name != "self"]
    if any(p.kind is p.VAR_POSITIONAL for p in actual):  # another library's wrapper hides them
        return True
    if listed[-1:] == ["..."]:
        listed.pop()
        more = actual[len(listed) :]
        if all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in more):
            del actual[len(listed) :]
    return listed == [p.name + "=" * (p.kind is p.KEYWORD_ONLY) for p in actual]


def exists(entry: str) -> bool:
    name, _, parameters = entry.partition("(")
    module, _, path = name.partition(":")
    *outer, last = path.split(".")
    try:
        owner: Any = functools.reduce(getattr, outer, importlib.import_module(module))
        if parameters:
            return _takes(getattr(owner, last), parameters.rstrip(")").replace(",", " ").split())
    except (AttributeError, ImportError, TypeError):
        return False
    declared = (vars(base).get("__annotations__", ()) for base in getattr(owner, "__mro__", ()))
    return not last or hasattr(owner, last) or any(last in names for names in declared)


def missing_names() -> list[str]:
    """Those that the plugin needs, and that the installed Dask lacks or has with other parameters."""
    return [entry for entry in entries(*_PLUGIN) if not exists(entry)]
