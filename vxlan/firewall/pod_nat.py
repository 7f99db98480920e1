"""Pods' host ports and NAT, as nftables rules.

A few base chains look the pod up in maps, by host port or by address, and jump to its own regular
chains. So a new flow costs the same beside any number of pods, and the maps say whose rules an
address or a port has.
"""

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from ipaddress import ip_address, ip_interface, ip_network
from typing import NamedTuple

from vxlan import links
from vxlan.firewall import expressions as nft
from vxlan.firewall.expressions import DADDR, DPORT, L4PROTO, SADDR, Rule, ip
from vxlan.firewall.nat import DSTNAT, IP, KUBE_PROXY_MARK, MULTICAST, SRCNAT
from vxlan.firewall.nftables import Table
from vxlan.firewall.nftables_state import Hook
from vxlan.links import Address, InterfaceAddress, Prefix
from vxlan.netlink import Socket
from vxlan.port_mapping import PortMapping

POD_TABLE = Table("pyflannel-pods")
PROTOCOLS = {6: "tcp", 17: "udp", 132: "sctp"}
GUARD = "loopback-guard"

_LOOPBACK = ip_network("127.0.0.0/8")
_BEFORE_CONNTRACK = -300
_SERVICE_LINK = "kube-ipvs0"  # In IPVS mode, kube-proxy puts Services' addresses on it.
_PORT_KEY = struct.Struct("!B3xH2x")
_PREFIX, _ROLES = "pod-", ("dnat", "snat", "masquerade")

# The verdict maps, each with the fields of its key.
MAPS = {
    f"{name}{version}": key
    for version in IP
    for name, key in {
        "pods": [DADDR[version]],
        "masqueraded": [SADDR[version]],
        "ports": [L4PROTO, DPORT],
        "bound-ports": [DADDR[version], L4PROTO, DPORT],
    }.items()
}
# The first NAT decision stands. So a Service wins over a host port, a pod's exception wins
# over the node's masquerade, and an operator's SNAT wins over the pod's masquerade.
HOOKS = {
    GUARD: Hook("prerouting", _BEFORE_CONNTRACK, "filter"),
    "prerouting": Hook("prerouting", DSTNAT + 10),
    "output": Hook("output", DSTNAT + 10),
    "postrouting": Hook("postrouting", SRCNAT - 10),
    "postrouting-last": Hook("postrouting", SRCNAT + 10),
}

Chains = dict[str, list[Rule]]


class Entry(NamedTuple):
    """A key in one of the maps."""

    map: str
    key: bytes  # Each field is padded to four bytes.


class PodNat(NamedTuple):
    """What one pod asks for."""

    key: str  # Unique on the node, and fit for a chain's name.
    addresses: Sequence[InterfaceAddress]
    exceptions: Sequence[Prefix] | None  # None if the pod is not masqueraded.
    forwards: Sequence[PortMapping]
    mac: bytes = b""
    networks: Sequence[Prefix] = ()  # The cluster's.
    serves_localhost: bool = False  # Whether its host ports are open on 127.0.0.0/8 too.

    def served(self) -> Iterator[tuple[InterfaceAddress, PortMapping]]:
        """Each host port, with the first of the pod's addresses in each family that it serves."""
        for address in {each.version: each for each in reversed(self.addresses)}.values():
            for forward in self.forwards:
                if forward.host_ip is None or forward.host_ip.version == address.version:
                    yield address, forward

    def served_on_localhost(self) -> Iterator[tuple[InterfaceAddress, PortMapping]]:
        """IPv4 only, since the kernel routes nothing from ::1 to another link."""
        for address, forward in self.served():
            is_open = forward.bound_to is None or forward.bound_to.is_loopback
            if self.serves_localhost and address.version == 4 and is_open:
                yield address, forward

    def clash(self, other: "PodNat") -> PortMapping | None:
        """One of this pod's host ports that the other has too, on some address."""
        theirs: dict[tuple[int, int, int], set[Address | None]] = {}
        for address, forward in other.served():
            port = address.version, forward.protocol, forward.host_port
            theirs.setdefault(port, set()).add(forward.bound_to)
        for address, forward in self.served():
            taken = theirs.get((address.version, forward.protocol, forward.host_port))
            if taken and (forward.bound_to is None or taken & {None, forward.bound_to}):
                return forward
        return None

    def entries(self) -> dict[Entry, str]:
        """The chain to which each of the pod's keys leads."""
        dnat, snat, masquerade = chain_names(self.key)
        entries = {address_entry(address.ip): snat for address in self.addresses}
        if self.exceptions is not None:
            for address in self.addresses:
                entries[Entry(f"masqueraded{address.version}", address.ip.packed)] = masquerade
        for address, forward in self.served():
            name, key = "ports", _PORT_KEY.pack(forward.protocol, forward.host_port)
            if forward.bound_to:
                name, key = "bound-ports", forward.bound_to.packed + key
            entries[Entry(f"{name}{address.version}", key)] = dnat
        return entries

    def chains(self) -> Chains:
        dnat = [_forward(*each) for each in self.served()]
        snat = [_hairpin(*each) for each in self.served()]
        if self.serves_localhost:
            snat += [_hairpin(*each, _LOOPBACK) for each in self.served_on_localhost()]
        elif dnat:
            dnat.insert(0, ip(4, daddr=_LOOPBACK) + nft.RETURN)
        masquerade = []
        if self.exceptions is not None:
            if spared := [rule for a in self.addresses for rule in _spare(a, self.exceptions)]:
                snat += [nft.has_mark(KUBE_PROXY_MARK) + nft.RETURN, *spared]
            # Another MAC is this pod's after a change, or a later pod's if Go's plugins deleted
            # this one. Either needs the masquerade to leave the cluster, and neither inside it.
            masquerade += [
                ip(network.version, daddr=network) + nft.not_from_mac(self.mac) + nft.RETURN
                for network in self.networks
            ]
            for address in self.addresses:
                from_pod = ip(address.version, saddr=address.ip)
                masquerade += [*_stay_local(address), from_pod + nft.MASQUERADE_FULLY_RANDOM]
        every = zip(chain_names(self.key), (dnat, snat, masquerade), strict=True)
        used = set(self.entries().values())
        return {name: rules for name, rules in every if name in used}


