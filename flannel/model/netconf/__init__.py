"""net-conf.json: the cluster network and the backend's settings."""

import logging
from dataclasses import replace

from cni.config import Field, Prefix
from flannel.inputs.reading import pod_network
from flannel.model.netconf.base import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.model.netconf.vxlan import Vxlan

__all__ = ["TYPES", "NetConf", "parse", "type_of_hns_network"]

log = logging.getLogger(__name__)

# Every backend. The layers above find its other parts by the name of its module.
TYPES: dict[str, type[NetConf]] = {each.backend: each for each in (Vxlan, HostGw)}

_MOST_RANGES = 1024


def parse(config: Field, *, windows: bool) -> list[NetConf]:
    """Return the settings of each address family that is enabled, IPv4 first."""
    backend, networks = config["Backend"], []
    backend_type = backend["Type"].text().strip().lower()
    if backend_type not in TYPES:
        written = (
            f"{backend['Type'].value!r:.100}" if backend["Type"] else "unset, which means udp,"
        )
        choices = " or ".join(f'"{name}"' for name in TYPES)
        raise backend["Type"].error(f"{written} is not supported; use {choices}")
    if config["EnableIPv4"].flag(default=True):
        networks.append(_network(config["Network"], 4))
    elif windows or not config["EnableIPv6"].flag():
        reason = "Windows nodes are IPv4" if windows else "EnableIPv6 is not true either"
        raise config["EnableIPv4"].error(f"false cannot work: {reason}")
    if config["EnableIPv6"].flag() and windows:
        log.info("EnableIPv6 is for the Linux nodes; this one is IPv4")
    elif config["EnableIPv6"].flag():
        networks.append(_network(config["IPv6Network"], 6))
    nftables = config["EnableNFTables"].flag()
    return [
        replace(
            TYPES[backend_type].read(backend, network, windows=windows),
            is_dual_stack=len(networks) > 1,
            prefers_nftables=nftables,
            tunnel_sources=_ranges(config["TunnelSources"], network.version),
            nat_exceptions=_ranges(config["NATExceptions"], network.version),
        )
        for network in networks
    ]


def _network(field: Field, version: int) -> Prefix:
    """Host bits are cleared, as Go's flanneld clears them."""
    written = field.interface()
    network = pod_network(Field(str(written.network), field.path), version)
    if written.ip != network.network_address:
        log.warning("%s: %s has host bits set; using %s", field.path, written, network)
    return network


def _ranges(field: Field, version: int) -> tuple[Prefix, ...]:
    """One family's entries. Those of the other family are checked too."""
    listed = dict.fromkeys(each.prefix() for each in field.items(_MOST_RANGES))
    return tuple(each for each in listed if each.version == version)


def type_of_hns_network(hns_type: str) -> type[NetConf] | None:
    """The backend that makes HNS networks of this type, if any does."""
    return next((each for each in TYPES.values() if each.hns_type == hns_type.lower()), None)
