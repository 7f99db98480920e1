"""host-gw through HNS: an L2Bridge network, the host as its pods' gateway, and a route a peer."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import hns
from cni.config import Address, Prefix
from flannel.backends.windows.leased_subnets import LeasedSubnets
from flannel.backends.windows.network import NotUpError, described, gateway_name
from flannel.backends.windows.reservations import Reservations
from flannel.errors import SetupError, check_writes
from flannel.model.netconf.host_gw import HostGw
from flannel.model.options import Options
from hns.listing import EndpointListing
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_ATTACH_SECONDS = 30


class Bridge:
    """The L2Bridge network, its gateway endpoint, and the host's routes to peers."""

    def __init__(
        self, config: HostGw, client: hns.Client, leased: LeasedSubnets, options: Options
    ) -> None:
        self._config, self._client, self._host = config, client, client.host
        self._leased = leased
        self._ifindex = self.writes = 0
        self._attaching_since: float | None = None

    @staticmethod
    def held_peers(config: HostGw, client: hns.Client) -> set[Peer]:
        return {
            Peer(route.destination, route.next_hop, b"")
            for route in client.host.routes()
            if route.next_hop and config.is_leasable(route.destination)
        }

    def wanted(self, subnet: Prefix, adapter: str) -> hns.Network:
        network = described(self._config.name, "L2Bridge", subnet, adapter)
        return replace(network, dns=hns.Dns(servers=list(self._config.dns_servers)))

    def check_version(self) -> None:
        if (version := self._client.version()) < (9, 2):
            raise SetupError(f"host-gw needs HNS 9.2 (Windows Server 2019) or later, not {version}")

    def create(self, network: hns.Network, mac: bytes | None) -> None:
        self._client.v1.create_network(network)  # Upstream's requests here are all v1.

    def prepare(self, network: hns.Network, adapter: hns.Adapter, subnet: Prefix) -> bytes:
        self._ifindex = adapter.ifindex
        try:
            gateway = self._attached(self._gateway(network, subnet[2]), subnet[2])
        except hns.UnavailableError:
            raise
        except hns.HnsError as error:  # As when a reboot has left the network without its switch.
            raise NotUpError(f"HNS refuses the gateway of {network.name}: {error}") from error
        for each in (adapter, gateway):
            if self._host.enable_forwarding(each.ifindex):
                log.info("enabled forwarding on %s", each.name)
        return b""

    def sync(self, peers: list[Peer]) -> None:
        wanted = {hns.HostRoute(peer.subnet, peer.public_ip, self._ifindex) for peer in peers}
        held = {
            route._replace(metric=0)
            for route in self._host.routes()
            if route.next_hop and self._leased.has(route.destination)
        }
        writes = [(self._host.delete_route, route) for route in held - wanted]
        writes += [(self._host.add_route, route) for route in wanted - held]
        failures = []
        for write, route in writes:
            try:
                write(route)
            except OSError as error:
                failures.append(f"{route}: {error}")
        self.writes += len(writes)
        check_writes(len(writes), failures)

    def prepare_for_pods(self, reservations: Reservations, subnet: Prefix) -> None:
        reservations.forget_source_vip()

    def removals(self) -> dict[str, Callable[[], None]]:
        return {"remove the routes to peers": lambda: self.sync([])}

    def _gateway(self, network: hns.Network, address: Address) -> hns.EndpointSummary:
        name = gateway_name(network.name)
        for found in EndpointListing(self._client.v1).named(name):
            if found.network_id != network.id:
                continue
            if found.ipv4 == address:
                return found
            log.warning("replacing the endpoint %s, which has %s", name, found.ipv4)
            self._client.v1.delete_endpoint(found.id)
        log.info("creating the pods' gateway %s at %s", name, address)
        self._attaching_since = None
        configs = [hns.IpConfig(address=address)]
        return self._client.v1.create_endpoint(
            hns.Endpoint(name=name, network_id=network.id, ip_configs=configs)
        )

    def _attached(self, gateway: hns.EndpointSummary, address: Address) -> hns.Adapter:
        adapter = self._host.adapter_with(address)
        if adapter is None:
            self._attaching_since = self._attaching_since or time.monotonic()
            # After a reboot HNS can hold an endpoint that it will neither attach nor show.
            if time.monotonic() - self._attaching_since > _ATTACH_SECONDS:
                self._client.v1.delete_endpoint(gateway.id)
                raise NotUpError(f"{gateway.name} did not attach to the host; making it anew")
            with suppress(hns.AlreadyExistsError):
                self._client.v1.attach_to_host(gateway.id)
            adapter = self._host.adapter_with(address)
        if adapter is None:
            raise NotUpError(f"waiting for the host's adapter for {gateway.name} ({address})")
        self._attaching_since = None
        return adapter


DATAPATH = Bridge
