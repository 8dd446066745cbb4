"""The packaged defaults, and Dask's config on top of them."""

from importlib.resources import files
from typing import Any

import dask.config
import yaml

_DEFAULTS = yaml.safe_load(files("dask_ccam").joinpath("ccam.yaml").read_text())


def register_defaults() -> None:
    dask.config.update_defaults(_DEFAULTS)


def setting(name: str) -> Any:
    """The value of `ccam.<name>`, also after Dask's config has been reset to a time before our import."""
    return dask.config.get(f"ccam.{name}", _DEFAULTS["ccam"][name])
