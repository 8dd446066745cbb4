"""numba has no setting that keeps it from writing the functions that ask to be cached."""

from __future__ import annotations

import sys

PRIVATE_NAMES = (
    "numba.core.caching:Cache.save_overload",
    "numba.core.caching:_CacheLocator.ensure_cache_path",
)


def stop_caching() -> None:
    """For the rest of this process's life."""
    if caching := sys.modules.get("numba.core.caching"):
        caching.Cache.save_overload = caching._CacheLocator.ensure_cache_path = lambda *_: None
