"""The conflists that we generate. Go's plugins take them too, so a rollback needs no new one."""

from collections.abc import Sequence
from typing import Any

from netaddr import cidr_merge

from cni.config import Prefix
from flannel.config.settings import Settings
from flannel.netconf import NetConf

LINUX_NETWORK = "cbr0"  # Upstream's, since host-local keeps running pods' addresses under it.
_CAPABILITIES = {"portmap": "portMappings", "bandwidth": "bandwidth"}


def for_linux(settings: Settings, chained: Sequence[str]) -> dict[str, Any]:
    flannel = {"type": "flannel", "delegate": {"hairpinMode": True, "isDefaultGateway": True}}
    later = [{"type": name, "capabilities": {_CAPABILITIES[name]: True}} for name in chained]
    return {"cniVersion": settings.cni_version, "name": LINUX_NETWORK, "plugins": [flannel, *later]}


def for_windows(settings: Settings, config: NetConf) -> dict[str, Any]:
    services = [each for each in settings.service_cidrs if each.version == 4]
    spared = [config.network, *services, *settings.nat_exceptions]
    routed, provider = _merged(services), []
    if not config.is_vxlan:
        spared += filter(None, [settings.lan])
        routed.append(f"{settings.node_ip}/32")
    elif settings.node_ip:
        provider.append(_policy("ProviderAddress", ProviderAddress=str(settings.node_ip)))
    delegate = {
        "type": "win-overlay" if config.is_vxlan else "win-bridge",
        "apiVersion": 2,
        # For a runtime that sends none of its own.
        "dns": {
            "nameservers": [str(each) for each in settings.dns if each.version == 4],
            "search": [f"svc.{settings.domain}", settings.domain],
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


def _policy(kind: str, **settings: object) -> dict[str, Any]:
    return {"name": "EndpointPolicy", "value": {"Type": kind, "Settings": settings}}


def _merged(prefixes: Sequence[Prefix]) -> list[str]:
    return [str(each) for each in cidr_merge([str(prefix) for prefix in prefixes])]
