"""The node's VXLAN device."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_interface
from typing import Any, NamedTuple

from pyroute2 import IPRoute, NetlinkError

from vxlan import links, sysctl
from vxlan.links import Address, Link
from vxlan.netlink import Socket


class Vtep(NamedTuple):
    name: str
    vni: int
    port: int  # Zero leaves it to the kernel, whose default is 8472.
    parent: int
    local: Address
    mtu: int
    address: Address
    gbp: bool = False
    learning: bool = False
    other_local: Address | None = None  # Will do on a device that exists. Go's uses the public IP.


class Device(NamedTuple):
    ifindex: int
    mac: bytes
    changes: list[str]


def ensure(vtep: Vtep, mac: bytes | None, *, force_mac: bool) -> Device:
    """Create, adopt or repair the device; a right one gets no write.

    A new device gets `mac`. One that exists keeps its own unless `force_mac` is set.
    """
    changes = []
    with _netlink(f"set up {vtep.name}") as ip, Socket() as socket:
        found = _find(ip, vtep.name)
        if found is not None and not _matches(found, vtep):
            mac = mac if force_mac else _as_bytes(found.get("address"))
            ip.link("del", index=found["index"])
            changes.append("deleted, as its settings differed")
        if found is None or changes:
            # Always explicit: systemd-udevd replaces a MAC that the kernel made up.
            _create(ip, vtep, mac or b"\x02" + os.urandom(5))
            changes.append("created")
        link = links.get(socket, vtep.name)
        if mac is None or not force_mac:
            mac = _as_bytes(link.mac)
        if mac != _as_bytes(link.mac):
            ip.link("set", index=link.ifindex, address=mac.hex(":"))
            changes.append(f"given the MAC {mac.hex(':')}")
        if link.mtu != vtep.mtu:
            ip.link("set", index=link.ifindex, mtu=vtep.mtu)
            changes.append(f"given the MTU {vtep.mtu}")
        if _ensure_address(socket, link, vtep.address):
            changes.append(f"given the address {vtep.address}")
        if not link.is_up:  # Up comes last, so that the next call finishes an interrupted one.
            sysctl.ignore_router_advertisements(vtep.name)
            socket.write(links.set_up(link))
            changes.append("brought up")
    return Device(link.ifindex, mac, changes)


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


def _as_bytes(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def _settings(vtep: Vtep) -> dict[str, Any]:
    return {
        "vxlan_id": vtep.vni,
        "vxlan_port": vtep.port or _kernel_port(),
        "vxlan_link": vtep.parent,
        "vxlan_local" if vtep.local.version == 4 else "vxlan_local6": str(vtep.local),
        "vxlan_learning": int(vtep.learning),
    }


def _kernel_port() -> int:
    with suppress(OSError), open("/sys/module/vxlan/parameters/udp_port") as parameter:
        return int(parameter.read())
    return 8472  # The module is not loaded yet.


def _matches(link: Any, vtep: Vtep) -> bool:
    if link.get(("linkinfo", "kind")) != "vxlan":
        raise OSError(errno.EEXIST, f"link {vtep.name} exists and is not a VXLAN device")
    held = link.get(("linkinfo", "data"))
    has_gbp = any(name == "IFLA_VXLAN_GBP" for name, _ in held["attrs"])
    return has_gbp == vtep.gbp and any(
        all(held.get(key) == value for key, value in _settings(vtep._replace(local=local)).items())
        for local in (vtep.local, vtep.other_local or vtep.local)
    )


def _create(ip: Any, vtep: Vtep, mac: bytes) -> None:
    settings = _settings(vtep) | ({"vxlan_gbp": True} if vtep.gbp else {})
    ip.link("add", ifname=vtep.name, kind="vxlan", address=mac.hex(":"), mtu=vtep.mtu, **settings)


def _ensure_address(socket: Socket, link: Link, address: Address) -> bool:
    wanted = ip_interface(address)
    held = [each for each in links.addresses(socket, link) if each.version == address.version]
    if held == [wanted]:
        return False
    if address.version == 6:
        sysctl.enable_ipv6(link.name)
    # Add first: a link that loses its last address loses its routes too.
    stale = (links.delete_address(link, each) for each in held if each != wanted)
    socket.write(links.add_address(link, wanted), *stale)
    return True
