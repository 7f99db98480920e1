"""A ctypes binding to the Windows Host Networking Service. Importable on any system."""

from hns.catalog import policy
from hns.client import Client, OpenNamespace
from hns.errors import AlreadyExistsError, HnsError, NotFoundError, UnavailableError
from hns.iphelper import Adapter, HostRoute, IpHelper
from hns.schema import (
    Dns,
    Endpoint,
    EndpointSummary,
    Ipam,
    IpConfig,
    LoadBalancer,
    LoadBalancerPort,
    Namespace,
    Network,
    NetworkSummary,
    Policy,
    Route,
    Subnet,
)
from hns.v1 import V1
from hns.version import Version

__all__ = [
    "V1",
    "Adapter",
    "AlreadyExistsError",
    "Client",
    "Dns",
    "Endpoint",
    "EndpointSummary",
    "HnsError",
    "HostRoute",
    "IpConfig",
    "IpHelper",
    "Ipam",
    "LoadBalancer",
    "LoadBalancerPort",
    "Namespace",
    "Network",
    "NetworkSummary",
    "NotFoundError",
    "OpenNamespace",
    "Policy",
    "Route",
    "Subnet",
    "UnavailableError",
    "Version",
    "policy",
]
