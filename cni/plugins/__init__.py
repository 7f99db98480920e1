"""The plugins that run in this process."""

import sys

from cni.plugin_types import WINDOWS_TYPES
from cni.request import Plugin

EXECUTABLES = ("flannel", "host-local", "sdnbridge", "sdnoverlay", "win-bridge", "win-overlay")
# Most nodes have Go's loopback, so pip makes no script of that name.
LAUNCHED = (*EXECUTABLES, "loopback")


def built_in(name: str) -> Plugin | None:
    # A call may be a new process, so it imports only the plugins that it runs.
    if name == "flannel":
        from cni.plugins.flannel import Flannel

        return Flannel()
    if name == "host-local":
        from cni.ipam.host_local import HostLocal

        return HostLocal()
    if name == "bridge":
        from cni.plugins.bridge import BRIDGE

        return BRIDGE
    if name == "loopback" and sys.platform == "linux":
        from cni.plugins.loopback import Loopback

        return Loopback()
    if name in WINDOWS_TYPES:
        from cni.plugins import win

        return win.plugin(name)
    return None
