"""Pods' host ports and NAT, as nftables rules.

A few base chains look the pod up in maps, by host port or by address, and jump to its own regular
chains. So a new flow costs the same beside any number of pods, and the maps say whose rules an
address or a port has.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import ip_address, ip_interface
from typing import NamedTuple

from vxlan import links
from vxlan.firewall.nat import DSTNAT, IP, LEAVE_TO_KUBE_PROXY, MULTICAST, SRCNAT
from vxlan.firewall.nftables import Chain, Set, Table
from vxlan.firewall.nftables_state import Element
from vxlan.links import Address, InterfaceAddress, Prefix
from vxlan.netlink import Socket
from vxlan.port_mapping import PortMapping

POD_TABLE = Table("pyflannel-pods")
PROTOCOLS = {6: "tcp", 17: "udp", 132: "sctp"}

_LOOPBACK = {4: "127.0.0.0/8", 6: "::1"}
_BEFORE_CONNTRACK = -300
_SERVICE_LINK = "kube-ipvs0"  # In IPVS mode, kube-proxy puts Services' addresses on it.
_PREFIX, _ROLES = "pod-", ("dnat", "snat", "masquerade")
_MAP_KEYS = {
    "pods": "{address}",
    "masqueraded": "{address}",
    "ports": "inet_proto . inet_service",
    "bound-ports": "{address} . inet_proto . inet_service",
}
MAPS = {
    f"{name}{version}": Set(f"type {key.format(address=f'ipv{version}_addr')} : verdict;")
    for name, key in _MAP_KEYS.items()
    for version in IP
}


class Entry(NamedTuple):
    """A key in one of the maps."""

    map: str
    key: str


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
                entries[Entry(f"masqueraded{address.version}", str(address.ip))] = masquerade
        for address, forward in self.served():
            name, key = "ports", f"{forward.protocol} . {forward.host_port}"
            if forward.bound_to:
                name, key = "bound-ports", f"{forward.bound_to} . {key}"
            entries[Entry(f"{name}{address.version}", key)] = dnat
        return entries

    def chains(self) -> dict[str, Chain]:
        dnat = [_forward(*each) for each in self.served()]
        snat = [_hairpin(*each) for each in self.served()]
        if self.serves_localhost:
            snat += [_hairpin(*each, _LOOPBACK[4]) for each in self.served_on_localhost()]
        elif dnat:
            dnat.insert(0, f"ip daddr {_LOOPBACK[4]} return")
        masquerade = []
        if self.exceptions is not None:
            if spared := [rule for a in self.addresses for rule in _spare(a, self.exceptions)]:
                snat += [LEAVE_TO_KUBE_PROXY, *spared]
            # Another MAC is this pod's after a change, or a later pod's if Go's plugins deleted
            # this one. Either needs the masquerade to leave the cluster, and neither inside it.
            masquerade += [
                f"{IP[network.version]} daddr {network} @ll,48,48 != 0x{self.mac.hex()} return"
                for network in self.networks
            ]
            for address in self.addresses:
                from_pod = f"{IP[address.version]} saddr {address.ip}"
                masquerade += [*_stay_local(address), f"{from_pod} masquerade fully-random"]
        rules = map(Chain.regular, (dnat, snat, masquerade))
        used = set(self.entries().values())
        return {n: c for n, c in zip(chain_names(self.key), rules, strict=True) if n in used}


def chain_names(key: str) -> list[str]:
    return [f"{_PREFIX}{key}-{role}" for role in _ROLES]


def key_of(chain_name: str) -> str | None:
    """The key of the pod that owns the chain, or None if no pod does."""
    is_pods = chain_name.startswith(_PREFIX)
    return chain_name.removeprefix(_PREFIX).rpartition("-")[0] if is_pods else None


def address_entry(address: Address) -> Entry:
    return Entry(f"pods{address.version}", str(address))


def entries_in(table: Table, maps: Collection[str] = MAPS) -> dict[Entry, str]:
    """As `PodNat.entries`, for all that the kernel holds."""
    return {_entry(name, each): each.chain for name in maps for each in table.elements(name)}


def from_entries(key: str, entries: Iterable[Entry]) -> PodNat:
    """As much of a pod as its map entries tell: its addresses, and which host ports it holds."""
    addresses, forwards = [], []
    for entry in entries:
        if entry.map.startswith("pods"):
            addresses.append(ip_interface(entry.key))
        elif "ports" in entry.map:
            *bound_to, protocol, port = entry.key.split(" . ")
            anywhere = "0.0.0.0" if entry.map.endswith("4") else "::"
            host = ip_address(bound_to[0] if bound_to else anywhere)
            forwards.append(PortMapping(int(protocol), int(port), 0, host))
    return PodNat(key, addresses, None, forwards)


def node_addresses(socket: Socket) -> list[Address] | None:
    """Where host ports are open. None for any local address, as it is if no Service's is local."""
    if not links.find(socket, _SERVICE_LINK):
        return None
    own = (link for link in links.every(socket) if link.name != _SERVICE_LINK)
    found = {address.ip for link in own for address in links.addresses(socket, link)}
    return sorted(found, key=lambda address: address.packed)


