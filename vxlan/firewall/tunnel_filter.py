"""nftables rules that let only nodes send into a VTEP. VXLAN has no authentication of its own.

The rules apply while the set `port` holds the VTEP's port, and that element expires unless it is
renewed. So a filter that no daemon keeps up to date, as after a swap to Go's flanneld, turns
itself off, and does not cut off the nodes that join later.
"""

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from ipaddress import ip_address
from typing import NamedTuple

from vxlan.firewall.nftables import Chain, Set, Table
from vxlan.firewall.nftables_elements import ElementWriter
from vxlan.firewall.nftables_state import Element, Snapshot
from vxlan.links import Address, Prefix

LIFETIME_SECONDS = 15
REMEMBERED_MINUTES = 10

_TABLE_STEM = "pyflannel-tunnel-"
_MOST_REFUSED = 256
_BEFORE_OTHER_FILTERS = -10
_VNI = "@th,96,24"  # After 8 bytes of UDP header, and 4 of VXLAN's.
_CHAINS = ("prerouting", "input", "forward", "arriving", "leaving", "refuse")


class Policy(NamedTuple):
    """All that the rules depend on, except the nodes' addresses."""

    vni: int
    port: int
    subnet: Prefix  # This node's.
    pod_links: Sequence[str]  # Where pods' packets come from: the bridge and the VTEP.
    sources: Sequence[Prefix]  # Ranges that may send, beside the nodes.


class TunnelFilter:
    """One VTEP's table. Addresses are packed, for speed."""

    def __init__(self, device: str) -> None:
        self._table = Table(_TABLE_STEM + device)
        self._open_writer: ElementWriter | None = None

    def close(self) -> None:
        """Close the socket that changes elements. The next change opens another."""
        if self._open_writer:
            self._open_writer.__exit__()
        self._open_writer = None

    @property
    def _writer(self) -> ElementWriter:
        self._open_writer = self._open_writer or ElementWriter(self._table.name)
        return self._open_writer

    def write(self, policy: Policy, nodes: Iterable[bytes]) -> None:
        address = f"type ipv{policy.subnet.version}_addr;"
        remembered = f"flags dynamic,timeout; timeout {REMEMBERED_MINUTES}m; size {_MOST_REFUSED};"
        sets = {
            "port": Set("type inet_service; flags timeout;", [_expiring(policy.port)]),
            "nodes": Set(address, _spelled(nodes)),
            "refused": Set(f"{address} {remembered}"),
        }
        self._table.write(_chains(policy), sets)

    def change_nodes(self, *, add: Iterable[bytes], delete: Iterable[bytes]) -> None:
        added, deleted = ([Element(each) for each in nodes] for nodes in (add, delete))
        if added or deleted:
            self._writer.change(add={"nodes": added}, delete={"nodes": deleted})

    def renew(self) -> None:
        """A filter that has expired stays off until it is written again: its nodes may be old."""
        if ports := self._table.elements("port"):
            self._writer.change(
                delete={"port": ports}, add={"port": ports}, seconds=LIFETIME_SECONDS
            )

    def has_expired(self) -> bool:
        return not self._table.elements("port")

    def is_on(self) -> bool:
        held = self.rules()
        return held.is_active and bool(held.sets["port"]) and len(held.chains) == len(_CHAINS)

    def rules(self) -> Snapshot:
        return self._table.snapshot(_CHAINS, ["port"])

    def nodes(self) -> set[bytes]:
        return {element.key for element in self._table.elements("nodes")}

    def refused(self, nodes: AbstractSet[bytes] | None = None) -> list[Address]:
        """The latest senders. A node whose packets came before its lease did is left out.

        A caller that knows the `nodes` saves a listing of them.
        """
        senders = {element.key for element in self._table.elements("refused")}
        return [ip_address(each) for each in sorted(senders and senders - (nodes or self.nodes()))]

    def remove(self) -> None:
        if self._table.exists():
            self._table.run([f"delete table inet {self._table.name}"])


def is_filter_table(name: str) -> bool:
    return name.startswith(_TABLE_STEM)


def _chains(policy: Policy) -> dict[str, Chain]:
    version, subnet = policy.subnet.version, policy.subnet
    ip = "ip" if version == 4 else "ip6"
    is_ours = f"meta nfproto ipv{version} udp dport @port {_VNI} {policy.vni}"
    # By its link too, since a pod can forge its source address.
    links = ", ".join(f'"{name}"' for name in policy.pod_links)
    from_pods = [f"iifname {{ {links} }}", f"{ip} saddr {subnet}"]
    arriving = [
        *(f"{from_pod} goto refuse" for from_pod in from_pods),
        f"{ip} daddr {subnet} goto refuse",  # A remote pod can reach the gateway by a plain route.
        # No node sends to a floating address. A remote pod might, masqueraded as its node.
        f"{ip} saddr @nodes {ip} daddr @nodes accept",
        *(f"{ip} saddr {source} accept" for source in policy.sources),
        "goto refuse",
    ]
    # Once masqueraded, a pod's packet would pass for this node's.
    leaving = [
        f"{ip} daddr != @nodes accept",
        *(f"{from_pod} goto refuse" for from_pod in from_pods),
        # This node may be the router between other nodes.
        *(f"{ip} saddr {source} accept" for source in ("@nodes", *policy.sources)),
        "goto refuse",
    ]
    # A pod on a link that we do not know of could forge a node's address. Older kernels can check
    # the reverse path only before routing.
    is_passing = f"{is_ours} fib daddr type != local {ip} daddr @nodes"
    forged = [f"{is_passing} fib saddr . iif oif missing goto refuse"]
    return {
        "prerouting": Chain("prerouting", _BEFORE_OTHER_FILTERS, forged, "filter"),
        "input": Chain("input", _BEFORE_OTHER_FILTERS, [f"{is_ours} goto arriving"], "filter"),
        "forward": Chain("forward", _BEFORE_OTHER_FILTERS, [f"{is_ours} goto leaving"], "filter"),
        "arriving": Chain.regular(arriving),
        "leaving": Chain.regular(leaving),
        # Two rules, since the first stops short when its set is full.
        "refuse": Chain.regular([f"update @refused {{ {ip} saddr }}", "counter drop"]),
    }


def _expiring(port: int) -> str:
    return f"{port} timeout {LIFETIME_SECONDS}s"


def _spelled(addresses: Iterable[bytes]) -> list[str]:
    return [str(ip_address(each)) for each in addresses]
