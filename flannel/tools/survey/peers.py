"""Every peer and its state, from the store's leases beside what the OS holds."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from cni.config import Address, Prefix
from flannel.model.faults import FaultKind
from flannel.model.lease import published_mac
from flannel.model.netconf import NetConf
from flannel.model.peers import PeerTable
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from vxlan.peers import Peer

State = Literal["programmed", "pending", "faulty", "missing", "stale"]


class PeerState(NamedTuple):
    name: str  # Empty for one that only the OS knows.
    state: State
    subnet: Prefix | None = None
    public_ip: Address | None = None
    mac: bytes = b""
    fault_kind: FaultKind | None = None
    reason: str = ""
    is_tunnelled: bool = False

    def to_json(self) -> dict[str, str]:
        return {
            "name": self.name,
            "state": self.state,
            "subnet": str(self.subnet or ""),
            "publicIP": str(self.public_ip or ""),
            "vtepMAC": self.mac.hex(":"),
            "reason": self.reason,
            "faultKind": self.fault_kind.value if self.fault_kind else "",
        }


@lru_cache(maxsize=1)
def of(node: NodeSurvey) -> list[PeerState]:
    """A peer of both families is listed once for each."""
    return [peer for config in node.configs for peer in _in_family(node, config)]


def _in_family(node: NodeSurvey, config: NetConf) -> list[PeerState]:
    """Without the store: those that the OS holds, and those that a running daemon has named."""
    held = node.system.peers(config)
    if if_known(lambda: node.claim(config)):
        return list(_by_lease(node, config, held))
    found = _unnamed(held, "programmed")
    if node.daemon.is_running and config == node.configs[0]:
        found += [PeerState(name, "pending") for name in node.daemon.pending]
        found += [
            PeerState(n, "faulty", fault_kind=kind, reason=text)
            for n, (kind, text) in node.daemon.faults.items()
        ]
    return found


def _by_lease(node: NodeSurvey, config: NetConf, held: set[Peer]) -> Iterator[PeerState]:
    others = {name: lease for name, lease in node.leases.items() if name != node.name}
    table = PeerTable(config)
    table.update(others)
    if own := if_known(lambda: _own(node, config)):
        table.peers(*own)  # For the clashes that it finds.
    faults, claimed = table.faults, set()
    for name, lease in sorted(others.items()):
        claim = lease.claim(config.network.version)
        where = (claim.subnet, claim.public_ip, published_mac(claim) or b"")
        claimed.add(claim.subnet)
        if name in faults:
            yield PeerState(name, "faulty", *where, faults[name].kind, str(faults[name]))
        elif name in table.pending:
            yield PeerState(name, "pending", *where)
        elif claim.subnet and claim.public_ip:  # Or else it is only of the other family.
            direct = Peer(claim.subnet, claim.public_ip, b"")
            if direct in held or direct._replace(mac=where[2]) in held:
                yield PeerState(name, "programmed", *where, is_tunnelled=direct not in held)
            elif node.daemon.is_running and name in node.daemon.faults:  # The OS refused it.
                yield PeerState(name, "faulty", *where, *node.daemon.faults[name])
            else:
                yield PeerState(name, "missing", *where)
    yield from _unnamed({peer for peer in held if peer.subnet not in claimed}, "stale")


def _own(node: NodeSurvey, config: NetConf) -> tuple[Peer, Address]:
    underlay, mac = node.underlay(config), published_mac(node.claim(config))
    return Peer(node.subnet(config), underlay.public_ip, mac or b""), underlay.address


def _unnamed(peers: set[Peer], state: State) -> list[PeerState]:
    ordered = sorted(peers, key=lambda peer: int(peer.subnet.network_address))
    return [PeerState("", state, *peer, is_tunnelled=bool(peer.mac)) for peer in ordered]
