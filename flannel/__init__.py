"""The cluster's side of the pod network: leases, the daemon that follows them, and the commands."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flannel.daemon import run
    from flannel.errors import FatalError, FlannelError, SetupError
    from flannel.follower import follow
    from flannel.lease import Claim, Lease, Store, Update
    from flannel.options import Options
    from flannel.stores.etcd import EtcdStore
    from flannel.stores.kubernetes import KubernetesStore

__all__ = [
    "Claim",
    "EtcdStore",
    "FatalError",
    "FlannelError",
    "KubernetesStore",
    "Lease",
    "Options",
    "SetupError",
    "Store",
    "Update",
    "follow",
    "run",
]

_MODULES = ("errors", "options", "lease", "follower", "daemon", "stores.etcd", "stores.kubernetes")


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a command loads no HTTP client that it does not need."""
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"flannel.{module}"), name, None):
            return found
    raise AttributeError(f"module 'flannel' has no attribute {name!r}")
