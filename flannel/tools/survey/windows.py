"""What a Windows node's HNS and IP stack hold."""

from typing import Any

import hns
from cni.config import Field
from flannel.backends.underlay import windows_host
from flannel.backends.windows import held_peers
from flannel.model.mac import parse_mac
from flannel.model.netconf import NetConf, type_of_hns_network
from flannel.tools.survey.system import Device
from vxlan.peers import Peer


class Windows:
    def __init__(self, client: hns.Client) -> None:
        self._client = client
        self.host = windows_host(client.host)

    def devices(self, version: int) -> list[Device]:
        networks = self._client.networks() if version == 4 else []
        return [
            self._device(each, kind)
            for each in networks
            if (kind := type_of_hns_network(each.type))
        ]

    def peers(self, config: NetConf) -> set[Peer]:
        return held_peers(config, self._client)

    def dump(self) -> dict[str, Any]:
        client = self._client
        return {
            "hns-networks.json": [each.to_json() for each in client.networks()],
            "hns-endpoints.json": [each.to_json() for each in client.endpoints()],
            "hns-load-balancers.json": [each.to_json() for each in client.load_balancers()],
            "adapters.json": [each._asdict() for each in client.host.adapters()],
            "routes.json": [each._asdict() for each in client.host.routes()],
        }

    def _device(self, network: hns.Network, kind: type[NetConf]) -> Device:
        subnet, local = next(iter(network.subnets), hns.Subnet()), network.provider_address
        return Device(
            name=network.name,
            backend=kind.backend,
            vni=subnet.vni or 0,
            port=kind.windows_port,
            mac=parse_mac(Field(network.router_mac)) if network.router_mac else b"",
            local=local,
            subnet_start=subnet.prefix.network_address if subnet.prefix else None,
            is_up=bool(local and self._client.host.adapter_with(local)),
        )
