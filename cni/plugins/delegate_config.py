"""The config that the flannel plugin hands to its delegate, in the form that upstream saves."""

from functools import lru_cache
from typing import Any

from cni.config import Field, Prefix
from cni.errors import CniError, Code
from cni.plugin_types import WINDOWS_TYPES
from cni.request import Request
from cni.subnet_env import SubnetEnv

_RANGE_KEYS = ("rangeStart", "rangeEnd", "gateway")


def without_lease(request: Request) -> Field:
    """The part of the delegate's config that comes from the conflist alone."""
    return _without_lease(request.config, request.on_windows)


def complete(request: Request, lease: SubnetEnv) -> Field:
    for field in _range_keys(request.config["ipam"]).values():
        if not any(field.address() in subnet for subnet in lease.subnets):
            # Not an error: the conflist may be the whole cluster's, and Go's plugin starts the pod.
            request.warn(f"{field.path} has no effect: {field.value} is not in this node's subnet")
    return _complete(request.config, request.on_windows, lease)


@lru_cache(maxsize=4)
def _without_lease(config: Field, on_windows: bool) -> Field:
    changes = {
        "name": config["name"].value,
        "type": config["delegate"]["type"].text("win-bridge" if on_windows else "bridge"),
        "cniVersion": config["cniVersion"].value or ("0.2.0" if on_windows else None),
        "ipam": config["ipam"].replaced({"type": config["ipam"]["type"].text("host-local")}),
    }
    if config["runtimeConfig"]:
        changes["runtimeConfig"] = config["runtimeConfig"].value
    return Field(config["delegate"].replaced(changes))


@lru_cache(maxsize=4)
def _complete(config: Field, on_windows: bool, lease: SubnetEnv) -> Field:
    for key in ("name", "ipam"):
        if field := config["delegate"][key]:
            raise field.error(f'flannel fills this in; set "{key}" at the top level instead')
    delegate = Field(_without_lease(config, on_windows).value, "delegate")
    if on_windows or delegate["type"].text() in WINDOWS_TYPES:
        changes = _for_windows_plugin(delegate, lease)
        if not on_windows:
            changes |= {"mtu": delegate["mtu"].value or lease.mtu, "forceAddress": True}
    else:
        changes = _for_linux_plugin(delegate, lease)
    return Field(delegate.replaced(changes))


def _range_keys(ipam: Field) -> dict[str, Field]:
    """host-local's keys that narrow the node's subnet. Beside a `subnet`, they narrow that one."""
    if ipam["subnet"] or ipam["type"].text("host-local") != "host-local":
        return {}
    return {key: ipam[key] for key in _RANGE_KEYS if ipam[key]}


def _range(ipam: Field, subnet: Prefix) -> dict[str, str]:
    given = {key: field.address() for key, field in _range_keys(ipam).items()}
    return {"subnet": str(subnet)} | {key: str(ip) for key, ip in given.items() if ip in subnet}


def _for_linux_plugin(delegate: Field, lease: SubnetEnv) -> dict[str, Any]:
    ipam = delegate["ipam"]
    routes = [item.value for item in ipam["routes"].items()]
    routes += [{"dst": str(network)} for network in lease.networks]
    ranges = [[_range(ipam, subnet)] for subnet in lease.subnets]
    changes = {
        # When flanneld masquerades, the delegate need not.
        "ipMasq": delegate["ipMasq"].flag(default=not lease.ip_masq),
        "mtu": delegate["mtu"].number(0, 65535, default=lease.mtu),
        "ipam": ipam.replaced({"ranges": ranges, "routes": routes}),
    }
    if delegate["type"].text() == "bridge":
        changes["isGateway"] = delegate["isGateway"].flag(default=True)
    return changes


def _for_windows_plugin(delegate: Field, lease: SubnetEnv) -> dict[str, Any]:
    subnet = lease.subnets[0]
    if subnet.version != 4:
        message = f"{delegate['type'].value} needs an IPv4 subnet, and subnet.env has only {subnet}"
        raise CniError(Code.UNSUPPORTED_FIELD, message)
    # An HNS overlay has no IPv6.
    subnets = [subnet] if delegate["type"].text().endswith("overlay") else lease.subnets
    families = {each.version for each in subnets}
    network, *others = (str(network) for network in lease.networks if network.version in families)
    ipam = delegate["ipam"]
    first = dict.fromkeys(_range_keys(ipam)) | _range(ipam, subnet)
    ranges = [[_range(ipam, each)] for each in subnets[1:]]
    changes: dict[str, Any] = {
        "ipMasq": lease.ip_masq,
        "ipMasqNetwork": network,
        "ipam": ipam.replaced(first | {"ranges": ranges or None}),
    }
    if others and lease.ip_masq:
        key = "AdditionalArgs" if delegate["type"].text().startswith("sdn") else "policies"
        spare = {"Type": "OutBoundNAT", "Settings": {"Exceptions": others}}
        policies = [item.value for item in delegate[key].items()]
        changes[key] = [*policies, {"name": "EndpointPolicy", "value": spare}]
    return changes
