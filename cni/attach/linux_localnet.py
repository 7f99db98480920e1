"""The bridges' route_localnet, which lets clients on localhost reach host ports."""

from contextlib import suppress

from cni.attach.linux_records import Records
from vxlan import sysctl
from vxlan.firewall import portmap


def open_on(bridge: str, records: Records) -> None:
    """Call it once the loopback guard is written."""
    if not sysctl.routes_localnet(bridge):
        records.note_localnet(bridge)
        sysctl.set_route_localnet(bridge, is_on=True)


def close(records: Records) -> None:
    """Undo `open_on`, unless portmap's host ports have come to rely on it."""
    bridges = records.localnet_links()
    if not bridges or portmap.has_ipv4_host_ports():
        return
    for bridge in bridges:
        with suppress(FileNotFoundError):
            sysctl.set_route_localnet(bridge, is_on=False)
        records.forget_localnet(bridge)
