"""Whether this node's entry in a node list still has its address. Nothing updates a list."""

from ipaddress import ip_network
from typing import NamedTuple

from cni.config import Address
from flannel.clients import echo
from flannel.tools.survey import peers
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey

_LAN_BITS, _SITE_BITS = 24, 16
_MOST_ASKED, _SECONDS = 8, 1.0


class Mismatch(NamedTuple):
    text: str
    is_sure: bool  # Or else the listed address may be that of a NAT in front of this node.


def mismatch(node: NodeSurvey) -> Mismatch | None:
    if not node.flags.nodes_file or node.flags.public_ip:
        return None
    config = node.configs[0]
    listed = node.claim(config).public_ip
    held = {address for each in node.system.host.adapters() for address in each.addresses}
    if listed is None or listed in held:
        return None
    own = if_known(lambda: node.underlay(config).address)
    others = [peer for peer in peers.of(node) if peer.state == "programmed"]
    vteps = [echo.Echo(peer.subnet[0], 100) for peer in others[:_MOST_ASKED] if peer.subnet]
    is_on_lan = _are_near(listed, own, _LAN_BITS)
    if not is_on_lan and if_known(lambda: bool(echo.exchange(vteps, _SECONDS))):
        return None  # An answer came back by way of the listed address.
    is_on_site = not listed.is_global and any(
        _are_near(listed, peer.public_ip, _SITE_BITS) for peer in others
    )
    text = (
        f"the entry {node.name} in {node.flags.nodes_file} has the publicIP {listed}, "
        f"and this node has {own or 'no such address'}"
    )
    return Mismatch(text, is_on_lan or is_on_site)


def _are_near(address: Address, other: Address | None, bits: int) -> bool:
    return other is not None and other in ip_network((address, bits), strict=False)
