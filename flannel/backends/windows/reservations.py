"""The daemon's part in host-local's store: the source VIP, and addresses that have leaked."""

import logging
import os
import time
from typing import Any
from uuid import UUID

import hns
from cni.config import Address, Prefix
from cni.ipam import source_vip, store
from cni.plugins import flannel
from cni.request import Owner
from flannel import leaks

log = logging.getLogger(__name__)


class Reservations:
    def __init__(self, client: hns.Client, network: str, directory: str, seconds: float) -> None:
        self._client, self._network, self._data_directory = client, network, directory
        self._ledger, self._seconds = leaks.Ledger(directory, network, self._look), seconds
        self._source_vip: Address | None = None
        self._swept: tuple[UUID | None, float] | None = None
        self._orphaned_at: dict[tuple[Address, Owner], float] = {}
        self._lost: dict[str, Address] = {}

    def status(self) -> dict[str, Any]:
        lost = {container: str(address) for container, address in self._lost.items()}
        return {"sourceVip": str(self._source_vip or ""), "lostPods": lost}

    def keep_source_vip(self, subnet: Prefix) -> None:
        address = reserve_source_vip(
            self._client, self._data_directory, self._network, subnet, self._source_vip
        )
        if address != self._source_vip:
            log.info("kube-proxy's source VIP is %s", address)
        self._source_vip = address

    def sweep_if_due(self, network_id: UUID | None) -> None:
        """containerd never sends GC. A new network is swept at once, to name the pods it lost."""
        now, (swept_id, swept_at) = time.monotonic(), self._swept or (None, 0.0)
        if self._seconds and (network_id != swept_id or now - swept_at >= self._seconds):
            self._swept = (network_id, now)
            try:
                self._sweep(now)
            except (hns.HnsError, OSError) as error:
                log.warning("cannot look for leaked addresses: %s", error)
        reserved = {owner.container_id for _, owner in self._orphaned_at}
        self._lost = {c: a for c, a in self._lost.items() if c in reserved or _awaits_del(c)}

    def _sweep(self, now: float) -> None:
        """Frees an address the second time that it is found without an endpoint.

        Once would do for our plugins, which hold the attachment's lock; Go's take none.
        """
        orphans = self._ledger.orphans(self._ledger.owners()).idle
        for address, (container, _) in orphans.items():
            if container and container not in self._lost:
                log.warning("pod %s (%s) has lost its endpoint; delete it", container, address)
                self._lost[container] = address
        self._orphaned_at = {key: self._orphaned_at.get(key, now) for key in orphans.items()}
        due = dict(key for key, at in self._orphaned_at.items() if now - at >= self._seconds)
        for address, owner in self._ledger.release(due).items():
            log.info("freed %s, which %s held", address, owner.container_id or "nobody")
            del self._orphaned_at[address, owner]

    def _look(self) -> leaks.IsLive:
        is_live = leaks.live_in_hns(self._client, self._network)
        # By name alone: a lost pod's address may have gone to another since.
        self._lost = {c: a for c, a in self._lost.items() if not is_live(None, Owner(c, ""))}
        return is_live


def reserve_source_vip(
    client: hns.Client,
    data_directory: str,
    network: str,
    subnet: Prefix,
    earlier: Address | None = None,
) -> Address:
    if earlier and earlier in subnet:
        held = store.Store(os.path.join(data_directory, network)).owner(earlier)
        if source_vip.is_owner(held):
            return earlier
    in_use = {address for each in client.endpoint_summaries() for address in each.addresses}
    return source_vip.reserve(data_directory, network, subnet, in_use, earlier)


def _awaits_del(container: str) -> bool:
    """The flannel plugin keeps a record from a pod's ADD until its DEL."""
    return os.path.exists(os.path.join(flannel.DEFAULT_DIRECTORY, container))
