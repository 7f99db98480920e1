"""Finding a pod's namespace, veth pair and rules on Linux."""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache

from cni import files
from cni.errors import CniError, Code
from cni.request import Owner, Request
from vxlan import links, netns, veths
from vxlan.links import Address, Link
from vxlan.netlink import Socket

_GENERATED_NAME = r"veth([0-9a-f]{8}|[0-9a-f]{11})"  # By Go's plugins, or by ours.


class Names:
    """Derived from the attachment's identity, so that DEL needs no record and no namespace."""

    def __init__(self, network: str, owner: Owner) -> None:
        self.mark = f"net{_digest(network)}"  # The veth's alias, by which GC knows its network.
        self.key = f"{self.mark}-{_digest(network, *owner)}"  # Names its chains and its record.
        self.veth = veth_of(self.key)


def veth_of(key: str) -> str:
    return f"veth{key.rpartition('-')[2]}"


class Liveness:
    """Whether pods that our plugins added still live.

    A pod's veth is made before its rules, and is deleted with its network namespace.
    """

    def __init__(self, socket: Socket) -> None:
        self._socket, self._link_names = socket, veths.link_names()

    def is_live(self, key: str, addresses: Callable[[], Iterable[Address]]) -> bool:
        """`addresses` is called only if the pod's veth may have been renamed."""
        if veth_of(key) in self._link_names or links.find(self._socket, veth_of(key)):
            return True
        return bool(self._behind_renamed) and not self._behind_renamed.isdisjoint(addresses())

    @cached_property
    def _behind_renamed(self) -> set[Address]:
        every = links.veths(self._socket)
        renamed = (link for link in every if not re.fullmatch(_GENERATED_NAME, link.name))
        return {each for link in renamed for each in veths.addresses_behind(self._socket, link)}


@contextmanager
def pod_namespace(request: Request) -> Iterator[tuple[int, Socket]]:
    """The namespace's descriptor, and a socket inside it."""
    path = request.netns
    with ExitStack() as stack:
        try:
            namespace = stack.enter_context(netns.opened(request.netns_path))
            if netns.is_current(namespace) and not request.allows_nodes_netns:
                raise CniError(Code.INVALID_ENVIRONMENT, f"CNI_NETNS {path} is the node's own")
            with netns.entered(namespace):
                socket = stack.enter_context(Socket())
        except OSError as error:
            if error.errno in files.SHORTAGES:  # DEL must not take the namespace for gone.
                raise
            reason = "not a network namespace" if error.errno == errno.EINVAL else error.strerror
            raise CniError(Code.INVALID_ENVIRONMENT, f"CNI_NETNS {path}: {reason}") from error
        yield namespace, socket


def other_end(host: Socket, inner: Link | None) -> Link | None:
    if inner is None or inner.kind != "veth":
        return None
    outer = links.find(host, inner.peer)
    return outer if outer and outer.peer == inner.ifindex else None


@lru_cache(maxsize=1024)  # Each ADD names every other pod.
def _digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode("/".join(parts))).hexdigest()[:11]
