"""The daemon's settings as its status document has them. Anyone may read that, so no secrets."""

import re
from typing import Any

from flannel.model.netconf import NetConf


def net_conf(configs: list[NetConf]) -> dict[str, Any]:
    """What is in effect, defaults included, in the form that `netconf.parse` reads."""
    first, networks = configs[0], {each.network.version: str(each.network) for each in configs}
    return {
        "EnableIPv4": 4 in networks,
        "Network": networks.get(4),
        "EnableIPv6": 6 in networks,
        "IPv6Network": networks.get(6),
        "EnableNFTables": first.prefers_nftables,
        "TunnelSources": [str(source) for each in configs for source in each.tunnel_sources],
        "NATExceptions": [str(spared) for each in configs for spared in each.nat_exceptions],
        "Backend": {"Type": first.backend, "Name": first.name, **first.keys()},
    }


def without_credentials(urls: str) -> str:
    """One URL or a list of them, less any user, password and query."""
    return re.sub(r"\?[^,\s]*", "", re.sub(r"(^|://)(?:(?!://).)*@", r"\1", urls, flags=re.S))
