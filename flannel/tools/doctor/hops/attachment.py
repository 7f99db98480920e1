"""From inside each pod to its gateway: the pod's own settings, its veth and the bridge."""

from collections.abc import Iterator
from typing import Any

from pyroute2 import IPRoute

from cni.config import Address, Prefix
from flannel.clients import echo
from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem
from flannel.tools.doctor.hops.ends import OUTSIDE, attached, gateway, together
from flannel.tools.findings import Verdict
from flannel.tools.survey import pods
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.pods import Pod
from vxlan import links, lookups
from vxlan.links import Link
from vxlan.netlink import Socket

_NEW_POD = "delete the pod, so that it is made again"
_PORT_STATES = {0: "disabled", 1: "listening", 2: "learning", 4: "blocking"}


def bridges(node: NodeSurvey) -> Iterator[Problem]:
    with Socket() as socket:
        yield from together(
            (pod, problem)
            for config in node.configs
            for pod in attached(node, config)
            if (problem := _bridge(socket, pod, node.subnet(config)))
        )


def veths(node: NodeSurvey) -> Iterator[Problem]:
    with Socket() as socket, IPRoute(groups=0) as ip:
        ports = {each["index"]: each.get(("linkinfo", "slave_data")) for each in ip.get_links()}
        yield from together(
            (pod, problem)
            for config in node.configs
            for pod in attached(node, config)
            if (problem := _veth(socket, pod, ports))
        )


def insides(node: NodeSurvey) -> Iterator[Problem]:
    found = []
    with Socket() as socket:
        for config in node.configs:
            known = lookups.neighbours(socket, config.network.version)
            for pod in attached(node, config):
                bridge = links.get(socket, pod.bridge)
                entry = known.get((bridge.ifindex, pod.address))
                if problem := _inside(node, config, pod, bridge, entry):
                    found.append((pod, problem))
    return together(found)


def clashes(node: NodeSurvey) -> Iterator[Problem]:
    """Other networks of this host that overlap its pods' subnet."""
    ours = {pods.bridge_name(node), *(pod.bridge for pod in pods.of(node))}
    ours |= {config.name for config in node.configs}
    with Socket() as socket:
        names = {link.ifindex: link.name for link in links.every(socket)}
        for config in node.configs:
            subnet, remedy = node.subnet(config), "give that network or the pods another range"
            for each in lookups.every_route(socket, subnet.version):
                name = names.get(each.ifindex, "")
                is_default = not each.route.prefix_length
                if is_default and each.gateway and each.gateway in subnet and name not in ours:
                    cause = f"the pods' subnet {subnet} holds this host's gateway {each.gateway}"
                    yield Problem("fail", f"{cause}, on {name}", remedy)
            for entry in links.address_entries(socket):
                name, address = names.get(entry.ifindex, ""), entry.address
                # A ptp pod's veth has the gateway's address.
                if name in ours or name.startswith("veth") or not address.network.overlaps(subnet):
                    continue
                # A wider LAN loses only the hosts in this subnet, and a lone address only its pod.
                is_sure = (
                    config.network.prefixlen <= address.network.prefixlen < address.max_prefixlen
                )
                is_sure |= any(pod.address == address.ip for pod in pods.of(node))
                cause = f"{name} has {address}, which overlaps the pods' subnet {subnet}"
                yield Problem("fail" if is_sure else "warn", cause, remedy)


def _bridge(socket: Socket, pod: Pod, subnet: Prefix) -> Problem | None:
    name, remedy = pod.bridge, "start flanneld, which repairs the bridge"
    if pod.address not in subnet:
        cause = f"this node's subnet is now {subnet}, which cuts off {{}}"
        return Problem("fail", cause, _NEW_POD)
    if not (bridge := links.find(socket, name)):
        return Problem("fail", f"the bridge {name} is missing, which cuts off {{}}", _NEW_POD)
    if not bridge.is_up:
        return Problem("fail", f"the bridge {name} is down, which cuts off {{}}", remedy)
    if not any(pod.address in each.network for each in links.addresses(socket, bridge)):
        cause = f"the bridge {name} has no address in {subnet}, so there is no gateway for {{}}"
        return Problem("fail", cause, remedy)
    return None


