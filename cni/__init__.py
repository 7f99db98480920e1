"""The CNI protocol, and the flannel, win-bridge, win-overlay and host-local plugins."""

from cni.dispatch import Reply, run
from cni.errors import Code

__all__ = ["Code", "Reply", "run"]
