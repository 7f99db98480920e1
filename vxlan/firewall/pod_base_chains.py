"""Pods that an earlier version attached, each with base chains named `<key>-<hook>`.

Those chains are the only record of what such a pod asked for, so they are read back.
"""

import re
from collections.abc import Collection, Iterable
from ipaddress import ip_address, ip_interface, ip_network

from vxlan.firewall.nftables import Table
from vxlan.firewall.pod_nat import PROTOCOLS, PodNat
from vxlan.links import Prefix
from vxlan.port_mapping import PortMapping

_NAME = r"(net[0-9a-f]{11}-[0-9a-f]{11})-(?:prerouting|output|postrouting)"
_FORWARD = (
    r"(?:ip6? daddr (?P<host>\S+) )?(?:meta l4proto (?P<number>\d+) th|(?P<name>tcp|udp|sctp)) "
    r"dport (?P<port>\d+) dnat (?:ip6? )?to \[?(?P<pod>[0-9a-f.:]+?)\]?:(?P<pod_port>\d+)$"
)
_HAIRPIN = r"saddr (\S+) ip6? daddr (\S+) .*proto-dst"
_STAY_LOCAL = r"saddr (\S+) ip6? daddr \{ (.*) \}"
_EXCEPTION = r"daddr (\S+) snat"
_NUMBERS = {name: number for number, name in PROTOCOLS.items()}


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
