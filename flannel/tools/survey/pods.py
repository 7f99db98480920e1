"""A Linux node's live pods, each with its veth pair and its network namespace."""

import glob
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from cni import runtime_cache
from cni.attach.linux_pod import Names
from cni.config import Address
from cni.endpoint import LinuxLink
from cni.plugin_types import WINDOWS_TYPES
from cni.result import parse_routes
from flannel.errors import FlannelError
from flannel.tools.survey.addresses import Addresses, Reservation, record_of
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from vxlan import links, netns, veths
from vxlan.links import Link
from vxlan.netlink import Message, Socket, as_u32, attributes, u32_attribute

_GETNSID, _NETNSA_NSID, _NETNSA_FD = 90, 1, 3
_NAMESPACES = ("/run/netns/*", "/run/docker/netns/*", "/proc/[0-9]*/ns/net")


class Pod(NamedTuple):
    """A pod of both families is listed once for each."""

    name: str
    address: Address
    bridge: str  # Empty if its plugin uses none.
    has_default_route: bool  # Its config asked for one.
    veth: Link | None  # The node's end.
    inner: Link | None  # The pod's end.
    namespace: str  # Its path. Empty if it cannot be found from here.

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @contextmanager
    def entered(self) -> Iterator[None]:
        if not self.namespace:
            raise FlannelError("pods' network namespaces cannot be opened from here")
        with netns.opened(self.namespace) as namespace, netns.entered(namespace):
            yield


@lru_cache(maxsize=1)
def of(node: NodeSurvey) -> list[Pod]:
    """The pods with an address in the cluster's network."""
    live = [
        each
        for each in Addresses(node).listed()
        if each.state == "live" and any(each.address in c.network for c in node.configs)
    ]
    with Socket() as socket:
        pairs = {link.name: link for link in links.veths(socket)}
        behind = {a: v for v in pairs.values() for a in veths.addresses_behind(socket, v)}
        cached = {name: runtime_cache.attachments(name) for name in {r.network for r in live}}
        known = [
            cached[r.network].get(r.owner.container_id) or runtime_cache.Attachment() for r in live
        ]
        ends = []
        for each, attachment in zip(live, known, strict=True):
            names = (Names(each.network, each.owner).veth, *attachment.host_links)
            ends.append(next((pairs[n] for n in names if n in pairs), behind.get(each.address)))
        hints = [path for attachment in known for path in attachment.namespaces]
        paths = _namespace_paths(socket, {end.peer_namespace for end in ends if end}, hints)
        return [
            Pod(
                each.pod or each.owner.container_id[:20],
                each.address,
                *_as_configured(node, each),
                end,
                end and links.peer_of(socket, end),
                paths.get(end.peer_namespace, "") if end else "",
            )
            for each, end in zip(live, ends, strict=True)
        ]


def in_family(node: NodeSurvey, version: int) -> list[Pod]:
    return [pod for pod in of(node) if pod.address.version == version]


def bridge_name(node: NodeSurvey) -> str:
    """The bridge that new pods join."""
    return (node.plugin["delegate"] or node.plugin)["bridge"].text(LinuxLink().bridge)


def _as_configured(node: NodeSurvey, pod: Reservation) -> tuple[str, bool]:
    """The pod's bridge, and whether it was given a default route."""
    record = record_of(node, pod.network, pod.owner)
    if not record:
        is_ours = if_known(lambda: node.conflist["name"].text()) == pod.network
        return bridge_name(node) if is_ours else "", False
    routes = [route.destination for route in parse_routes(record["ipam"]["routes"])]
    has_default = record["isDefaultGateway"].flag() or any(
        pod.address in each and not each.prefixlen for each in routes
    )
    is_bridged = record["type"].value in ("bridge", *WINDOWS_TYPES)
    return record["bridge"].text(LinuxLink().bridge) if is_bridged else "", has_default


def _namespace_paths(
    socket: Socket, wanted: set[int | None], hints: list[str]
) -> dict[int | None, str]:
    """By the ID that this namespace has for each. A veth names its other end's only by that."""
    found: dict[int | None, str] = {}
    for path in chain(hints, chain.from_iterable(map(glob.iglob, _NAMESPACES))):
        if wanted <= found.keys():
            break
        with suppress(OSError), netns.opened(path) as namespace:
            body = struct.pack("=I", 0) + u32_attribute(_NETNSA_FD, namespace)
            reply = socket.get(Message(_GETNSID, 0, body, "identify", subject=path))
            found.setdefault(as_u32(attributes(reply or b"", 4).get(_NETNSA_NSID)), path)
    return found
