"""How a node is run. Each name is that of flanneld's flag."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from cni import subnet_env
from cni.config import Address
from cni.ipam import store


@dataclass(frozen=True, kw_only=True)
class Options:
    subnet_file: str = subnet_env.DEFAULT_PATH
    iface: Sequence[str] = ()
    iface_regex: Sequence[str] = ()
    iface_can_reach: Address | None = None
    public_ip: IPv4Address | None = None
    public_ipv6: IPv6Address | None = None
    ip_masq: bool = False
    healthz_ip: str = "0.0.0.0"
    healthz_port: int = 0
    report_status: bool = False
    ipam_dir: str = store.DEFAULT_DIRECTORY
    serve_cni: bool = False
    # Linux.
    ip_masq_fully_random_disable: bool = False
    ip_blackhole_route: bool = False
    iptables_forward_rules: bool = True
    iptables_resync: float = 5
    # Both systems.
    sweep_interval: float = 60
    # Windows.
    hns_single_policies: bool = False
    hns_debug: bool = False
    cni_conf_dir: str = ""
