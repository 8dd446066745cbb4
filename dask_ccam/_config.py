"""The packaged defaults, and Dask's config on top of them."""

import difflib
import math
import warnings
from importlib.resources import files
from typing import Any

import dask.config
import yaml
from dask.utils import parse_timedelta

_DEFAULTS = yaml.safe_load(files("dask_ccam").joinpath("ccam.yaml").read_text())
_reported: set[str] = set()


def register_defaults() -> None:
    dask.config.update_defaults(_DEFAULTS)
    # Every `dask` command imports this package, so `ccam.protect` alone is enough for `dask scheduler`.
    if str(setting("protect")).strip().lower() not in ("false", "0"):
        preload = list(dask.config.get("distributed.scheduler.preload", None) or ())
        dask.config.set({"distributed.scheduler.preload": list(dict.fromkeys([*preload, "dask_ccam"]))})


def setting(name: str) -> Any:
    """The value of `ccam.<name>`, also after Dask's config has been reset to a time before our import."""
    return dask.config.get(f"ccam.{name}", _DEFAULTS["ccam"][name])


def warn_of_unknown_keys() -> None:
    """Once for each. With one underscore in its place, a variable of the environment lands outside `ccam`."""
    config, known = dask.config.config, _DEFAULTS["ccam"]
    given = {
        f"ccam.{key}": str(key) for key in config.get("ccam") or () if str(key).replace("_", "-") not in known
    }
    given |= {key: key[5:] for key in map(str, config) if key.startswith(("ccam_", "ccam-"))}
    for spelling in given.keys() - _reported:
        _reported.add(spelling)
        (nearest,) = difflib.get_close_matches(given[spelling].lower(), known, n=1, cutoff=0)
        variable = f"DASK_CCAM__{nearest.upper().replace('-', '_')}"
        message = f"{spelling} is no setting, and has no effect. Did you mean ccam.{nearest} ({variable})?"
        warnings.warn(message, stacklevel=2)


def read_flag(key: str) -> bool:
    value = setting(key)
    # Dask reads DASK_CCAM__ENABLED=false as a string, which would count as true.
    if isinstance(value, str) and (text := value.strip().lower()) in ("true", "false"):
        return text == "true"
    if value not in (True, False):
        raise ValueError(f"ccam.{key} must be true or false, not {value!r}")
    return bool(value)


def _seconds(value: Any) -> float:
    """NaN unless it is a duration."""
    try:
        return math.nan if isinstance(value, bool) else float(parse_timedelta(value))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return math.nan


def read_seconds(key: str) -> float | None:
    """A positive duration, or None for never."""
    value = setting(key)
    if str(value).strip().lower() in ("null", "none"):
        return None
    if not (seconds := _seconds(value)) > 0:
        raise ValueError(f'ccam.{key} must be a positive time such as "5s", or null, not {value!r}')
    return seconds if seconds < math.inf else None


def read_seconds_or_auto(key: str) -> float | None:
    """A positive and finite duration, or None for "auto"."""
    value = setting(key)
    if str(value).strip().lower() == "auto":
        return None
    if not 0 < (seconds := _seconds(value)) < math.inf:
        raise ValueError(f'ccam.{key} must be a positive time such as "2s", or "auto", not {value!r}')
    return seconds
