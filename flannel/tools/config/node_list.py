"""What a node list can get wrong, by the rules that each node's daemon applies to its peers."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address, ip_network

from flannel.errors import SetupError
from flannel.model.netconf import NetConf
from flannel.model.netconf.vxlan import Vxlan
from flannel.model.peers import PeerTable
from flannel.stores import file
from flannel.tools.findings import Finding
from vxlan.peers import Peer

_ANY_NETWORK = Vxlan(ip_network("0.0.0.0/0"), "flannel.1", 1, 0)
# An observer that clashes with no entry, and so sees how the entries clash with each other.
_NOBODY = Peer(ip_network("255.255.255.252/30"), ip_address("255.255.255.251"), b"")
_REMEDY = "correct that entry in every copy of the list"


def check(content: str, source: str, net_confs: Sequence[NetConf]) -> Iterator[Finding]:
    config = next((each for each in net_confs if each.network.version == 4), _ANY_NETWORK)
    try:
        leases = file.parse(content, source, config)
    except SetupError as error:
        yield Finding("fail", "node-list", str(error), _REMEDY)
        return
    table = PeerTable(config)
    table.update(leases)
    table.peers(_NOBODY, _NOBODY.public_ip)
    problems = [f"{name}: {fault}" for name, fault in table.faults.items()]
    for name, lease in leases.items():
        address = lease.ipv4.public_ip
        if address and config is not _ANY_NETWORK and address in config.network:
            problems.append(f"{name}: its publicIP {address} is in the Network {config.network}")
    if not leases:
        problems.append("it lists no node")
    for problem in problems:
        yield Finding("fail", "node-list", f"{source}: {problem}", _REMEDY)
    if not problems:
        yield Finding("ok", "node-list", f"{source}: its {len(leases)} entries do not clash")
    if config is _ANY_NETWORK:
        cause = f"{source}: whether each podCIDR is inside the Network"
        yield Finding("not checked", "node-list", cause, "give net-conf.json as well")
