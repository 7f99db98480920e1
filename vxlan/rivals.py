"""Other VXLAN devices that keep the kernel from making or starting ours."""

from collections.abc import Iterator

from vxlan import links, vxlan_links
from vxlan.netlink import Socket

REMEDY = "delete it if an earlier CNI left it, or choose another VNI or Port"


def of(name: str, vni: int, port: int, version: int) -> Iterator[str]:
    """A sentence for each. Devices share a port only if they differ in VNI and agree in kind."""
    with Socket() as socket:
        others = (
            link for link in links.every(socket) if link.kind == "vxlan" and link.name != name
        )
        listed = {link.name: vxlan_links.settings(socket, link) for link in others}
    for other, held in listed.items():
        if held is None or held.port != port:
            continue
        address = held.local or held.remote
        if held.takes_every_vni:
            yield f"the VXLAN device {other} takes every VNI on UDP port {port}"
        elif held.vni == vni and (address.version if address else 4) == version:
            yield f"the VXLAN device {other} has our VNI {vni} and port {port}"
