"""The kernel's own route lookup for pods' packets, in both directions, and what decided it."""

import errno
from collections.abc import Container, Iterator
from itertools import islice

from cni.config import Address
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem
from flannel.tools.doctor.hops import ends
from flannel.tools.doctor.hops.ends import OUTSIDE
from flannel.tools.findings import Verdict
from flannel.tools.survey.node import NodeSurvey
from vxlan import links, lookups
from vxlan.lookups import LOCAL, REFUSALS, UNICAST, Entry
from vxlan.netlink import Socket
from vxlan.routes import MAIN_TABLE

_MOST_NAMED = 20  # Each takes a search of every route.
_REMEDY = "remove or narrow that; `ip rule` and `ip route show table all` list it"


def check(node: NodeSurvey) -> Iterator[Problem]:
    with Socket() as socket:
        for config in node.configs:
            yield from ends.together(islice(_Lookups(node, config, socket).all(), _MOST_NAMED))


_Found = Iterator[tuple[object, Problem]]


class _Lookups:
    """One family's lookups. Each problem comes with the destination that it concerns."""

    def __init__(self, node: NodeSurvey, config: NetConf, socket: Socket) -> None:
        self._node, self._config, self._socket = node, config, socket
        self._pods, self._own = ends.attached(node, config), node.underlay(config)
        self._links = {link.ifindex: link.name for link in links.every(socket)}
        self._indexes = {name: ifindex for ifindex, name in self._links.items()}
        self._routes = lookups.every_route(socket, config.network.version)
        self._rules = lookups.added_rules(socket, config.network.version)

    def all(self) -> _Found:
        yield from self._on_the_node()
        yield from self._to_peers()
        yield from self._to_the_outside()

    def _on_the_node(self) -> _Found:
        for pod in self._pods:
            bridge = self._indexes.get(pod.bridge, 0)
            if why := self._fault(pod.address, None, 0, bridge):
                yield pod, Problem("fail", f"this node's packets to {{}} {why}", _REMEDY)
            elif why := self._fault(self._own.address, pod.address, bridge, None):
                yield pod, Problem("fail", f"packets from {{}} to this node {why}", _REMEDY)

    def _to_peers(self) -> _Found:
        listed = ends.programmed(self._node, self._config)
        ways = {e.route.prefix: e.ifindex for e in self._routes if e.route.is_plain() and e.gateway}
        # Whatever else mentions a part of the network may take a few of a peer's pods away.
        parts = [e.route.prefix for e in self._routes] + [r.destination for r in self._rules]
        subnets = {peer.subnet for peer in listed}
        narrow = [p for p in parts if p not in subnets and p[0] in self._config.network]
        for number, peer in enumerate(listed):
            assert peer.subnet is not None
            assert peer.public_ip is not None
            name, way = peer.name or peer.subnet, ways.get(peer.subnet, self._own.ifindex)
            hops = (peer.subnet[0], peer.public_ip)
            inside = [p[-1] for p in narrow if p[0] in peer.subnet and p[-1] in peer.subnet]
            for pod in self._pods[: 1 if number else None]:
                bridge = self._indexes.get(pod.bridge, 0)
                for far in (peer.subnet[2], *inside):
                    if why := self._fault(far, pod.address, bridge, way, hops):
                        yield name, Problem("fail", f"packets to pods on {{}} {why}", _REMEDY)
                    elif why := self._fault(pod.address, far, way, bridge):
                        yield name, Problem("fail", f"packets from pods on {{}} {why}", _REMEDY)
            if why := self._fault(peer.public_ip, self._own.address, 0, 0):
                yield name, Problem("fail", f"packets to the node {{}} {why}", _REMEDY)

    def _to_the_outside(self) -> _Found:
        version = self._config.network.version
        outside, router = OUTSIDE[version], ends.router(self._socket, version)
        if not any(each.route.prefix_length <= 1 for each in self._routes):
            # A site may have no way out, but kube-proxy needs the route to reach Services.
            is_needed = version == 4 and self._node.flags.kube_subnet_mgr
            verdict: Verdict = "fail" if is_needed else "warn"
            cause = f"this node has no IPv{version} default route, so pods cannot reach the outside"
            yield "", Problem(verdict, cause, "add a default route, unless the site has no way out")
            return
        for pod in self._pods:
            bridge = self._indexes.get(pod.bridge, 0)
            for far in filter(None, (outside, None if router and router.is_link_local else router)):
                if why := self._fault(far, pod.address, bridge, 0):
                    yield pod, Problem("fail", f"packets from {{}} to the outside {why}", _REMEDY)
                    continue
                way = lookups.route_to(self._socket, far, pod.address, bridge).ifindex
                if why := self._fault(pod.address, far, way, bridge):
                    yield pod, Problem("fail", f"answers from the outside to {{}} {why}", _REMEDY)

    def _fault(
        self,
        to: Address,
        source: Address | None,
        inbound: int,
        way: int | None,
        hops: Container[Address | None] = (None,),
    ) -> str:
        """What goes wrong with the packet, or nothing.

        `way` is the link that it must leave by, towards one of `hops`. Zero is any link that leads
        off the node, and None is delivery to the node itself.
        """
        try:
            found = lookups.route_to(self._socket, to, source, inbound)
        except OSError as error:
            return f"are dropped by {self._refuser(to, source, inbound, error)}"
        if way is None or found.kind != UNICAST:
            if found.kind == (LOCAL if way is None else UNICAST):
                return ""
            return f"are misrouted by {self._decider(to, source, found)}"
        name = self._links.get(found.ifindex, "")
        is_inward = name in (self._config.name, *(pod.bridge for pod in self._pods))
        is_right = found.ifindex == way and found.gateway in hops if way else not is_inward
        if is_right:
            return ""
        return f"are sent to {name} by {self._decider(to, source, found)}"

    def _decider(self, to: Address, source: Address | None, found: Entry) -> str:
        table = lookups.LOCAL_TABLE if found.kind == LOCAL else found.route.table
        covering = [e for e in self._routes if e.route.table == table and to in e.route.prefix]
        best = max(covering, key=_preference, default=found)
        return self._shown(best, to, source)

    def _refuser(self, to: Address, source: Address | None, inbound: int, error: OSError) -> str:
        rules = [rule for rule in self._rules if rule.may_match(source or to, to)]
        if rule := next((rule for rule in rules if not rule.table), None):
            return f"the routing rule `{rule.text}`"
        for table in (*(rule.table for rule in rules), MAIN_TABLE):
            covering = [e for e in self._routes if e.route.table == table and to in e.route.prefix]
            best = max(covering, key=_preference, default=None)
            if best and best.kind in REFUSALS:
                return self._shown(best, to, source)
        if source and inbound and error.errno in (errno.EXDEV, errno.EINVAL):
            back = self._fault(source, None, 0, inbound, ())
            return f"the reverse-path filter of {self._links[inbound]}, since answers {back}"
        return "the lack of a route"

    def _shown(self, entry: Entry, to: Address, source: Address | None) -> str:
        route, device = entry.route, self._links.get(entry.ifindex)
        kind = "local" if entry.kind == LOCAL else REFUSALS.get(entry.kind)
        words = [kind, str(route), device and entry.kind not in REFUSALS and f"dev {device}"]
        text = f"the route `{' '.join(word for word in words if word)}`"
        if route.table in (MAIN_TABLE, lookups.LOCAL_TABLE):
            return text
        rules = [rule for rule in self._rules if rule.table == route.table]
        rule = max(rules, key=lambda each: each.may_match(source or to, to), default=None)
        return f"{text} in table {route.table}" + (f" (rule `{rule.text}`)" if rule else "")


def _preference(entry: Entry) -> tuple[int, int]:
    return entry.route.prefix_length, -entry.route.priority
