"""What a Windows node's HNS and IP stack hold."""

from typing import Any

import hns
from cni.config import Field
from flannel.backends.underlay import windows_host
from flannel.backends.windows import held_peers
from flannel.model.lease import parse_mac
from flannel.model.netconf import WINDOWS_PORT, NetConf
from flannel.tools.survey.system import End
from vxlan.peers import Peer

_BACKENDS = {"overlay": "vxlan", "l2bridge": "host-gw"}


class Windows:
    def __init__(self, client: hns.Client) -> None:
        self._client = client
        self.host = windows_host(client.host)

    def ends(self, version: int) -> list[End]:
        networks = self._client.networks() if version == 4 else []
        return [self._end(each) for each in networks if each.type.lower() in _BACKENDS]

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

    def _end(self, network: hns.Network) -> End:
        subnet, local = next(iter(network.subnets), hns.Subnet()), network.provider_address
        backend = _BACKENDS[network.type.lower()]
        return End(
            name=network.name,
            backend=backend,
            vni=subnet.vni or 0,
            port=WINDOWS_PORT if backend == "vxlan" else 0,
            mac=parse_mac(Field(network.router_mac)) if network.router_mac else b"",
            local=local,
            subnet_start=subnet.prefix.network_address if subnet.prefix else None,
            is_up=bool(local and self._client.host.adapter_with(local)),
        )
