"""A node's lease: its subnets, and how other nodes reach them."""

from collections.abc import Mapping
from typing import NamedTuple

from cni.config import Address, Prefix
from cni.errors import CniError
from flannel.model.netconf import NetConf
from flannel.model.netconf.base import LARGEST_BACKEND_DATA
from flannel.model.netconf.vxlan import VtepData
from vxlan.peers import Peer

LARGEST_LEASE = LARGEST_BACKEND_DATA  # In etcd, or in one annotation.


class Claim(NamedTuple):
    """A node's share of one address family. Whatever is unset or unreadable is None or empty."""

    subnet: Prefix | None = None
    public_ip: Address | None = None
    backend_data: str = ""
    # An operator's wishes, which only the node itself reads: an address to use in place of the
    # public IP's flag, and one to publish whatever it uses.
    preferred_ip: Address | None = None
    overwrite_ip: Address | None = None
    other_addresses: tuple[Address, ...] = ()  # Those that its Node lists, beside the public IP.
    internal_ips: tuple[Address, ...] = ()  # Its Node's InternalIPs.

    @property
    def vni(self) -> int | None:
        """The VNI in a VXLAN claim's backend data."""
        return _vtep_data(self).vni

    @property
    def mac(self) -> str | None:
        """The MAC of the node's VTEP in a VXLAN claim's backend data, as in 0e:2a:0a:f4:02:05."""
        mac = published_mac(self)
        return mac.hex(":") if mac else None


class Lease(NamedTuple):
    """A node's entry as its store has it. The backend is empty until the node has published."""

    ipv4: Claim = Claim()
    ipv6: Claim = Claim()
    backend_type: str = ""
    is_alive: bool = False  # Whether the store vouches for the node, as a Ready condition does.

    def claim(self, version: int) -> Claim:
        return self.ipv4 if version == 4 else self.ipv6


def other_family(version: int) -> int:
    return 6 if version == 4 else 4


def claim_for(peer: Peer, config: NetConf) -> Claim:
    """What a node publishes."""
    return Claim(peer.subnet, peer.public_ip, config.backend_data(peer))


def published_mac(claim: Claim) -> bytes | None:
    return _vtep_data(claim).mac


def _vtep_data(claim: Claim) -> VtepData:
    try:
        return VtepData.parse(claim.backend_data)
    except CniError:
        return VtepData(None, None)


class Update(NamedTuple):
    leases: Mapping[str, Lease | None]  # By node name; None for a node that has gone.
    is_complete: bool = False  # If so, nodes that it leaves out have gone too.
