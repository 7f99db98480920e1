"""The node's VXLAN device."""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_interface
from typing import NamedTuple

from vxlan import addresses, links, rivals, sysctl, vxlan_links
from vxlan.addresses import Held
from vxlan.links import Address, Link, Prefix
from vxlan.netlink import Socket
from vxlan.vxlan_links import Settings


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
    with Socket() as socket:
        link = links.find(socket, name)
        held = link and vxlan_links.settings(socket, link)
        if link and held and held.parent and (parent := links.find(socket, held.parent)):
            return Found(parent.name, held.local, _as_bytes(link.mac))
    return None


def ensure(vtep: Vtep, mac: bytes | None, *, force_mac: bool) -> Device:
    """Create, adopt or repair the device; a right one gets no write.

    A new device gets `mac`. One that exists keeps its own unless `force_mac` is set.
    """
    changes, carried = [], []
    with _naming_rivals(vtep), Socket() as socket:
        found = links.find(socket, vtep.name)
        if found is not None and not _matches(vxlan_links.settings(socket, found), vtep):
            mac = mac if force_mac else _as_bytes(found.mac)
            held = addresses.held(socket, found)
            carried = [each for each in held if not _is_ours(each, vtep)]
            socket.write(links.delete(vtep.name))
            changes.append("deleted, as its settings differed")
        if found is None or changes:
            # Always explicit: systemd-udevd replaces a MAC that the kernel made up.
            new_mac = mac or b"\x02" + os.urandom(5)
            socket.write(vxlan_links.add(vtep.name, new_mac, vtep.mtu, _settings(vtep)))
            changes.append("created")
        link = links.get(socket, vtep.name)
        if mac is None or not force_mac:
            mac = _as_bytes(link.mac)
        if mac != _as_bytes(link.mac):
            socket.write(links.set_mac(link, mac))
            changes.append(f"given the MAC {mac.hex(':')}")
        if link.mtu != vtep.mtu:
            socket.write(links.set_mtu(link, vtep.mtu))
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
    with Socket() as socket:
        link = links.find(socket, name)
        return link is not None and not _unlike_flannels(vxlan_links.settings(socket, link), vni)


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


def _as_bytes(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def _settings(vtep: Vtep) -> Settings:
    port = vtep.port or kernel_port()
    return Settings(vtep.vni, port, vtep.parent, vtep.local, vtep.learning, vtep.gbp)


def kernel_port() -> int:
    with suppress(OSError), open("/sys/module/vxlan/parameters/udp_port") as parameter:
        return int(parameter.read())
    return 8472  # The module is not loaded yet.


def _unlike_flannels(held: Settings | None, vni: int) -> str | None:
    """What shows that neither we nor Go's flanneld made this link, though it has the name."""
    if held is None:
        return "is not a VXLAN device"
    if held.vni != vni:
        return f"has the VNI {held.vni}"
    if held.remote:
        return f"is a tunnel to {held.remote}"
    return None


def _matches(held: Settings | None, vtep: Vtep) -> bool:
    if difference := _unlike_flannels(held, vtep.vni):
        remedy = "rename or delete it, or choose another VNI"
        raise OSError(errno.EEXIST, f"link {vtep.name} exists and {difference}; {remedy}")
    wanted = _settings(vtep)
    return held in (wanted, wanted._replace(local=vtep.other_local or vtep.local))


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