def chain_names(key: str) -> list[str]:
    return [f"{_PREFIX}{key}-{role}" for role in _ROLES]


def key_of(chain_name: str) -> str | None:
    """The key of the pod that owns the chain, or None if no pod does."""
    is_pods = chain_name.startswith(_PREFIX)
    return chain_name.removeprefix(_PREFIX).rpartition("-")[0] if is_pods else None


def address_entry(address: Address) -> Entry:
    return Entry(f"pods{address.version}", address.packed)


def entries_in(table: Table, maps: Collection[str] = MAPS) -> dict[Entry, str]:
    """As `PodNat.entries`, for all that the kernel holds."""
    return {Entry(name, each.key): each.chain for name in maps for each in table.elements(name)}


def from_entries(key: str, entries: Iterable[Entry]) -> PodNat:
    """As much of a pod as its map entries tell: its addresses, and which host ports it holds."""
    addresses, forwards = [], []
    for entry in entries:
        if entry.map.startswith("pods"):
            addresses.append(ip_interface(entry.key))
        elif "ports" in entry.map:
            bound_to, port_key = entry.key[: -_PORT_KEY.size], entry.key[-_PORT_KEY.size :]
            protocol, port = _PORT_KEY.unpack(port_key)
            anywhere = "0.0.0.0" if entry.map.endswith("4") else "::"
            forwards.append(PortMapping(protocol, port, 0, ip_address(bound_to or anywhere)))
    return PodNat(key, addresses, None, forwards)


def node_addresses(socket: Socket) -> tuple[Address, ...] | None:
    """Where host ports are open. None for any local address, as it is if no Service's is local."""
    if not links.find(socket, _SERVICE_LINK):
        return None
    own = (link for link in links.every(socket) if link.name != _SERVICE_LINK)
    found = {address.ip for link in own for address in links.addresses(socket, link)}
    return tuple(sorted(found, key=lambda address: address.packed))


@lru_cache(maxsize=1)
def shared_chains(own_addresses: tuple[Address, ...] | None) -> Chains:
    to_ports = nft.jump("host-ports")
    inbound = local = [nft.to_local_address() + to_ports]
    if own_addresses is not None:
        # IPVS takes a Service's packets only after NAT, so coming after kube-proxy is not enough.
        local = [ip(each.version, daddr=each) + to_ports for each in own_addresses]
        inbound = [nft.to_local_address(of_incoming_link=True) + to_ports, *local]
        local.append(ip(4, daddr=_LOOPBACK) + to_ports)
    ports, snat, masquerade = [], [], []
    for version in IP:
        for name in (f"bound-ports{version}", f"ports{version}"):
            ports.append(ip(version) + nft.vmap(name, MAPS[name]))
        snat.append(nft.was_dnated() + ip(version) + nft.vmap(f"pods{version}", [DADDR[version]]))
        snat.append(ip(version) + nft.vmap(f"pods{version}", [SADDR[version]]))
        masquerade.append(ip(version) + nft.vmap(f"masqueraded{version}", [SADDR[version]]))
    # With route_localnet, a bridge would let pods reach the node's loopback, or pose as it. This
    # comes before NAT, where a pod's reply to a client on localhost still goes to the gateway.
    to_loopback, from_loopback = ip(4, daddr=_LOOPBACK), ip(4, saddr=_LOOPBACK)
    return {
        "host-ports": ports,
        GUARD: [each + nft.from_a_bridge() + nft.DROP for each in (to_loopback, from_loopback)],
        "prerouting": [to_loopback + nft.RETURN, *inbound],  # No neighbour is on localhost.
        "output": [ip(6, daddr=ip_address("::1")) + nft.RETURN, *local],
        "postrouting": snat,
        "postrouting-last": masquerade,
    }


def _forward(address: InterfaceAddress, forward: PortMapping) -> Rule:
    host = ip(address.version, daddr=forward.bound_to)
    port = nft.dport(forward.protocol, forward.host_port)
    return host + port + nft.dnat(address.ip, forward.pod_port)


def _hairpin(
    address: InterfaceAddress, forward: PortMapping, clients: Prefix | None = None
) -> Rule:
    """The rule that masquerades a host port's clients, by default those on the pod's own bridge.

    Without it the pod's answer would not pass through the node's NAT.
    """
    flow = ip(address.version, saddr=clients or address.network, daddr=address.ip)
    port = nft.dport(forward.protocol, forward.host_port, before_nat=True)
    return flow + port + nft.was_dnated() + nft.MASQUERADE


def _stay_local(address: InterfaceAddress) -> list[Rule]:
    near = address.network, ip_network(MULTICAST[address.version])
    return [ip(address.version, saddr=address.ip, daddr=each) + nft.RETURN for each in near]


def _spare(address: InterfaceAddress, exceptions: Collection[Prefix]) -> list[Rule]:
    # An accept would not stop a later masquerade; a NAT decision does.
    rules = [
        ip(address.version, saddr=address.ip, daddr=exception) + nft.snat(address.ip)
        for exception in exceptions
        if exception.version == address.version and exception != address.network
    ]
    return [*_stay_local(address), *rules] if rules else []
