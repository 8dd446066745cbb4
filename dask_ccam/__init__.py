"""Dask jobs that do not wait for hung tasks, paused or frozen workers, or spot machines that die."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dask_ccam._config import register_defaults as _register_defaults

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_ccam import testing
    from dask_ccam._api.encode import encode
    from dask_ccam._api.explain import explain
    from dask_ccam._api.install import install, uninstall
    from dask_ccam._api.map_blocks import map_blocks
    from dask_ccam._api.matmul import matmul
    from dask_ccam._api.persist import persist
    from dask_ccam._api.private_matmul import private_matmul
    from dask_ccam._api.protect import protect
    from dask_ccam._api.rechunk import rechunk
    from dask_ccam._api.replicate import replicate
    from dask_ccam._api.report import report
    from dask_ccam._api.rewrite import disable, enable, optimize
    from dask_ccam._effects.markers import once, repeatable, restartable
    from dask_ccam._resident.client.array import CodedArray
    from dask_ccam._resident.client.reduction import map_reduce
    from dask_ccam._resident.spec import DataLost

__version__ = "0.2.0"
__all__ = [
    "CodedArray",
    "DataLost",
    "disable",
    "enable",
    "encode",
    "explain",
    "install",
    "map_blocks",
    "map_reduce",
    "matmul",
    "once",
    "optimize",
    "persist",
    "private_matmul",
    "protect",
    "rechunk",
    "repeatable",
    "replicate",
    "report",
    "restartable",
    "testing",
    "uninstall",
]

# Loaded on demand: every `dask` command and every worker imports this package, and needs little of it.
_HOMES = {
    "_api.explain": ("explain",),
    "_api.install": ("install", "uninstall"),
    "_api.matmul": ("matmul",),
    "_api.report": ("report",),
    "_api.rewrite": ("disable", "enable", "optimize"),
    "_api.encode": ("encode",),
    "_api.map_blocks": ("map_blocks",),
    "_api.persist": ("persist",),
    "_api.protect": ("protect",),
    "_api.private_matmul": ("private_matmul",),
    "_api.rechunk": ("rechunk",),
    "_effects.markers": ("once", "repeatable", "restartable"),
    "_resident.spec": ("DataLost",),
    "_api.replicate": ("replicate",),
    "_resident.client.array": ("CodedArray",),
    "_resident.client.reduction": ("map_reduce",),
}

_register_defaults()


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module(f"{__name__}.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])


def dask_setup(scheduler: Scheduler) -> None:
    """The hook that `dask scheduler --preload dask_ccam` calls."""
    from dask_ccam._api.install import preload
    from dask_ccam._config import warn_of_unknown_keys

    warn_of_unknown_keys()
    preload(scheduler)
