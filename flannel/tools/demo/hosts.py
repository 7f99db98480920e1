"""The demo's machines: network namespaces on one bridge."""

import ctypes
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple

import pyroute2.netns
from pyroute2 import IPRoute

from flannel.tools.demo import COVERED
from vxlan import netns

_LAN = "lan"


class Host(NamedTuple):
    """A node, a pod or the outside host."""

    name: str
    address: IPv4Address

    @contextmanager
    def entered(self) -> Iterator[None]:
        with netns.opened(namespace_path(self.name)) as namespace, netns.entered(namespace):
            yield

    def socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def start(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        with self.entered():
            return subprocess.Popen(command, **options)

    def add_route(self, destination: IPv4Network, gateway: IPv4Address) -> None:
        with self.entered(), IPRoute() as ip:
            ip.route("add", dst=str(destination), gateway=str(gateway))


def namespace_path(name: str) -> str:
    return f"/run/netns/{name}"


def create_lan() -> None:
    """Also covers the state directories, so that the demo's files stay out of the machine's."""
    for path in COVERED:
        if ctypes.CDLL(None, use_errno=True).mount(
            b"demo", path.encode(), b"tmpfs", 0, b"mode=755"
        ):
            code = ctypes.get_errno()
            raise OSError(code, f"cannot mount {path}: {os.strerror(code)}")
    with IPRoute() as ip:
        ip.link("add", ifname=_LAN, kind="bridge", state="up")


def create_namespace(name: str) -> str:
    pyroute2.netns.create(namespace_path(name))
    return namespace_path(name)


def create_on_lan(name: str, address: IPv4Address) -> Host:
    host = Host(name, address)
    with netns.opened(create_namespace(name)) as namespace, IPRoute() as ip:
        ip.link("add", ifname=name, kind="veth", peer={"ifname": "eth0", "net_ns_fd": namespace})
        (lan,), (port,) = ip.link_lookup(ifname=_LAN), ip.link_lookup(ifname=name)
        ip.link("set", index=port, master=lan, state="up")
    with host.entered(), IPRoute() as ip:
        (eth0,) = ip.link_lookup(ifname="eth0")
        ip.addr("add", index=eth0, address=str(address), prefixlen=24)
        for index in (*ip.link_lookup(ifname="lo"), eth0):
            ip.link("set", index=index, state="up")
    return host
