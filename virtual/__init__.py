"""A whole cluster in one thread and in virtual time, which a seed replays. See docs/virtual-time.md."""

from virtual.cluster import VirtualCluster
from virtual.effects import effect
from virtual.loop import Hang
from virtual.processes import compute, use_device

__all__ = ["Hang", "VirtualCluster", "compute", "effect", "use_device"]
