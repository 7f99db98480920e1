"""The addresses between which pods' packets are followed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address

from cni.config import Address, Prefix
from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey import peers, pods
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.peers import PeerState
from flannel.tools.survey.pods import Pod
from vxlan import links, lookups
from vxlan.netlink import Socket

# They stand for the Internet in lookups, and nothing is sent to them. Addresses that are reserved
# for examples would not do, since many hosts filter those.
OUTSIDE = {4: ip_address("11.0.0.1"), 6: ip_address("2000::1")}


def attached(node: NodeSurvey, config: NetConf) -> list[Pod]:
    """The pods whose packets can be followed. Raises FlannelError if there are none."""
    found = [pod for pod in pods.in_family(node, config.network.version) if pod.bridge]
    if not found:
        raise FlannelError("this node has no pod on a bridge")
    return found


def gateway(subnet: Prefix, bridge: str) -> Address:
    """The bridge's address in the pods' subnet. A conflist may name another than the first."""
    with Socket() as socket:
        link = links.find(socket, bridge)
        held = links.addresses(socket, link) if link else []
    return next((each.ip for each in held if each.ip in subnet), subnet[1])


def programmed(node: NodeSurvey, config: NetConf) -> list[PeerState]:
    return [
        peer
        for peer in peers.of(node)
        if peer.state == "programmed" and peer.subnet
        if peer.subnet.version == config.network.version
    ]


def router(socket: Socket, version: int) -> Address | None:
    """The node's own next hop towards the outside."""
    with suppress(OSError):
        return lookups.route_to(socket, OUTSIDE[version]).gateway
    return None


def together(found: Iterable[tuple[object, Problem]]) -> Iterator[Problem]:
    """One problem for all who share it. Their names take the place of `{}` in its cause."""
    names: dict[Problem, dict[str, None]] = defaultdict(dict)
    for who, problem in found:
        names[problem][str(who)] = None
    for problem, listed in names.items():
        yield problem._replace(cause=problem.cause.replace("{}", some(list(listed))))
