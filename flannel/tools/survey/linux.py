"""What a Linux node's kernel holds."""

import subprocess
from ipaddress import ip_address
from typing import Any

from pyroute2 import IPRoute

from flannel.backends import underlay
from flannel.backends.linux import held_peers
from flannel.model.netconf import NetConf
from flannel.model.netconf.vxlan import Vxlan
from flannel.tools.survey.system import Device
from vxlan import addresses, links
from vxlan.firewall.executables import find_program
from vxlan.netlink import Socket
from vxlan.peers import Peer

_DEVICE_STEMS = {4: "flannel.", 6: "flannel-v6."}
_DUMPS = {
    "links.txt": "ip -details -statistics address",
    "routes.txt": "ip route show table all",
    "routing-rules.txt": "ip rule",
    "neighbours.txt": "ip neighbour",
    "fdb.txt": "bridge fdb",
    "nftables.txt": "nft list ruleset",
    "iptables.txt": "iptables-save",
}


class Linux:
    def __init__(self) -> None:
        self.host = underlay.this_host()

    def devices(self, version: int) -> list[Device]:
        with Socket() as socket, IPRoute(groups=0) as ip:
            return [
                _device(socket, link, ip.link("get", index=link.ifindex)[0], version)
                for link in links.every(socket)
                if link.kind == "vxlan" and link.name.startswith(_DEVICE_STEMS[version])
            ]

    def peers(self, config: NetConf) -> set[Peer]:
        return held_peers(config)

    def dump(self) -> dict[str, Any]:
        return {name: _output(*command.split()) for name, command in _DUMPS.items()}


def _device(socket: Socket, link: links.Link, details: Any, version: int) -> Device:
    tunnel = details.get(("linkinfo", "data"))
    local = tunnel.get("vxlan_local" if version == 4 else "vxlan_local6")
    ours_first = sorted(addresses.held(socket, link), key=lambda each: not each.is_marked)
    held = [each.address.ip for each in ours_first if each.address.version == version]
    return Device(
        name=link.name,
        backend=Vxlan.backend,
        vni=tunnel.get("vxlan_id"),
        port=tunnel.get("vxlan_port"),
        mac=bytes.fromhex(link.mac.replace(":", "")),
        local=ip_address(local) if local else None,
        subnet_start=held[0] if held else None,
        is_up=link.is_up,
        other_addresses=tuple(held[1:]),
    )


def _output(name: str, *arguments: str) -> str:
    if not (program := find_program(name)):
        return f"{name} is not installed\n"
    done = subprocess.run([program, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    return (done.stdout + done.stderr).decode(errors="replace")
