"""The daemon's part in host-local's store: the source VIP, and pods that lost their endpoint."""

import logging
import os
from typing import Any
from uuid import UUID

import hns
from cni import runtime_cache
from cni.config import Address, Prefix
from cni.ipam import source_vip, store
from cni.ipam.known_stores import Location
from cni.leaks.traces import Holder
from flannel.backends.sweep import Sweeper
from flannel.model.options import Options

log = logging.getLogger(__name__)

NO_NAME = ("", "Ethernet")  # HNS gives the second to an endpoint that was created without a name.


class Reservations:
    def __init__(self, client: hns.Client, network: str, options: Options) -> None:
        self._client, self._network, self._options = client, network, options
        self._sweeper = Sweeper(options, client, network)
        self._source_vip: Address | None = None
        self._swept_network: UUID | None = None
        self._lost: dict[str, tuple[Location, Holder]] = {}

    def status(self) -> dict[str, Any]:
        lost = {name: str(_first_address(pod)) for name, (_, pod) in self._lost.items()}
        sweep = self._sweeper.counts() | {"lost": len(lost)}
        return {"sourceVip": str(self._source_vip or ""), "lostPods": lost, "sweep": sweep}

    def keep_source_vip(self, subnet: Prefix) -> None:
        where = (self._options.ipam_dir, self._network, self._options.subnet_file)
        address = reserve_source_vip(self._client, *where, subnet, self._source_vip)
        if address != self._source_vip:
            log.info("kube-proxy's source VIP is %s", address)
        self._source_vip = address

    def is_kube_proxys(self, endpoint: hns.EndpointSummary) -> bool:
        """kube-proxy makes a local endpoint for the source VIP, which no drain removes.

        The VIP need not be reserved here, but that endpoint has no name, and is never attached.
        """
        if endpoint.name in NO_NAME and not endpoint.is_attached:
            return True
        held = store.Store(os.path.join(self._options.ipam_dir, self._network))
        has_vip = any(source_vip.is_owner(held.owner(each)) for each in endpoint.addresses)
        return has_vip and not _is_pods(endpoint, self._network)

    def forget_source_vip(self) -> None:
        """A node that was once on an overlay would otherwise keep one address from its pods."""
        source_vip.forget(self._options.subnet_file)

    def sweep_if_due(self, network_id: UUID | None) -> None:
        """A new network is swept at once, to name the pods that it has lost."""
        is_new, self._swept_network = network_id != self._swept_network, network_id
        if self._sweeper.is_due() or (is_new and self._options.sweep_interval):
            self._note_lost(self._sweeper.sweep())
        cached = runtime_cache.attachments(self._network) if self._lost else {}
        # The runtime keeps its own record until the pod's DEL, also once a sweep has removed ours.
        self._lost = {
            name: lost for name, lost in self._lost.items() if name in cached or _has_files(*lost)
        }

    def _note_lost(self, dead: list[tuple[Location, Holder]] | None) -> None:
        if dead is None:
            return
        still_dead = {pod.container for _, pod in dead}
        for name, lost in list(self._lost.items()):
            if name not in still_dead and _has_files(*lost):  # It has been added again.
                del self._lost[name]
        for location, pod in dead:
            if pod.reservations and pod.container not in self._lost:
                address = _first_address(pod)
                log.warning("pod %s (%s) has lost its endpoint; delete it", pod.container, address)
                self._lost[pod.container] = location, pod


def reserve_source_vip(
    client: hns.Client,
    data_directory: str,
    network: str,
    subnet_file: str,
    subnet: Prefix,
    earlier: Address | None = None,
) -> Address:
    if earlier and earlier in subnet and earlier == source_vip.noted(subnet_file):
        held = store.Store(os.path.join(data_directory, network)).owner(earlier)
        if source_vip.is_owner(held):
            return earlier

    def look() -> source_vip.InUse:
        endpoints = client.endpoint_summaries()
        pods = (each for each in endpoints if _is_pods(each, network))
        return source_vip.InUse(
            {address for each in pods for address in each.addresses},
            {address for each in endpoints for address in each.addresses},
        )

    return source_vip.reserve(data_directory, network, subnet_file, subnet, look, earlier)


def _is_pods(endpoint: hns.EndpointSummary, network: str) -> bool:
    return endpoint.name.endswith(f"_{network}")


def _first_address(pod: Holder) -> Address:
    return min(pod.reservations, key=lambda address: address.version)


def _has_files(location: Location, pod: Holder) -> bool:
    held = store.Store(location.store)
    is_reserved = any(held.owner(address) == owner for address, owner in pod.reservations.items())
    return is_reserved or os.path.exists(pod.record_path)
