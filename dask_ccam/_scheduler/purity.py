"""Which tasks may run twice at once."""

from __future__ import annotations

import functools
import re
from typing import Any

from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_ccam._compat.task_spec import Task
from dask_ccam._protocol.marks import find_marked

ANNOTATION = "ccam_rescue"

# The words by which Dask, xarray, NumPy and most users name a function or a task that writes.
_WRITES = re.compile(
    r"(?:^|[\W_])(?:store|write|writer|save|savez|dump|upload|"
    r"to[-_]?(?:zarr|netcdf|hdf5?|parquet|csv|json|orc|sql|npy|textfiles|tiledb|avro))(?:$|[\W_])",
    re.IGNORECASE,
)


def _names_a_write(name: str) -> bool:
    return bool(_WRITES.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _function_has_effects(func: Any) -> bool:
    if isinstance(func, functools.partial):
        return has_effects((func.func, *func.args, *func.keywords.values()))
    if (getattr(func, "__module__", None) or "").startswith("distributed.shuffle"):
        return True
    if isinstance(composed := getattr(func, "funcs", None), tuple):
        return has_effects((getattr(func, "first", None), *composed))
    return _names_a_write(str(getattr(func, "__name__", type(func).__name__)))


def has_effects(node: Any) -> bool:
    """Whether a task writes or shuffles, also deep inside a fused one."""
    if isinstance(node, Task):
        if node.key is not None and _names_a_write(key_split(node.key)):
            return True
        return _function_has_effects(node.func) or has_effects((*node.args, *node.kwargs.values()))
    if isinstance(node, dict):
        node = tuple(node.values())
    if isinstance(node, tuple | list):
        return any(has_effects(item) for item in node)
    return callable(node) and not isinstance(node, type) and _function_has_effects(node)


def repeatable(ts: TaskState) -> bool:
    if ts.run_spec is None or ts.actor or ts.has_lost_dependencies:
        return False
    if not (ts.annotations or {}).get(ANNOTATION, True) or any(dep.actor for dep in ts.dependencies):
        return False
    if ts.processing_on and ts in ts.processing_on.long_running:
        return False
    return find_marked(ts.run_spec) is not None or not has_effects(ts.run_spec)
