"""Register the packaged defaults with Dask's config."""

from importlib.resources import files

import dask.config
import yaml


def register_defaults() -> None:
    dask.config.update_defaults(yaml.safe_load(files("dask_ccam").joinpath("ccam.yaml").read_text()))
