"""A pod's host port. Plugins read it on both systems, so this imports nothing of Linux's."""

from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple


class PortMapping(NamedTuple):
    protocol: int
    host_port: int
    pod_port: int
    host_ip: IPv4Address | IPv6Address | None

    @property
    def bound_to(self) -> IPv4Address | IPv6Address | None:
        """The one address on which the port is open, or None if it is open on every address."""
        return None if self.host_ip is None or self.host_ip.is_unspecified else self.host_ip
