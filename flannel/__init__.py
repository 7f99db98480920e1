"""The cluster's side of the pod network: leases, the daemon that follows them, and the commands."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flannel.daemon.lifecycle import run
    from flannel.errors import FatalError, FlannelError, SetupError
    from flannel.model.lease import Claim, Lease, Update
    from flannel.model.options import Options
    from flannel.stores.etcd import EtcdStore
    from flannel.stores.file import FileStore
    from flannel.stores.following import follow, snapshots
    from flannel.stores.interface import Store
    from flannel.stores.kubernetes import KubernetesStore

__all__ = [
    "Claim",
    "EtcdStore",
    "FatalError",
    "FileStore",
    "FlannelError",
    "KubernetesStore",
    "Lease",
    "Options",
    "SetupError",
    "Store",
    "Update",
    "follow",
    "run",
    "snapshots",
]

_MODULES = (
    "errors",
    "model.options",
    "model.lease",
    "stores.interface",
    "stores.following",
    "stores.file",
    "daemon.lifecycle",
    "stores.etcd",
    "stores.kubernetes",
)


if not TYPE_CHECKING:  # To a type checker, this function would make every misspelt name valid.

    def __getattr__(name: str) -> Any:
        """Import on first use, so that a command loads no HTTP client that it does not need."""
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"flannel.{module}"), name, None):
                return found
        raise AttributeError(f"module 'flannel' has no attribute {name!r}")
