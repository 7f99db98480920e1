"""A CNI config put through the plugins' own readers, as for an ADD, with nothing attached."""

from ipaddress import ip_network
from typing import NamedTuple

from cni import ipam, plugins, request
from cni.attach import linux_plan
from cni.config import Address, Field, Prefix
from cni.endpoint import Endpoint
from cni.external import ExternalPlugin
from cni.ipam import ranges
from cni.plugin_types import WINDOWS_TYPES
from cni.plugins import delegate_config, keys
from cni.plugins.interface import InterfacePlugin
from cni.request import Request
from cni.result import parse_routes
from cni.subnet_env import SubnetEnv

OUR_TYPES = ("flannel", *WINDOWS_TYPES)
_ANY_NETWORK = ip_network("198.18.0.0/24")


class Rehearsal(NamedTuple):
    attacher: str  # The type of the plugin that makes the pod's interface.
    endpoint: Endpoint | None  # None if that plugin is someone else's.
    spared_as_written: list[Prefix]  # The NAT exceptions, without those that flannel adds.
    subnets: list[Prefix]
    routes: list[Prefix]
    warnings: list[str]
    gateways: list[Address]  # host-local's, one for each of `subnets`.


class _LinuxRequest(Request):
    @property
    def on_windows(self) -> bool:
        return False


class _WindowsRequest(Request):
    @property
    def on_windows(self) -> bool:
        return True


def chain(document: Field) -> list[Field]:
    """A conflist's plugins, or a .conf's only one."""
    return document["plugins"].items() or [document]


def rehearse(document: Field, networks: list[Prefix], *, windows: bool, ip_masq: bool) -> Rehearsal:
    """Raises the CniError that a pod would get."""
    first = chain(document)[0]
    shared = {key: document[key].value for key in ("name", "cniVersion")}
    parsed = request.parse({"CNI_COMMAND": "ADD"}, Field(shared), [], None)
    kind = _WindowsRequest if windows else _LinuxRequest
    call = written = kind(*parsed._replace(config=Field(first.replaced(shared), first.path)))
    if first["type"].text() == "flannel":
        for path in ("subnetFile", "dataDir"):
            first[path].text()
        lease = SubnetEnv(networks or [_ANY_NETWORK], networks or [_ANY_NETWORK], 1450, ip_masq)
        place = first["delegate"].path
        written = call._replace(
            config=Field(delegate_config.without_lease(call).value, place), log=[]
        )
        call = call._replace(config=Field(delegate_config.complete(call, lease).value, place))
    attacher, endpoint, as_written = call.config["type"].text(), _read(call), _read(written)
    if endpoint and not windows:
        linux_plan.refuse_what_linux_cannot_do(call, endpoint)
    spared = list(as_written.nat.exceptions) if as_written and as_written.nat else []
    routes = [route.destination for route in parse_routes(call.config["ipam"]["routes"])]
    warnings = keys.unread_beside_plugins(document) if document["plugins"] else []
    warnings += keys.unread(first["type"].text(), first, windows)
    warnings += [line.removeprefix("warning: ") for line in dict.fromkeys(call.log)]
    spans = _ranges(call)
    subnets, gateways = [each.subnet for each in spans], [each.gateway for each in spans]
    return Rehearsal(attacher, endpoint, spared, subnets, routes, warnings, gateways)


def _read(call: Request) -> Endpoint | None:
    plugin = plugins.built_in(call.config["type"].text())
    if isinstance(plugin, InterfacePlugin):
        return plugin.read_config(call)
    ExternalPlugin(call.config["type"])  # It checks the name.
    return None


def _ranges(call: Request) -> list[ranges.Range]:
    if not ipam.for_request(call) or call.config["ipam"]["type"].text() != "host-local":
        return []
    return [span for each in ranges.parse(call.config) for span in each.ranges]
