"""The node's VXLAN device."""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_interface
from typing import Any, NamedTuple

from pyroute2 import IPRoute, NetlinkError

from vxlan import addresses, links, rivals, sysctl
from vxlan.addresses import Held
from vxlan.links import Address, Link, Prefix
from vxlan.netlink import Socket


class Vtep(NamedTuple):
    name: str
    vni: int
    port: int  # Zero leaves it to the kernel, whose default is 8472.
    parent: int
    local: Address
    mtu: int
    subnet: Prefix  # The device has its first address.
    network: Prefix
    gbp: bool = False
    learning: bool = False
    other_local: Address | None = None  # Will do on a device that exists. Go's uses the public IP.
    earlier_subnets: Collection[Prefix] = ()  # They may lie in another network.


class Device(NamedTuple):
    ifindex: int
    mac: bytes
    changes: list[str]


class Found(NamedTuple):
    """What a device that exists sends by."""

    parent: str
    local: Address | None
    mac: bytes


def find(name: str) -> Found | None:
    with _netlink(f"read {name}") as ip, Socket() as socket:
        link = _find(ip, name)
        if link is None or link.get(("linkinfo", "kind")) != "vxlan":
            return None
        held = link.get(("linkinfo", "data"))
        parent = links.find(socket, held.get("vxlan_link")) if held.get("vxlan_link") else None
    local = held.get("vxlan_local") or held.get("vxlan_local6")
    mac = _as_bytes(link.get("address"))
    return Found(parent.name, ip_address(local) if local else None, mac) if parent else None


def ensure(vtep: Vtep, mac: bytes | None, *, force_mac: bool) -> Device:
    """Create, adopt or repair the device; a right one gets no write.

    A new device gets `mac`. One that exists keeps its own unless `force_mac` is set.
    """
    changes, carried = [], []
    with _naming_rivals(vtep), _netlink(f"set up {vtep.name}") as ip, Socket() as socket:
        found = _find(ip, vtep.name)
        if found is not None and not _matches(found, vtep):
            mac = mac if force_mac else _as_bytes(found.get("address"))
            held = addresses.held(socket, links.get(socket, vtep.name))
            carried = [each for each in held if not _is_ours(each, vtep)]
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
        changes += _ensure_address(socket, link, vtep)
        socket.write(*(addresses.copy(each, link) for each in carried))
        if not link.is_up:  # Up comes last, so that the next call finishes an interrupted one.
            sysctl.ignore_router_advertisements(vtep.name)
            socket.write(links.set_up(link))
            changes.append("brought up")
    return Device(link.ifindex, mac, changes)


def is_flannels(name: str, vni: int) -> bool:
    """Whether there is a link of this name that we or Go's flanneld made."""
    with _netlink(f"read {name}") as ip:
        found = _find(ip, name)
    return found is not None and not _unlike_flannels(found, vni)


@contextmanager
def _netlink(purpose: str) -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as ip:
            yield ip
    except NetlinkError as error:
        raise OSError(error.code, f"cannot {purpose}: {error.args[-1]}") from error


@contextmanager
def _naming_rivals(vtep: Vtep) -> Iterator[None]:
    """The kernel says only "File exists" or "Address already in use"."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.EADDRINUSE):
            for rival in rivals.of(
                vtep.name, vtep.vni, vtep.port or kernel_port(), vtep.local.version
            ):
                problem = f"cannot set up {vtep.name}: {rival}; {rivals.REMEDY}"
                raise OSError(error.errno, problem) from error
        raise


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
        "vxlan_port": vtep.port or kernel_port(),
        "vxlan_link": vtep.parent,
        "vxlan_local" if vtep.local.version == 4 else "vxlan_local6": str(vtep.local),
        "vxlan_learning": int(vtep.learning),
    }


def kernel_port() -> int:
    with suppress(OSError), open("/sys/module/vxlan/parameters/udp_port") as parameter:
        return int(parameter.read())
    return 8472  # The module is not loaded yet.


def _unlike_flannels(link: Any, vni: int) -> str | None:
    """What shows that neither we nor Go's flanneld made this link, though it has the name."""
    if link.get(("linkinfo", "kind")) != "vxlan":
        return "is not a VXLAN device"
    held = link.get(("linkinfo", "data"))
    if held.get("vxlan_id") != vni:
        return f"has the VNI {held.get('vxlan_id')}"
    if remote := held.get("vxlan_group") or held.get("vxlan_group6"):
        return f"is a tunnel to {remote}"
    return None


def _matches(link: Any, vtep: Vtep) -> bool:
    if difference := _unlike_flannels(link, vtep.vni):
        remedy = "rename or delete it, or choose another VNI"
        raise OSError(errno.EEXIST, f"link {vtep.name} exists and {difference}; {remedy}")
    held = link.get(("linkinfo", "data"))
    has_gbp = any(name == "IFLA_VXLAN_GBP" for name, _ in held["attrs"])
    return has_gbp == vtep.gbp and any(
        all(held.get(key) == value for key, value in _settings(vtep._replace(local=local)).items())
        for local in (vtep.local, vtep.other_local or vtep.local)
    )


def _create(ip: Any, vtep: Vtep, mac: bytes) -> None:
    settings = _settings(vtep) | ({"vxlan_gbp": True} if vtep.gbp else {})
    ip.link("add", ifname=vtep.name, kind="vxlan", address=mac.hex(":"), mtu=vtep.mtu, **settings)


def _is_ours(entry: Held, vtep: Vtep) -> bool:
    """Whether we added it, or it is the first address of a subnet that this node may have had."""
    ip = entry.address.ip
    if entry.is_marked or any(ip == each.network_address for each in vtep.earlier_subnets):
        return True
    return ip in vtep.network and int(ip) % vtep.subnet.num_addresses == 0


def _ensure_address(socket: Socket, link: Link, vtep: Vtep) -> list[str]:
    wanted, changes = ip_interface(vtep.subnet.network_address), []
    as_source = ip_interface((wanted.ip, vtep.network.prefixlen))
    held = [each for each in addresses.held(socket, link) if each.address.version == wanted.version]
    kept = [each for each in held if each.address == (as_source if each.has_peer else wanted)]
    stale = [each for each in held if each not in kept and _is_ours(each, vtep)]
    if wanted.version == 6:  # It cannot have one address under two prefix lengths.
        addresses.remove(socket, link, stale, held)
    if all(each.has_peer for each in kept):
        if wanted.version == 6:
            sysctl.enable_ipv6(link.name)
        socket.write(addresses.add(link, wanted))
        changes.append(f"given the address {wanted.ip}")
    if wanted.version == 4:
        # The kernel sends from the link's oldest address, and peers have a route only to ours.
        oldest = next((each for each in held if each not in stale), None)
        if oldest and oldest not in kept and not any(each.has_peer for each in kept):
            socket.write(addresses.add_as_source(link, wanted.ip, vtep.network))
            changes.append(f"made to send from {wanted.ip}")
        # Last, since a link that loses its last IPv4 address loses its routes too.
        addresses.remove(socket, link, stale, held)
    return changes + [f"cleared of the old address {each.address}" for each in stale]
