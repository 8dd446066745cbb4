"""Install the plugin on a scheduler as a graph that needs it arrives.

A graph can be built before its client exists, and an async client cannot wait for the plugin while
it builds one. Unpickling is the one moment that is sure to come before the tasks start.
"""

from __future__ import annotations

import logging
import sys
from typing import Any

from dask_ccam._versions import SameVersion

logger = logging.getLogger(__name__)


class Arrival:
    """Travels inside a graph, and installs the plugin on the scheduler that unpickles it.

    A scheduler of another version refuses the graph.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return SameVersion(Arrived(), "this client", "the scheduler").__reduce__()


class Arrived:
    """What travels on from there. It checks nothing: a worker that cannot unpickle a task shuts down."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()


def _arrive() -> Arrived:
    if "distributed.scheduler" in sys.modules:  # a local computation need not import it
        from dask_ccam._api.install import graph_arrived

        try:
            graph_arrived()
        except Exception:
            logger.exception("dask_ccam's plugin could not be installed; the job runs as plain Dask")
    return Arrived()
