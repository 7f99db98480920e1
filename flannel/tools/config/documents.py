"""The conflists that we generate."""

from collections.abc import Iterator, Sequence
from typing import Any

from netaddr import cidr_merge

from cni.config import Field, Prefix
from flannel.model.netconf import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.tools.config.rehearsal import chain
from flannel.tools.config.settings import Settings
from hns.policies import to_v2

LINUX_NETWORK = "cbr0"  # Upstream's, since host-local keeps running pods' addresses under it.
_CAPABILITIES = {"portmap": "portMappings", "bandwidth": "bandwidth"}
_PORT_FLAGS = ("localRoutedPortMapping", "allowAclPortMapping")
_ROLES = {
    ("OutBoundNAT", frozenset({"Exceptions"})): "spared",
    ("SDNRoute", frozenset({"DestinationPrefix", "NeedEncap"})): "routed",
    ("ProviderAddress", frozenset({"ProviderAddress"})): "provider",
}


def for_linux(settings: Settings, chained: Sequence[str]) -> dict[str, Any]:
    delegate: dict[str, Any] = {"hairpinMode": True, "isDefaultGateway": True}
    if settings.dns:  # With no Kubernetes, nothing else tells a pod.
        delegate["dns"] = {"nameservers": list(map(str, settings.dns))}
    capabilities = {} if "portmap" in chained else {"capabilities": {"portMappings": True}}
    flannel = {"type": "flannel", **capabilities, "delegate": delegate}  # The order of `keeping`.
    later = [{"type": name, "capabilities": {_CAPABILITIES[name]: True}} for name in chained]
    return {"cniVersion": settings.cni_version, "name": LINUX_NETWORK, "plugins": [flannel, *later]}


def for_windows(settings: Settings, config: NetConf) -> dict[str, Any]:
    services = [each for each in settings.service_cidrs if each.version == 4]
    spared = [config.network, *services, *settings.nat_exceptions]
    routed, provider = _merged(services), []
    if isinstance(config, HostGw):
        spared += filter(None, [settings.lan])
        routed.append(f"{settings.node_ip}/32")
    elif settings.node_ip:
        provider.append(_policy("ProviderAddress", ProviderAddress=str(settings.node_ip)))
    search = [settings.domain] if settings.domain else []
    if services:
        search.insert(0, f"svc.{settings.domain}")
    delegate = {
        "type": config.windows_plugin,
        "apiVersion": 2,
        # For a runtime that sends none of its own.
        "dns": {
            "nameservers": [str(each) for each in settings.dns if each.version == 4],
            "search": search,
        },
        "policies": [
            _policy("OutBoundNAT", Exceptions=_merged(spared)),
            *(_policy("SDNRoute", DestinationPrefix=each, NeedEncap=True) for each in routed),
            *provider,
        ],
    }
    capabilities = {"portMappings": True, "dns": True}
    flannel = {"type": "flannel", "capabilities": capabilities, "delegate": delegate}
    return {"cniVersion": settings.cni_version, "name": config.name, "plugins": [flannel]}


def keeping(existing: Field, generated: dict[str, Any], *, windows: bool) -> dict[str, Any]:
    """The node's conflist, with only that replaced which follows from the node's settings."""
    first, *later = chain(existing)
    is_list, flannel = bool(existing["plugins"]), first.mapping()
    name = existing["name"].value or generated["name"]
    if windows:
        name, (ours,) = generated["name"], generated["plugins"]
        theirs = first["delegate"]
        policies = [entry.value for entry, role, _ in _policies(theirs) if not role]
        changes: dict[str, Any] = {"policies": [*ours["delegate"]["policies"], *policies]}
        flags = {key: True for key in _PORT_FLAGS if theirs["optionalFlags"][key].flag()}
        changes |= {"AdditionalArgs": None, "optionalFlags": flags or None}  # The rest is sdn*'s.
        capabilities = first["capabilities"].replaced(ours["capabilities"])
        delegate = theirs.replaced(ours["delegate"] | changes)
        flannel = first.replaced({"capabilities": capabilities, "delegate": delegate})
    elif dns := generated["plugins"][0]["delegate"].get("dns"):
        kept = first["delegate"]["dns"].replaced(dns)
        flannel = first.replaced({"delegate": first["delegate"].replaced({"dns": kept})})
    if not is_list:
        flannel = Field(flannel).replaced(dict.fromkeys(("name", "cniVersion")))
    plugins = [flannel, *(each.value for each in later)]
    top = {"cniVersion": generated["cniVersion"], "name": name, "plugins": plugins}
    return existing.replaced(top) if is_list else top


def windows_ranges(delegate: Field) -> tuple[list[Prefix], list[Prefix]]:
    """Those that it routes through the host, and those that its NAT spares."""
    found: dict[str, list[Prefix]] = {"routed": [], "spared": []}
    for _, role, settings in _policies(delegate):
        if role == "routed":
            found[role].append(settings["DestinationPrefix"].prefix())
        elif role == "spared":
            found[role] += [each.prefix() for each in settings["Exceptions"].items()]
    return found["routed"], found["spared"]


def _policies(delegate: Field) -> Iterator[tuple[Field, str, Field]]:
    """Each entry, its role if `for_windows` writes one like it, and its settings."""
    for entry in [*delegate["policies"].items(), *delegate["AdditionalArgs"].items()]:
        try:
            policy = to_v2(entry["value"].mapping())
        except ValueError as error:
            raise entry.error(str(error)) from error
        given = frozenset(key for key, value in policy.settings.items() if value)
        yield entry, _ROLES.get((policy.type, given), ""), Field(policy.settings, entry.path)


def _policy(kind: str, **settings: object) -> dict[str, Any]:
    return {"name": "EndpointPolicy", "value": {"Type": kind, "Settings": settings}}


def _merged(prefixes: Sequence[Prefix]) -> list[str]:
    return [str(each) for each in cidr_merge([str(prefix) for prefix in prefixes])]
