"""A ctypes binding to the Windows Host Networking Service. Importable on any system."""

from hns.client import Client, OpenNamespace
from hns.errors import AlreadyExistsError, HnsError, NotFoundError, UnavailableError
from hns.schema import (
    Dns,
    Endpoint,
    EndpointSummary,
    Ipam,
    IpConfig,
    Namespace,
    Network,
    Policy,
    Route,
    Subnet,
)
from hns.version import Version

__all__ = [
    "AlreadyExistsError",
    "Client",
    "Dns",
    "Endpoint",
    "EndpointSummary",
    "HnsError",
    "IpConfig",
    "Ipam",
    "Namespace",
    "Network",
    "NotFoundError",
    "OpenNamespace",
    "Policy",
    "Route",
    "Subnet",
    "UnavailableError",
    "Version",
]
