"""Other VXLAN devices that keep the kernel from making or starting ours."""

from collections.abc import Iterator

from pyroute2 import IPRoute

REMEDY = "delete it if an earlier CNI left it, or choose another VNI or Port"


def of(name: str, vni: int, port: int, version: int) -> Iterator[str]:
    """A sentence for each. Devices share a port only if they differ in VNI and agree in kind."""
    with IPRoute(groups=0) as ip:
        listed = [link for link in ip.get_links() if link.get(("linkinfo", "kind")) == "vxlan"]
    for link in listed:
        other, held = link.get("ifname"), link.get(("linkinfo", "data"))
        if other == name or held.get("vxlan_port") != port:
            continue
        its_version = 6 if held.get("vxlan_local6") or held.get("vxlan_group6") else 4
        if held.get("vxlan_collect_metadata"):
            yield f"the VXLAN device {other} takes every VNI on UDP port {port}"
        elif held.get("vxlan_id") == vni and its_version == version:
            yield f"the VXLAN device {other} has our VNI {vni} and port {port}"
