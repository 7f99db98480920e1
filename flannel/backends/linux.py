"""VXLAN or plain routes in the Linux kernel, and the node's masquerade."""

from ipaddress import IPv4Network
from typing import Any

from flannel.errors import check_writes
from flannel.netconf import NetConf
from flannel.underlay import Underlay
from vxlan import gateways, nat, peers, vtep
from vxlan.nftables import Chain


class LinuxBackend:
    def __init__(self, config: NetConf, *, ip_masq: bool) -> None:
        self._config, self._ip_masq = config, ip_masq
        self._ifindex = 0
        self._chains: dict[str, Chain] | None = None

    def prepare(
        self, underlay: Underlay, subnet: IPv4Network, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        if not self._config.is_vxlan:
            self._ifindex = underlay.ifindex
            return b""
        wanted = vtep.Vtep(
            name=self._config.name,
            vni=self._config.vni,
            port=self._config.port,
            parent=underlay.ifindex,
            local=underlay.address,
            mtu=self._config.pod_mtu(underlay.mtu),
            address=subnet.network_address,
        )
        self._ifindex, mac = vtep.ensure(wanted, mac, force_mac=force_mac)
        return mac

    def sync(self, wanted: list[peers.Peer]) -> int:
        if self._config.is_vxlan:
            writes, failures = peers.sync(self._ifindex, wanted)
        else:
            writes, failures = gateways.sync(self._ifindex, self._config.network, wanted)
        check_writes(writes, failures)
        return writes

    def prepare_for_pods(self, subnet: IPv4Network) -> None:
        chains = nat.node_chains(self._config.network, subnet) if self._ip_masq else {}
        if not chains:
            nat.NODE_TABLE.delete(nat.NODE_TABLE.chain_names())
        elif chains != self._chains or not nat.NODE_TABLE.holds(chains):
            nat.NODE_TABLE.write(chains)
        self._chains = chains

    def status(self) -> dict[str, Any]:
        return {}
