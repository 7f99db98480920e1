"""What carries a node's pod traffic now. It outlasts the daemon that made it."""

import re
from ipaddress import ip_address
from typing import Any, NamedTuple

import hns
from cni.config import Address
from cni.subnet_env import SubnetEnv
from flannel.backends.underlay import Host
from flannel.model import netconf
from vxlan import links, routes
from vxlan.netlink import Socket

_VXLAN_OVERHEAD = 50
_OTHER_BACKENDS = {
    "flannel-wg": "wireguard",
    "flannel-wg-v6": "wireguard",
    "flannel.ipip": "ipip",
    "flannel0": "udp",
}


class Datapath(NamedTuple):
    source: str
    backend: dict[str, Any]  # As in net-conf.json.
    interface: str = ""
    address: Address | None = None
    has_peers: bool = False


def on_linux(lease: SubnetEnv | None) -> list[Datapath]:
    """More than one after a change of VNI, which leaves the old device."""
    with Socket() as socket:
        every = links.every(socket)
        direct = _link_of_direct_routes(socket, every, lease) if lease else None
        uplink = direct or links.find(socket, routes.default_ifindex(socket, 4) or "lo")
        tunnels = [
            _tunnel(socket, link, has_direct_routes=bool(direct))
            for link in every
            if link.kind == "vxlan" and re.fullmatch(r"flannel(-v6)?\.\d+", link.name)
        ]
    # Each family has a device, and IPv4's stands for both.
    tunnels.sort(key=lambda each: "-v6" not in each.source)
    found = list({each.backend["VNI"]: each for each in tunnels}.values())
    for link in every:
        if link.name in _OTHER_BACKENDS:
            found.append(Datapath(f"the device {link.name}", {"Type": _OTHER_BACKENDS[link.name]}))
    # Only without a tunnel do pods have the whole of the link's MTU.
    has_no_overhead = lease and uplink and lease.mtu == uplink.mtu
    if direct and (has_no_overhead or not found):
        return [Datapath(f"the routes on {direct.name}", {"Type": "host-gw"}, direct.name)]
    if has_no_overhead and not found:
        return [Datapath("the MTU in subnet.env", {"Type": "host-gw"})]
    return found


def on_windows(client: hns.Client, host: Host, lease: SubnetEnv | None) -> list[Datapath]:
    found = []
    for network in client.networks():
        kind = netconf.type_of_hns_network(network.type)
        if lease:
            subnets = [each for each in network.subnets if each.prefix in lease.subnets]
        else:
            has_usual_name = re.fullmatch(r"flannel\.\d+|cbr0|vxlan0", network.name)
            subnets = network.subnets if has_usual_name else []
        if not (kind and subnets):
            continue
        keys = {"Type": kind.backend, **kind.keys_of_hns_network(network.name, subnets[0].vni)}
        address = network.provider_address
        name = next((each.name for each in host.adapters() if address in each.addresses), "")
        found.append(Datapath(f"the HNS network {network.name}", keys, name, address))
    return found


def _link_of_direct_routes(
    socket: Socket, every: list[links.Link], lease: SubnetEnv
) -> links.Link | None:
    """Where other nodes' subnets are reached with no tunnel."""
    network, subnet = lease.networks[0], lease.subnets[0]
    for link in every:
        if link.master or link.name.startswith("flannel"):  # A node has hundreds of veths.
            continue
        held = routes.routes(socket, network.version, link.ifindex)
        routers = {route.gateway for route in held if not route.leads_into(network)}
        for route, protocol in held.items():
            is_flannels = route.is_plain() and protocol in (
                routes.OUR_PROTOCOL,
                routes.BOOT_PROTOCOL,
            )
            is_subnet = route.prefix_length == subnet.prefixlen and route.leads_into(network)
            if is_flannels and is_subnet and route.gateway not in (b"", *routers):
                return link
    return None


def _tunnel(socket: Socket, link: links.Link, *, has_direct_routes: bool) -> Datapath:
    from pyroute2 import IPRoute

    with IPRoute(groups=0) as ip:
        held = ip.link("get", index=link.ifindex)[0].get(("linkinfo", "data"))
    parent = links.find(socket, held.get("vxlan_link")) if held.get("vxlan_link") else None
    keys = {"Type": "vxlan", "VNI": held.get("vxlan_id"), "Port": held.get("vxlan_port")}
    switches = {
        "GBP": any(name == "IFLA_VXLAN_GBP" for name, _ in held["attrs"]),
        "Learning": held.get("vxlan_learning"),
        "DirectRouting": has_direct_routes,
    }
    keys |= {name: True for name, is_on in switches.items() if is_on}
    version = 6 if "-v6" in link.name else 4
    if version == 4 and parent and link.mtu + _VXLAN_OVERHEAD < parent.mtu:
        keys["MTU"] = link.mtu + _VXLAN_OVERHEAD
    local = held.get("vxlan_local")
    return Datapath(
        f"the device {link.name}",
        keys,
        parent.name if parent else "",
        ip_address(local) if local else None,
        has_peers=bool(routes.routes(socket, version, link.ifindex)),
    )
