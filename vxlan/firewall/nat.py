"""The node's masquerade and forward rules in nftables, for where they are not in iptables."""

from collections.abc import Collection
from ipaddress import collapse_addresses

from vxlan.firewall.nftables import Chain, Table
from vxlan.links import Prefix

NODE_TABLE = Table("pyflannel")

DSTNAT, SRCNAT = -100, 100  # Where kube-proxy's rules are in every mode, and all of iptables'.
IP = {4: "ip", 6: "ip6"}
MULTICAST = {4: "224.0.0.0/4", 6: "ff00::/8"}
KUBE_PROXY_MARK = 0x4000  # It masquerades what it has marked.
LEAVE_TO_KUBE_PROXY = f"meta mark & {KUBE_PROXY_MARK:#x} == {KUBE_PROXY_MARK:#x} return"


def node_chain_names(network: Prefix) -> tuple[str, str, str]:
    """The names of a network's chains. A node may run daemons for several networks."""
    suffix = str(network).replace(":", "_").replace("/", "-")
    return f"masquerade-{suffix}", f"forward-{suffix}", f"nat-exceptions-{suffix}"


def masquerading(network: Prefix, subnet: Prefix, randomises_ports: bool) -> Chain:
    ip = IP[network.version]
    action = "masquerade fully-random" if randomises_ports else "masquerade"
    rules = [
        LEAVE_TO_KUBE_PROXY,
        f"{ip} saddr {subnet} {ip} daddr {network} return",
        f"{ip} saddr {network} {ip} daddr {subnet} return",
        f"{ip} saddr {network} {ip} daddr != {MULTICAST[network.version]} {action}",
        # Local pods see their outside clients' addresses.
        f"{ip} daddr {subnet} return",
        # A remote pod's reply has to come back through this node.
        f"{ip} daddr {network} {action}",
    ]
    return Chain("postrouting", SRCNAT, rules)


def sparing(network: Prefix, subnet: Prefix, exceptions: Collection[Prefix]) -> Chain:
    """Keep pods' source addresses towards these ranges, whoever would masquerade them.

    An accept would not stop a masquerade in another chain; an earlier NAT decision does.
    """
    ip = IP[network.version]
    spared = ", ".join(map(str, collapse_addresses(exceptions)))  # type: ignore[type-var]
    rules = [
        LEAVE_TO_KUBE_PROXY,
        f"{ip} daddr {subnet} return",  # A pod that calls a host port needs portmap's masquerade.
        f"{ip} saddr {network} {ip} daddr {{ {spared} }} snat {ip} to {ip} saddr",
    ]
    return Chain("postrouting", SRCNAT - 5, rules)


def forwarding(network: Prefix) -> Chain:
    rules = [f"{IP[network.version]} {end} {network} accept" for end in ("saddr", "daddr")]
    return Chain("forward", 0, rules, "filter")
