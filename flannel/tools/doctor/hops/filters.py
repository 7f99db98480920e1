"""Pods' packets walked through every firewall hook that they pass. Nothing is sent."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cni.config import Address
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem, some
from flannel.tools.doctor.hops import ends
from flannel.tools.doctor.netfilter.host import Firewall
from flannel.tools.doctor.netfilter.walk import Fate, Packet
from flannel.tools.findings import Verdict
from flannel.tools.survey import pods
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from vxlan import links, lookups
from vxlan.netlink import Socket

_WEB_AND_DNS = (("tcp", 80), ("tcp", 443), ("udp", 53))
_NODE_PORTS = (("tcp", 10250), ("tcp", 6443), *_WEB_AND_DNS)  # With kubelet's and the API server's.
_Services = tuple[tuple[str, int], ...]


class End(NamedTuple):
    address: Address
    link: str = ""  # Empty for the node itself.
    port: str = ""  # A pod's veth, which is a port of the bridge `link`.


class _Flow(NamedTuple):
    name: str
    client: End
    server: End
    services: _Services = _WEB_AND_DNS
    verdict: Verdict = "fail"
    needs_all: bool = False  # Or else a firewall may well admit only some of the services.
    has_answers: bool = True


def check(node: NodeSurvey) -> Iterator[Problem]:
    for config in node.configs:
        rules = Firewall(config.network.version)
        dropped: dict[tuple[Verdict, str, str], dict[str, None]] = {}
        for flow in _flows(node, config, rules):
            fates = {each: _fates(rules, flow, *each) for each in flow.services}
            for chain, fate in {c: f for found in fates.values() for c, f in found.items()}.items():
                lost = [f"{p.upper()} {n}" for (p, n), found in fates.items() if chain in found]
                verdict, name = flow.verdict, flow.name
                if len(lost) < len(fates):
                    verdict, name = verdict if flow.needs_all else "warn", f"{name} ({some(lost)})"
                key = (verdict if fate.drops else "not checked", chain, fate.rule)
                dropped.setdefault(key, {})[name] = None
        for (verdict, chain, rule), names in dropped.items():
            traffic = some(list(names), "; ")
            if verdict == "not checked":
                cause = f"{chain} may drop {traffic}, by a rule that we cannot follow"
                yield Problem(verdict, cause, "see what the check `packet` saw")
            else:
                yield Problem(
                    verdict, f"{chain} drops {traffic}: {rule}", "accept it in that chain"
                )


def against_pings(rules: Firewall, client: End, server: End) -> dict[str, Fate]:
    """The chains that drop a ping between these two, or may."""
    protocol = "icmp" if client.address.version == 4 else "ipv6-icmp"
    return _fates(rules, _Flow("", client, server), protocol, 0)


def against_all(rules: Firewall, client: End, server: End) -> dict[str, Fate]:
    """The chains that surely drop each of the usual connections between these two."""
    first, *rest = (_fates(rules, _Flow("", client, server), *each) for each in _WEB_AND_DNS)
    return {c: fate for c, fate in first.items() if fate.drops and all(c in each for each in rest)}


def forbids_only_pings(rules: Firewall, client: End, server: End) -> bool:
    """Whether some chain treats a ping between these two worse than a connection."""
    flow, chains = _Flow("", client, server), against_pings(rules, client, server).keys()
    return any(chains - _fates(rules, flow, *service).keys() for service in _NODE_PORTS)


def _flows(node: NodeSurvey, config: NetConf, rules: Firewall) -> Iterator[_Flow]:
    own, device, subnet = node.underlay(config), node.device(config), node.subnet(config)
    here, peer = End(own.address), next(iter(ends.programmed(node, config)), None)
    # A node that is alone has no traffic to lose, but may get a peer next door.
    to_peers: Verdict = "fail" if peer else "warn"
    host = End(peer.public_ip if peer and peer.public_ip else own.address + 1, own.name)
    far_subnet = peer.subnet if peer and peer.subnet else config.network
    is_tunnelled = device and (not peer or peer.is_tunnelled)
    far = End(far_subnet[2], config.name if is_tunnelled else own.name)
    if device:
        tunnel, port = f"VXLAN (UDP {device.port})", (("udp", device.port),)
        yield _Flow(f"{tunnel} coming in", host, here, port, to_peers, has_answers=False)
        yield _Flow(f"{tunnel} going out", here, host, port, to_peers, has_answers=False)
    live = if_known(lambda: ends.attached(node, config)) or []
    near = [End(pod.address, pod.bridge, pod.veth.name if pod.veth else "") for pod in live]
    # An enforcer's rules for a pod are meant. Two pods stand for all that no other rule names.
    near = [each for each in near if not rules.may_isolate(str(each.address), each.port)]
    chosen = [e for e in near if e in (near[0], near[-1]) or rules.names(str(e.address), e.port)]
    if not near:
        bridge = pods.bridge_name(node)
        spare = subnet[-3] if ends.gateway(subnet, bridge) == subnet[-2] else subnet[-2]
        chosen = near = [End(spare, bridge, "veth")]
    for pod in chosen:
        between = f"what is forwarded between pods in {config.network}"
        yield _Flow(between, pod, far, verdict=to_peers, needs_all=True)
        yield _Flow(between, far, pod, verdict=to_peers, needs_all=True)
        for other in [each for each in near if each != pod][:1]:
            yield _Flow("what pods on this node send to each other", pod, other, needs_all=True)
        yield _Flow("what pods send to their own node", pod, here, _NODE_PORTS)
        gateway = End(ends.gateway(subnet, pod.link))
        yield _Flow("what this node sends to its pods", gateway, pod, needs_all=True)
        for outside in _outside(config):
            yield _Flow("what pods send to the outside", pod, outside)


def _outside(config: NetConf) -> list[End]:
    address, found = ends.OUTSIDE[config.network.version], []
    with Socket() as socket, suppress(OSError):  # The check of routes names that.
        way = lookups.route_to(socket, address)
        if link := links.find(socket, way.ifindex):
            found = [End(each, link.name) for each in (address, way.gateway) if each]
    return [each for each in found if not each.address.is_link_local]


def _fates(rules: Firewall, flow: _Flow, protocol: str, port: int) -> dict[str, Fate]:
    """The chains that drop the flow's first packet or its answer, or may."""
    packets = list(_passage(flow.client, flow.server, protocol, port, "new"))
    if flow.has_answers:
        packets += _passage(flow.server, flow.client, protocol, port, "established")
    found: dict[str, Fate] = {}
    for packet in packets:
        for chain, fate in rules.fates(packet).items():
            if fate.drops or (fate.drops is None and chain not in found):
                found[chain] = fate
    return found


def _passage(sender: End, receiver: End, protocol: str, port: int, state: str) -> Iterator[Packet]:
    """One packet, as each hook sees it."""

    def at(layer: str, hooks: str, inbound: str, outbound: str) -> Iterator[Packet]:
        for hook in hooks.split():
            before, after = hook in ("ingress", "prerouting"), hook in ("postrouting", "egress")
            where = ("" if after else inbound, "" if before else outbound)
            addresses = (sender.address, receiver.address)
            yield Packet(hook, *addresses, protocol, port, *where, state, layer)

    for link in filter(None, (sender.port, sender.link)):
        yield from at("netdev", "ingress", link, "")
    if sender.port and receiver.port:
        yield from at("bridge", "prerouting forward postrouting", sender.port, receiver.port)
    elif sender.port:
        yield from at("bridge", "prerouting input", sender.port, "")
    elif receiver.port:
        yield from at("bridge", "output postrouting", "", receiver.port)
    hooks = "prerouting forward postrouting" if receiver.link else "prerouting input"
    yield from at("ip", hooks if sender.link else "output postrouting", sender.link, receiver.link)
    for link in filter(None, (receiver.link, receiver.port)):
        yield from at("netdev", "egress", "", link)