def shared_chains(own_addresses: Collection[Address] | None) -> dict[str, Chain]:
    inbound = local = ["fib daddr type local jump host-ports"]
    if own_addresses is not None:
        # IPVS takes a Service's packets only after NAT, so coming after kube-proxy is not enough.
        local = [f"{IP[each.version]} daddr {each} jump host-ports" for each in own_addresses]
        inbound = ["fib daddr . iif type local jump host-ports", *local]
        local.append(f"ip daddr {_LOOPBACK[4]} jump host-ports")
    ports, snat, masquerade = [], [], []
    for version, ip in IP.items():
        port = "meta l4proto . th dport"
        ports.append(f"{ip} daddr . {port} vmap @bound-ports{version}")
        ports.append(f"meta nfproto ipv{version} {port} vmap @ports{version}")
        snat.append(f"ct status dnat {ip} daddr vmap @pods{version}")
        snat.append(f"{ip} saddr vmap @pods{version}")
        masquerade.append(f"{ip} saddr vmap @masqueraded{version}")
    # With route_localnet, a bridge would let pods reach the node's loopback, or pose as it. This
    # comes before NAT, where a pod's reply to a client on localhost still goes to the gateway.
    guard = [f'ip {end} {_LOOPBACK[4]} meta iifkind "bridge" drop' for end in ("daddr", "saddr")]
    inbound = [f"ip daddr {_LOOPBACK[4]} return", *inbound]  # No neighbour is on localhost.
    # The first NAT decision stands. So a Service wins over a host port, a pod's exception wins
    # over the node's masquerade, and an operator's SNAT wins over the pod's masquerade.
    return {
        "host-ports": Chain.regular(ports),
        "loopback-guard": Chain("prerouting", _BEFORE_CONNTRACK, guard, "filter"),
        "prerouting": Chain("prerouting", DSTNAT + 10, inbound),
        "output": Chain("output", DSTNAT + 10, [f"ip6 daddr {_LOOPBACK[6]} return", *local]),
        "postrouting": Chain("postrouting", SRCNAT - 10, snat),
        "postrouting-last": Chain("postrouting", SRCNAT + 10, masquerade),
    }


def _entry(map_name: str, element: Element) -> Entry:
    address, fields = element.key, []
    if "ports" in map_name:
        address, protocol, port = address[:-8], address[-8], address[-4:-2]
        fields = [str(protocol), str(int.from_bytes(port))]
    if address:
        fields.insert(0, str(ip_address(address)))
    return Entry(map_name, " . ".join(fields))


def _forward(address: InterfaceAddress, forward: PortMapping) -> str:
    ip = IP[address.version]
    host = f"meta nfproto ipv{address.version}"
    if forward.bound_to:
        host = f"{ip} daddr {forward.bound_to}"
    pod = address.ip if address.version == 4 else f"[{address.ip}]"
    port = f"meta l4proto {forward.protocol} th dport {forward.host_port}"
    return f"{host} {port} dnat {ip} to {pod}:{forward.pod_port}"


def _hairpin(address: InterfaceAddress, forward: PortMapping, clients: str = "") -> str:
    """The rule that masquerades a host port's clients, by default those on the pod's own bridge.

    Without it the pod's answer would not pass through the node's NAT.
    """
    ip = IP[address.version]
    port = f"meta l4proto {forward.protocol} ct original proto-dst {forward.host_port}"
    clients = clients or str(address.network)
    return f"{ip} saddr {clients} {ip} daddr {address.ip} {port} ct status dnat masquerade"


def _stay_local(address: InterfaceAddress) -> list[str]:
    ip, near = IP[address.version], (address.network, MULTICAST[address.version])
    return [f"{ip} saddr {address.ip} {ip} daddr {each} return" for each in near]


def _spare(address: InterfaceAddress, exceptions: Collection[Prefix]) -> list[str]:
    ip = IP[address.version]
    # An accept would not stop a later masquerade; a NAT decision does.
    rules = [
        f"{ip} saddr {address.ip} {ip} daddr {exception} snat {ip} to {address.ip}"
        for exception in exceptions
        if exception.version == address.version and exception != address.network
    ]
    return [*_stay_local(address), *rules] if rules else []
