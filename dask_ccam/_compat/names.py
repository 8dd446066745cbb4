"""The list of private names that the library relies on. Each module of this package has its part."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

from dask_ccam import _compat

_PLUGIN = (
    "holds",
    "leases",
    "scheduler",
    "shuffle",
    "task_spec",
    "worker",
)  # without these, the plugin cannot run


def private_names(*modules: str) -> list[str]:
    """Of these modules, or of all, as "package.module:Class.attribute"."""
    modules = modules or tuple(module.name for module in pkgutil.iter_modules(_compat.__path__))
    loaded = (importlib.import_module(f"{_compat.__name__}.{module}") for module in modules)
    return [name for module in loaded for name in getattr(module, "PRIVATE_NAMES", ())]


def exists(name: str) -> bool:
    module, _, path = name.partition(":")
    *outer, last = path.split(".")
    try:
        owner: Any = functools.reduce(getattr, outer, importlib.import_module(module))
    except (AttributeError, ImportError):
        return False
    declared = (vars(base).get("__annotations__", ()) for base in getattr(owner, "__mro__", ()))
    return not last or hasattr(owner, last) or any(last in names for names in declared)


def missing_names() -> list[str]:
    """Those that the plugin needs and the installed Dask lacks."""
    return [name for name in private_names(*_PLUGIN) if not exists(name)]
