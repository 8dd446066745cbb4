"""What to call a job."""

from __future__ import annotations

import re
from functools import lru_cache

from dask_ccam._resident.spec import VERBS

_OURS = {
    **VERBS,
    **dict.fromkeys(("coded-matmul", "ccam-product", "ccam-unfold"), "matmul"),
    "map-reduce": "map_reduce",
}
_PLUMBING = re.compile(r"finalize|getitem$|concatenate$|repartition")
_STAGES = re.compile(r"^ccam-|-?(aggregate|agg|partial|barrier|map|tree)$")


@lru_cache(maxsize=256)
def is_plumbing(prefix: str) -> bool:
    """Whether a task only hands on what its inputs were asked for."""
    return bool(_PLUMBING.match(prefix))


@lru_cache(maxsize=256)
def job_name(prefix: str, function: str = "") -> str:
    """From the prefix of its result's key, and a function of the user's in its graph, if there is one."""
    function = "" if "<lambda>" in function else function.rpartition(".")[2]
    if prefix == function:
        return prefix
    result = _OURS.get(prefix) or _STAGES.sub("", prefix).rstrip("_") or prefix
    return f"{function}, {result}" if function and function not in result else result