def _veth(socket: Socket, pod: Pod, ports: dict[int, Any]) -> Problem | None:
    if not (veth := pod.veth) or not pod.inner:
        return Problem("fail", "the veth of {} is gone", _NEW_POD)
    master, port = veth.master and links.find(socket, veth.master), ports.get(veth.ifindex)
    if not master or master.name != pod.bridge:
        state = f"is on {master.name}, and not on" if master else "is detached from"
        remedy = f"run `ip link set VETH master {pod.bridge}`, or {_NEW_POD}"
        return Problem("fail", f"the veth of {{}} {state} {pod.bridge}", remedy)
    if not veth.is_up:
        return Problem("fail", "the veth of {} is down", f"run `ip link set {veth.name} up`")
    if not pod.inner.is_up:
        return Problem("fail", f"{pod.inner.name} is down inside {{}}", _NEW_POD)
    if veth.mtu < pod.inner.mtu:
        cause = f"the veth of {{}} has the MTU {veth.mtu}, and the pod sends {pod.inner.mtu} bytes"
        return Problem("fail", cause, f"run `ip link set {veth.name} mtu {pod.inner.mtu}`")
    if port and (state := _PORT_STATES.get(port.get_attr("IFLA_BRPORT_STATE"), "")):
        remedy = f"turn off STP on {pod.bridge}, and run `bridge link set dev VETH state 3`"
        return Problem("fail", f"the bridge port of {{}} is {state}", remedy)
    return None


def _inside(
    node: NodeSurvey, config: NetConf, pod: Pod, bridge: Link, entry: lookups.Neighbour | None
) -> Problem | None:
    if not (inner := pod.inner):
        raise FlannelError(f"{pod} has no veth")
    if entry and entry.is_permanent and entry.mac != inner.mac:
        cause = f"a permanent neighbour entry gives {{}} the MAC {entry.mac}, not {inner.mac}"
        return Problem("fail", cause, f"run `ip neigh del {pod.address} dev {bridge.name}`")
    network, subnet = config.network, node.subnet(config)
    wanted: dict[str, Address] = {
        "its own subnet": gateway(subnet, pod.bridge),
        f"the cluster network {network}": network[2] if network[2] not in subnet else network[-2],
    }
    if pod.has_default_route:
        wanted["the outside"] = OUTSIDE[subnet.version]
    with pod.entered():
        socket = Socket()
    with socket:
        if pod.address not in links.held_addresses(socket):
            if echo.exchange([echo.Echo(pod.address, 100)], 0.6):  # As under gVisor.
                return Problem("not checked", "the network stack of {} is not the kernel's")
            return Problem("fail", f"{inner.name} has lost its address inside {{}}", _NEW_POD)
        return _routes(socket, subnet.version, wanted, inner, bridge)


def _routes(
    socket: Socket, version: int, wanted: dict[str, Address], inner: Link, bridge: Link
) -> Problem | None:
    """As the pod's own kernel tables have them."""
    known = lookups.neighbours(socket, version)
    for what, address in wanted.items():
        try:
            way = lookups.route_to(socket, address)
        except OSError:
            return Problem("fail", f"there is no route to {what} inside {{}}", _NEW_POD)
        hop = way.gateway or address
        entry = known.get((inner.ifindex, hop))
        if way.ifindex == inner.ifindex and entry and entry.mac not in ("", bridge.mac):
            cause = f"the neighbour entry for {hop} inside {{}} has the MAC {entry.mac}"
            remedy = f"run `ip neigh del {hop} dev {inner.name}` in the pod, or {_NEW_POD}"
            # One that was learned is corrected some seconds after its next use.
            verdict: Verdict = "fail" if entry.is_permanent else "warn"
            return Problem(verdict, f"{cause}, and {bridge.name} has {bridge.mac}", remedy)
    return None
