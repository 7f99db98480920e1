"""What the node list and the host say about a box at a site with no Kubernetes."""

import socket
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

import hns
from cni import text
from cni.config import Address, Field, Prefix
from cni.endpoint import covers
from cni.errors import CniError
from flannel.backends.underlay import Host
from flannel.errors import SetupError
from flannel.inputs.reading import comma_separated, parse_yaml, read_yaml, reading
from flannel.model.lease import Claim
from flannel.model.netconf import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.stores import file
from flannel.tools.config.discover import Fact
from flannel.tools.config.settings import FLAG

# The first has systemd-resolved's upstream servers, since pods cannot reach its local stub.
_RESOLV_CONFS = ("/run/systemd/resolve/resolv.conf", "/etc/resolv.conf")
_INTERFACES_KEY = r"SYSTEM\CurrentControlSet\Services\Tcpip\Parameters\Interfaces"


class Site(NamedTuple):
    """A node list, as one of its boxes sees it."""

    path: str
    nodes: dict[str, Claim]
    name: str  # This box's.
    has_macs: bool
    is_behind_nat: bool  # The box does not have the address of its entry.
    off_lan: list[str] | None  # The other boxes that this box reaches by a router, if known.

    @property
    def address(self) -> Address:
        address = self.nodes[self.name].public_ip
        assert address
        return address


def read(path: str, name: str, host: Host | None, client: hns.Client | None) -> Site:
    """`host` is None unless the box is this machine."""
    with reading(path):
        content = read_yaml(path)
        leases = file.parse(content, path, HostGw(Field("0.0.0.0/0").prefix()))
        entries = Field(parse_yaml(content, as_text=True))["nodes"].items()
    nodes = {node: lease.ipv4 for node, lease in leases.items()}
    held = {each for adapter in host.adapters() for each in adapter.addresses} if host else set()
    name = name or _this_box(path, nodes, held)
    if name not in nodes:
        raise SetupError(f"{path} does not list {name!r}; it has {', '.join(nodes):.200}")
    own, off_lan = nodes[name].public_ip, None
    if own and own in held:
        lans = _lans(own, client)
        far = (node for node, claim in nodes.items() if not _is_in(claim.public_ip, lans))
        off_lan = [node for node in far if node != name]
    has_macs = any(entry["vtepMAC"] for entry in entries)
    return Site(path, nodes, name, has_macs, bool(host) and own not in held, off_lan)


def identity(site: Site) -> Iterator[Fact]:
    yield Fact("nodes_file", site.path, FLAG)
    yield Fact("node_name", site.name, site.path)
    if not site.is_behind_nat:
        yield Fact("node_ip", str(site.address), site.path)


def usable(facts: Iterable[Fact]) -> Iterator[Fact]:
    """Of those in the box's old conflist, which may be from a time when it had Kubernetes."""
    return (fact for fact in facts if fact.setting not in ("service_cidr", "domain"))


def defaults(site: Site, flags: Mapping[str, str], *, is_local: bool) -> Iterator[Fact]:
    """For a box that has no network yet. Every box must come to the same backend."""
    if is_local:
        yield _dns(site)
    if flags.keys() & {"vni", "port", "mtu"}:
        yield Fact("backend", "vxlan", "the flags for VXLAN")
    elif site.has_macs or site.is_behind_nat or site.off_lan:
        why = "a vtepMAC" if site.has_macs else "boxes that are not on one LAN"
        yield Fact("backend", "vxlan", f"{site.path}, which has {why}")
    elif site.off_lan is not None:
        yield Fact("backend", "host-gw", f"{site.path}, whose boxes are on one LAN")
    elif "backend" not in flags:
        raise SetupError("for another machine, pass --backend: host-gw on one LAN, or else vxlan")


def _dns(site: Site) -> Fact:
    """The servers that this machine uses."""
    servers: list[Address] = []
    for written in _name_servers(site.address):
        with suppress(ValueError):
            if not (server := ip_address(written)).is_loopback and server.version == 4:
                servers.append(server)
    return Fact("dns", ",".join(map(str, dict.fromkeys(servers))), "this host's DNS settings")


def check_network(site: Site, field: Field) -> None:
    networks = [each.subnet() for each in comma_separated(field)]
    if any(each.version == 6 for each in networks):
        raise field.error("a list of nodes is IPv4")
    for node, (subnet, address, *_) in site.nodes.items():
        remedy = "give every box the same --cluster-cidr, with room for more boxes"
        if subnet and not any(covers(each, subnet) for each in networks):
            raise field.error(f"{field.value} lacks {subnet}, the podCIDR of {node}; {remedy}")
        if _is_in(address, networks):
            raise field.error(f"{field.value} holds {address}, the address of {node}; {remedy}")


def cautions(site: Site, config: NetConf, *, windows: bool) -> Iterator[str]:
    if isinstance(config, HostGw):
        if site.off_lan or site.is_behind_nat:
            far = ", ".join(site.off_lan or ["the other boxes"])
            yield f"host-gw cannot reach {far:.200}; install every box with --backend=vxlan"
    elif windows:
        yield f"with vxlan, `pyflannel wait` names the vtepMAC to add to every copy of {site.path}"


def _this_box(path: str, nodes: Mapping[str, Claim], held: set[Address]) -> str:
    found = [node for node, claim in nodes.items() if claim.public_ip in held]
    if held and len(found) != 1:
        found = [node for node in nodes if node.lower() == socket.gethostname().lower()]
    if len(found) != 1:
        raise SetupError(
            f"no single entry of {path} has this box's address or name; add one or pass --node-name"
        )
    return found[0]


def _is_in(address: Address | None, prefixes: list[Prefix]) -> bool:
    return address is not None and any(address in prefix for prefix in prefixes)


def _lans(own: Address, client: hns.Client | None) -> list[Prefix]:
    if client:
        return list(filter(None, [client.host.lan_of(own)]))
    assert sys.platform == "linux"
    from vxlan import links
    from vxlan.netlink import Socket

    with Socket() as netlink:
        return [each.network for each in links.addresses(netlink) if each.ip == own]


if sys.platform == "win32":

    def _name_servers(own: Address) -> list[str]:
        """Those of the adapter that has the box's address. Static ones win over DHCP's."""
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _INTERFACES_KEY) as top:
            for index in range(winreg.QueryInfoKey(top)[0]):
                with winreg.OpenKey(top, winreg.EnumKey(top, index)) as key:
                    listed = (
                        winreg.EnumValue(key, at) for at in range(winreg.QueryInfoKey(key)[1])
                    )
                    values = {name: value for name, value, _ in listed}
                has_it = str(own) in [*(values.get("IPAddress") or ()), values.get("DhcpIPAddress")]
                if has_it and (servers := values.get("NameServer") or values.get("DhcpNameServer")):
                    return str(servers).replace(",", " ").split()
        return []

else:

    def _name_servers(own: Address) -> list[str]:
        for path in _RESOLV_CONFS:
            with suppress(OSError, CniError):
                lines = map(str.split, text.read(path).splitlines())
                if found := [line[1] for line in lines if line[1:] and line[0] == "nameserver"]:
                    return found
        return []
