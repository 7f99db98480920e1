"""Keeps the pods' bridge up, with its gateway address. The first pod's ADD makes the bridge."""

import logging
import os
from contextlib import suppress
from ipaddress import ip_interface

from cni import files, saved_config
from cni.config import Address, InterfaceAddress, Prefix
from cni.errors import CniError
from vxlan import bridge, links, veths
from vxlan.links import Link
from vxlan.netlink import Socket

log = logging.getLogger(__name__)


class PodBridge:
    """One family's gateway. The bridge is known by its address or its pods, whatever its name."""

    def __init__(self) -> None:
        self.ifindex = 0
        self._gateway: InterfaceAddress | None = None  # As last seen on that bridge.

    def ensure(self, subnet: Prefix) -> int:
        """Returns the number of writes."""
        with Socket() as socket:
            link, gateway, is_held = self._find(socket, subnet)
            self.ifindex, self._gateway = link.ifindex if link else 0, gateway
            if link is None or gateway is None or (is_held and link.is_up):
                return 0
            log.info("repairing %s, the pods' gateway %s", link.name, gateway)
            socket.write(links.set_up(link))
            wanted = bridge.Gateways([gateway], [], replace_earlier=False)
            bridge.serve_as_gateway(socket, link, wanted)
            return 1

    def _find(
        self, socket: Socket, subnet: Prefix
    ) -> tuple[Link | None, InterfaceAddress | None, bool]:
        """The bridge, its gateway address, and whether it has that address now."""
        for entry in links.address_entries(socket):
            if entry.prefix_length == subnet.prefixlen and entry.address.network == subnet:
                link = links.find(socket, entry.ifindex)
                return link if link and link.kind == "bridge" else None, entry.address, True
        known = links.find(socket, self.ifindex) if self.ifindex else None
        if known and self._gateway and self._gateway.network == subnet:
            return known, self._gateway, False
        # It was lost while no daemon ran. On a bridge that has a NIC, the gateway may be a router.
        every = links.every(socket)
        shared = {port.master for port in every if port.kind != "veth"}
        bridges = {b.ifindex: b for b in every if b.kind == "bridge" and b.ifindex not in shared}
        for port in every:
            if port.master in bridges:
                behind = veths.addresses_behind(socket, port)
                if any(address in subnet for address in behind):
                    gateway = _saved_gateway(subnet) or subnet[1]
                    if gateway not in veths.addresses_in_use():
                        return (
                            bridges[port.master],
                            ip_interface((gateway, subnet.prefixlen)),
                            False,
                        )
                    break
        return None, None, False


def _saved_gateway(subnet: Prefix) -> Address | None:
    """The gateway that the conflist gave this subnet's pods, if it named one."""
    directory = saved_config.DEFAULT_DIRECTORY
    for name in files.names_in(directory):
        with suppress(OSError, CniError):
            ipam = saved_config.load_record(os.path.join(directory, name))["ipam"]
            for each in (ipam, *(r for family in ipam["ranges"].items() for r in family.items())):
                if each["gateway"] and each["gateway"].address() in subnet:
                    return each["gateway"].address()
    return None
