"""The node's VXLAN device."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from socket import AF_INET
from typing import Any, NamedTuple

from pyroute2 import IPRoute, NetlinkError

from vxlan import sysctl

_IFF_UP = 1


class Vtep(NamedTuple):
    name: str
    vni: int
    port: int  # Zero leaves it to the kernel, whose default is 8472.
    parent: int
    local: IPv4Address
    mtu: int
    address: IPv4Address


class Device(NamedTuple):
    ifindex: int
    mac: bytes


def ensure(vtep: Vtep, mac: bytes | None, *, force_mac: bool) -> Device:
    """Create, adopt or repair the device; a right one gets no write.

    A new device gets `mac`. One that exists keeps its own unless `force_mac` is set.
    """
    with _netlink(f"set up {vtep.name}") as ip:
        link = _find(ip, vtep.name)
        if link is not None and not _matches(link, vtep):
            mac = mac if force_mac else _mac_of(link)
            ip.link("del", index=link["index"])
            link = None
        if link is None:
            # Always explicit: systemd-udevd replaces a MAC that the kernel made up.
            link = _create(ip, vtep, mac or b"\x02" + os.urandom(5))
        ifindex = link["index"]
        if mac is None or not force_mac:
            mac = _mac_of(link)
        if mac != _mac_of(link):
            ip.link("set", index=ifindex, address=mac.hex(":"))
        if link.get("mtu") != vtep.mtu:
            ip.link("set", index=ifindex, mtu=vtep.mtu)
        _ensure_address(ip, ifindex, vtep.address)
        if not link["flags"] & _IFF_UP:
            ip.link("set", index=ifindex, state="up")
        return Device(ifindex, mac)


@contextmanager
def _netlink(purpose: str) -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as ip:
            yield ip
    except NetlinkError as error:
        raise OSError(error.code, f"cannot {purpose}: {error.args[-1]}") from error


def _find(ip: Any, name: str) -> Any:
    try:
        return ip.link("get", ifname=name)[0]
    except NetlinkError as error:
        if error.code != errno.ENODEV:
            raise
        return None


def _mac_of(link: Any) -> bytes:
    return bytes.fromhex(link.get("address").replace(":", ""))


def _settings(vtep: Vtep) -> dict[str, Any]:
    return {
        "vxlan_id": vtep.vni,
        "vxlan_port": vtep.port or _kernel_port(),
        "vxlan_link": vtep.parent,
        "vxlan_local": str(vtep.local),
        "vxlan_learning": 0,
    }


def _kernel_port() -> int:
    with suppress(OSError), open("/sys/module/vxlan/parameters/udp_port") as parameter:
        return int(parameter.read())
    return 8472  # The module is not loaded yet.


def _matches(link: Any, vtep: Vtep) -> bool:
    if link.get(("linkinfo", "kind")) != "vxlan":
        raise OSError(errno.EEXIST, f"link {vtep.name} exists and is not a VXLAN device")
    held = link.get(("linkinfo", "data"))
    return all(held.get(key) == value for key, value in _settings(vtep).items())


def _create(ip: Any, vtep: Vtep, mac: bytes) -> Any:
    ip.link(
        "add", ifname=vtep.name, kind="vxlan", address=mac.hex(":"), mtu=vtep.mtu, **_settings(vtep)
    )
    sysctl.ignore_router_advertisements(vtep.name)
    return ip.link("get", ifname=vtep.name)[0]


def _ensure_address(ip: Any, ifindex: int, address: IPv4Address) -> None:
    rows = ip.get_addr(family=AF_INET, index=ifindex)
    held = {(row.get("local"), row["prefixlen"]) for row in rows}
    wanted = (str(address), 32)
    # Add first: a link that loses its last address loses its routes too.
    if wanted not in held:
        ip.addr("add", index=ifindex, address=wanted[0], prefixlen=wanted[1])
    for stale, prefix_length in held - {wanted}:
        ip.addr("del", index=ifindex, address=stale, prefixlen=prefix_length)
