"""Pods that an earlier version attached, each with base chains named `<key>-<hook>`.

Those chains are the only record of what such a pod asked for, so they are read back. A rollback
writes them again, because that version's DEL removes no others.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from ipaddress import ip_address, ip_interface, ip_network

from vxlan.firewall.nat import DSTNAT, IP, LEAVE_TO_KUBE_PROXY, MULTICAST, SRCNAT
from vxlan.firewall.nftables import Chain, Table
from vxlan.firewall.pod_nat import GUARD, HOOKS, PROTOCOLS, PodNat
from vxlan.links import InterfaceAddress, Prefix
from vxlan.port_mapping import PortMapping

_NAME = r"(net[0-9a-f]{11}-[0-9a-f]{11})-(?:prerouting|output|postrouting)"
_FORWARD = (
    r"(?:ip6? daddr (?P<host>\S+) )?(?:meta l4proto (?P<number>\d+) th|(?P<name>tcp|udp|sctp)) "
    r"dport (?P<port>\d+) dnat (?:ip6? )?to \[?(?P<pod>[0-9a-f.:]+?)\]?:(?P<pod_port>\d+)$"
)
_HAIRPIN = r"saddr (\S+) ip6? daddr (\S+) .*proto-dst"
_STAY_LOCAL = r"saddr (\S+) ip6? daddr \{ (.*) \}"
_EXCEPTION = r"daddr (\S+) snat"
_LOOPBACK = {4: "127.0.0.0/8", 6: "::1"}
_AHEAD = 10  # Of the usual priorities for NAT.
_NUMBERS = {name: number for number, name in PROTOCOLS.items()}
LOOPBACK_GUARD = Chain(
    "prerouting",
    HOOKS[GUARD].priority,
    [f'ip {end} {_LOOPBACK[4]} meta iifkind "bridge" drop' for end in ("daddr", "saddr")],
    "filter",
)


def among(chain_names: Iterable[str]) -> dict[str, str]:
    """The pods' base chains among these names, each with its pod's key."""
    return {name: found[1] for name in chain_names if (found := re.fullmatch(_NAME, name))}


def read(table: Table, keys: Collection[str]) -> list[PodNat]:
    """Rebuild what these pods asked for from their rules, oldest pod first."""
    chains = dict(re.findall(r"(?ms)^\tchain (\S+) \{$(.*?)^\t\}", table.listing()))
    pods = (
        _parse(key, chains.get(f"{key}-prerouting", ""), chains.get(f"{key}-postrouting", ""))
        for key in dict.fromkeys(among(chains).values())
        if key in keys
    )
    return [pod for pod in pods if pod.addresses]


def chains(pod: PodNat) -> dict[str, Chain]:
    """The pod's rules as that version has them, with its host ports still open on localhost."""
    inbound, local, outbound = [], [], []
    on_localhost = list(pod.served_on_localhost())
    for address, forward in pod.served():
        ip, protocol = IP[address.version], f"meta l4proto {forward.protocol}"
        host = f"meta nfproto ipv{address.version} fib daddr type local"
        if forward.bound_to:
            host = f"{ip} daddr {forward.bound_to}"
        to = f"{address.ip if address.version == 4 else f'[{address.ip}]'}:{forward.pod_port}"
        dnat = f"{host} {protocol} th dport {forward.host_port} dnat {ip} to {to}"
        flow = f"{ip} daddr {address.ip} {protocol} ct original proto-dst {forward.host_port}"
        inbound.append(f"{ip} daddr != {_LOOPBACK[address.version]} {dnat}")
        if (address, forward) in on_localhost:
            local.append(dnat)
            outbound.append(f"ip saddr {_LOOPBACK[4]} {flow} ct status dnat masquerade")
        else:
            local.append(inbound[-1])
        outbound.append(f"{ip} saddr {address.network} {flow} ct status dnat masquerade")
    if pod.exceptions is not None:
        outbound += [rule for each in pod.addresses for rule in _masquerade(each, pod.exceptions)]
    every = (
        Chain("prerouting", DSTNAT - _AHEAD, inbound),
        Chain("output", DSTNAT - _AHEAD, local),
        Chain("postrouting", SRCNAT - _AHEAD, outbound),
    )
    return {f"{pod.key}-{chain.hook}": chain for chain in every if chain.rules}


def _masquerade(address: InterfaceAddress, exceptions: Iterable[Prefix]) -> Iterator[str]:
    ip = IP[address.version]
    from_pod = f"{ip} saddr {address.ip}"
    yield f"{from_pod} {LEAVE_TO_KUBE_PROXY}"
    yield f"{from_pod} {ip} daddr {{ {address.network}, {MULTICAST[address.version]} }} return"
    for exception in exceptions:
        if exception.version == address.version:
            yield f"{from_pod} {ip} daddr {exception} snat {ip} to {address.ip}"
    yield f"{from_pod} masquerade fully-random"


def _parse(key: str, inbound: str, outbound: str) -> PodNat:
    subnets = {pod: ip_network(subnet) for subnet, pod in re.findall(_HAIRPIN, outbound)}
    masqueraded = re.findall(_STAY_LOCAL, outbound)
    for pod, listed in masqueraded:
        near = map(ip_network, listed.split(", "))
        subnets[pod] = next(subnet for subnet in near if ip_address(pod) in subnet)
    forwards = []
    for rule in re.finditer(_FORWARD, inbound, re.MULTILINE):
        subnets.setdefault(rule["pod"], ip_network(rule["pod"]))
        any_address = "::" if ":" in rule["pod"] else "0.0.0.0"
        protocol = int(rule["number"] or _NUMBERS[rule["name"]])
        host_ip = ip_address(rule["host"] or any_address)
        forwards.append(PortMapping(protocol, int(rule["port"]), int(rule["pod_port"]), host_ip))
    exceptions: list[Prefix] = [ip_network(each) for each in re.findall(_EXCEPTION, outbound)]
    addresses = [ip_interface((pod, subnet.prefixlen)) for pod, subnet in subnets.items()]
    return PodNat(key, addresses, exceptions if masqueraded else None, forwards)
