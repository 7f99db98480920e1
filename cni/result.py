"""One result model, converted to and from each spec version at the edge."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cni.config import Address, Field, InterfaceAddress, Prefix

VERSIONS = ("0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")

_U32 = 2**32 - 1
_ROUTE_OPTIONS = {"mtu": 65535, "advmss": 65535, "priority": _U32, "table": _U32, "scope": 255}


def at_least(version: str, oldest: str) -> bool:
    return VERSIONS.index(version) >= VERSIONS.index(oldest)


class Dns(NamedTuple):
    nameservers: Sequence[str] = ()
    domain: str = ""
    search: Sequence[str] = ()
    options: Sequence[str] = ()

    def over(self, fallback: "Dns") -> "Dns":
        return Dns._make(ours or theirs for ours, theirs in zip(self, fallback, strict=True))


class Interface(NamedTuple):
    name: str
    mac: str = ""
    sandbox: str = ""
    mtu: int = 0
    socket_path: str = ""
    pci_id: str = ""


class IpConfig(NamedTuple):
    address: InterfaceAddress
    gateway: Address | None = None
    interface: int | None = None


class Route(NamedTuple):
    destination: Prefix
    gateway: Address | None = None
    options: Mapping[str, int] = {}  # mtu, advmss, priority, table and scope, since 1.1.0


class Result(NamedTuple):
    """A CNI result: interfaces, addresses, routes and DNS, independent of the CNI version."""

    interfaces: Sequence[Interface] = ()
    ips: Sequence[IpConfig] = ()
    routes: Sequence[Route] = ()
    dns: Dns = Dns()

    def after(self, previous: "Result") -> "Result":
        """This result, added to that of the plugins earlier in the chain."""
        shift = len(previous.interfaces)
        ips = (
            ip if ip.interface is None else ip._replace(interface=ip.interface + shift)
            for ip in self.ips
        )
        return Result(
            [*previous.interfaces, *self.interfaces],
            [*previous.ips, *ips],
            [*previous.routes, *self.routes],
            self.dns if any(self.dns) else previous.dns,
        )

    def addresses_of(self, ifname: str) -> set[InterfaceAddress]:
        """The addresses that the result gives to the pod's interface of this name."""
        indexes = {n for n, i in enumerate(self.interfaces) if i.name == ifname and i.sandbox}
        return {ip.address for ip in self.ips if ip.interface in indexes}

    def to_json(self, version: str) -> dict[str, Any]:
        body = _modern(self, version) if at_least(version, "0.3.0") else _legacy(self)
        dns = without_empty(self.dns._asdict())
        if dns or not at_least(version, "1.0.0"):
            body["dns"] = dns
        return {"cniVersion": version, **body}


def parse(document: Field) -> Result:
    """Read a result of any version; the two layouts share no key but `dns`."""
    ips = [_parse_ip(ip, "address") for ip in document["ips"].items()]
    routes = list(parse_routes(document["routes"]))
    for family in filter(None, (document["ip4"], document["ip6"])):
        ips.append(_parse_ip(family, "ip"))
        routes += parse_routes(family["routes"])
    interfaces = [_parse_interface(item) for item in document["interfaces"].items()]
    return Result(interfaces, ips, routes, parse_dns(document["dns"]))


def parse_dns(dns: Field) -> Dns:
    servers = dns["nameservers"].nameservers()
    return Dns(servers, dns["domain"].text(), dns["search"].texts(), dns["options"].texts())


@lru_cache(maxsize=4)
def parse_routes(routes: Field) -> Sequence[Route]:
    return [
        Route(
            _destination(route),
            route["gw"].optional_address(),
            {key: route[key].number(0, high) for key, high in _ROUTE_OPTIONS.items() if route[key]},
        )
        for route in routes.items()
    ]


def _destination(route: Field) -> Prefix:
    """Microsoft's configs write the default route as a gateway alone."""
    if route["gw"] and not route["dst"]:
        return Field("0.0.0.0/0" if route["gw"].address().version == 4 else "::/0").prefix()
    return route["dst"].prefix()


def _parse_ip(ip: Field, address_key: str) -> IpConfig:
    # Some plugins write -1 for "no interface".
    index = ip["interface"].number(0, 65535) if ip["interface"].value not in (None, -1) else None
    return IpConfig(ip[address_key].interface(), ip["gateway"].optional_address(), index)


def _parse_interface(item: Field) -> Interface:
    name, mac, sandbox = (item[key].text() for key in ("name", "mac", "sandbox"))
    mtu = item["mtu"].number(0, _U32)
    return Interface(name, mac, sandbox, mtu, item["socketPath"].text(), item["pciID"].text())


def _modern(result: Result, version: str) -> dict[str, Any]:
    return without_empty(
        {
            "interfaces": [_interface_json(item, version) for item in result.interfaces],
            "ips": [_ip_json(ip, version) for ip in result.ips],
            "routes": [_route_json(route, version) for route in result.routes],
        }
    )


def _legacy(result: Result) -> dict[str, Any]:
    """The result in the layout before 0.3.0: each family's first address, with its routes."""
    body: dict[str, Any] = {}
    for ip in result.ips:
        family = ip.address.version
        routes = [_route_json(r, "0.2.0") for r in result.routes if r.destination.version == family]
        entry = {"ip": str(ip.address), "gateway": _text(ip.gateway), "routes": routes}
        body.setdefault(f"ip{family}", without_empty(entry))
    return body


def _interface_json(item: Interface, version: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"mac": item.mac, "sandbox": item.sandbox}
    if at_least(version, "1.1.0"):
        entry |= {"mtu": item.mtu, "socketPath": item.socket_path, "pciID": item.pci_id}
    return {"name": item.name, **without_empty(entry)}


def _ip_json(ip: IpConfig, version: str) -> dict[str, Any]:
    entry = without_empty({"address": str(ip.address), "gateway": _text(ip.gateway)})
    if ip.interface is not None:
        entry["interface"] = ip.interface
    if not at_least(version, "1.0.0"):
        entry["version"] = str(ip.address.version)
    return entry


def _route_json(route: Route, version: str) -> dict[str, Any]:
    entry = without_empty({"dst": str(route.destination), "gw": _text(route.gateway)})
    return {**entry, **route.options} if at_least(version, "1.1.0") else entry


def _text(address: Address | None) -> str:
    return "" if address is None else str(address)


def without_empty(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value}
