"""A node's lease: its subnets, and how other nodes reach them."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from cni.config import Address, Field, Prefix
from cni.errors import CniError
from cni.text import parse_json
from flannel.model.netconf import MAX_VNI, NetConf
from vxlan.peers import Peer

LARGEST_LEASE = 8 << 10  # In etcd, or in one annotation. A real one has some 100 bytes.

_USUAL_MAC = re.compile("[0-9a-fA-F]{2}(?:[:-][0-9a-fA-F]{2}){5}")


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


class Lease(NamedTuple):
    """A node's entry as its store has it. The backend is empty until the node has published."""

    ipv4: Claim = Claim()
    ipv6: Claim = Claim()
    backend_type: str = ""

    def claim(self, version: int) -> Claim:
        return self.ipv4 if version == 4 else self.ipv6


class VtepData(NamedTuple):
    """The vxlan backend's data. A node that is starting may have no MAC; an old one, no VNI."""

    vni: int | None
    mac: bytes | None

    @classmethod
    def parse(cls, backend_data: str) -> "VtepData":
        written = backend_data.encode(errors="replace")
        data = Field(parse_json(written, "its backend data", LARGEST_LEASE))
        vni = data["VNI"].number(0, MAX_VNI) if data["VNI"] else None
        return cls(vni, parse_mac(data["VtepMAC"]) if data["VtepMAC"] else None)

    def render(self) -> str:
        # Compact, with the MAC last: Go's flanneld finds its own by splitting the text.
        data = {"VNI": self.vni, "VtepMAC": (self.mac or b"").hex(":")}
        return json.dumps(data, separators=(",", ":"))


def claim_for(peer: Peer, config: NetConf) -> Claim:
    """What a node publishes."""
    data = VtepData(config.vni, peer.mac).render() if config.is_vxlan else "null"
    return Claim(peer.subnet, peer.public_ip, data)


def parse_mac(field: Field) -> bytes:
    text = field.text().strip()
    mac = bytes.fromhex(re.sub("[:-]", "", text)) if _USUAL_MAC.fullmatch(text) else _odd_mac(text)
    if not any(mac) or mac[0] & 1:
        raise field.error(f"{text!r:.100} is not a unicast MAC address")
    return mac


def _odd_mac(text: str) -> bytes:
    import netaddr  # It reads every spelling, at ten times the cost.

    return bytes(netaddr.EUI(text).packed) if netaddr.valid_mac(text) else b""


def published_mac(claim: Claim) -> bytes | None:
    try:
        return VtepData.parse(claim.backend_data).mac
    except CniError:
        return None


class Update(NamedTuple):
    leases: Mapping[str, Lease | None]  # By node name; None for a node that has gone.
    is_complete: bool = False  # If so, nodes that it leaves out have gone too.
