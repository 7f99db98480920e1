"""Each pod's own NAT, as nftables rules."""

from collections.abc import Collection, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from vxlan.links import InterfaceAddress, Prefix
from vxlan.nftables import Chain, Table

POD_TABLE = Table("pyflannel-pods")

_DSTNAT, _SRCNAT = -100, 100
_AHEAD = 10
_IP = {4: "ip", 6: "ip6"}
_MULTICAST = {4: "224.0.0.0/4", 6: "ff00::/8"}
_LOOPBACK = {4: "127.0.0.0/8", 6: "::1"}
_LEAVE_TO_KUBE_PROXY = "meta mark & 0x4000 == 0x4000 return"  # It masquerades what it has marked.


class Forward(NamedTuple):
    protocol: int
    host_port: int
    pod_port: int
    host_ip: IPv4Address | IPv6Address | None


def pod_chains(
    key: str,
    addresses: Collection[InterfaceAddress],
    exceptions: Collection[Prefix] | None,
    forwards: Collection[Forward],
) -> dict[str, Chain]:
    """One pod's chains, named `<key>-<hook>`. With `exceptions` None it is not masqueraded."""
    inbound, local, outbound = [], [], []
    for address in addresses:
        ip = _IP[address.version]
        for forward in forwards:
            if forward.host_ip is None or forward.host_ip.version == address.version:
                inbound.append(_forward(address, forward))
                local.append(f"{ip} daddr != {_LOOPBACK[address.version]} {inbound[-1]}")
                outbound.append(_hairpin(address, forward))
        if exceptions is not None:
            outbound += _masquerade(address, exceptions)
    chains = [
        Chain("prerouting", _DSTNAT - _AHEAD, inbound),
        Chain("output", _DSTNAT - _AHEAD, local),
        Chain("postrouting", _SRCNAT - _AHEAD, outbound),
    ]
    return {f"{key}-{chain.hook}": chain for chain in chains if chain.rules}


def _forward(address: InterfaceAddress, forward: Forward) -> str:
    ip = _IP[address.version]
    if forward.host_ip is None or forward.host_ip.is_unspecified:
        host = f"meta nfproto ipv{address.version} fib daddr type local"
    else:
        host = f"{ip} daddr {forward.host_ip}"
    pod = address.ip if address.version == 4 else f"[{address.ip}]"
    port = f"meta l4proto {forward.protocol} th dport {forward.host_port}"
    return f"{host} {port} dnat {ip} to {pod}:{forward.pod_port}"


def _hairpin(address: InterfaceAddress, forward: Forward) -> str:
    """Without it the pod would answer a client on its own bridge directly, from the wrong port."""
    ip = _IP[address.version]
    port = f"meta l4proto {forward.protocol} ct original proto-dst {forward.host_port}"
    return f"{ip} saddr {address.network} {ip} daddr {address.ip} {port} ct status dnat masquerade"


def _masquerade(address: InterfaceAddress, exceptions: Collection[Prefix]) -> Iterator[str]:
    ip = _IP[address.version]
    from_pod = f"{ip} saddr {address.ip}"
    yield f"{from_pod} {_LEAVE_TO_KUBE_PROXY}"
    yield f"{from_pod} {ip} daddr {{ {address.network}, {_MULTICAST[address.version]} }} return"
    for exception in exceptions:
        if exception.version == address.version:
            # An accept would not stop the node's later masquerade; a NAT decision does.
            yield f"{from_pod} {ip} daddr {exception} snat {ip} to {address.ip}"
    yield f"{from_pod} masquerade fully-random"
