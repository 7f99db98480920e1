"""The daemon's settings as its status document has them. Anyone may read that, so no secrets."""

import re
from typing import Any

from flannel.model.netconf import NetConf


def net_conf(configs: list[NetConf]) -> dict[str, Any]:
    """What is in effect, defaults included, in the form that `netconf.parse` reads."""
    first, networks = configs[0], {each.network.version: str(each.network) for each in configs}
    backend: dict[str, Any] = {"Type": first.backend, "Name": first.name}
    if first.is_vxlan:
        backend |= {"VNI": first.vni, "Port": first.port, "MTU": first.mtu, "GBP": first.gbp}
        backend |= {"DirectRouting": first.direct_routing, "Learning": first.learning}
    else:
        backend["DNSServerList"] = ",".join(first.dns_servers)
    return {
        "EnableIPv4": 4 in networks,
        "Network": networks.get(4),
        "EnableIPv6": 6 in networks,
        "IPv6Network": networks.get(6),
        "EnableNFTables": first.prefers_nftables,
        "TunnelSources": [str(source) for each in configs for source in each.tunnel_sources],
        "Backend": backend,
    }


def without_credentials(urls: str) -> str:
    """One URL or a list of them, less any user, password and query."""
    return re.sub(r"\?[^,\s]*", "", re.sub(r"(^|://)(?:(?!://).)*@", r"\1", urls, flags=re.S))
