"""The daemon's part in host-local's store: the source VIP, and addresses that have leaked."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from typing import Any
from uuid import UUID

import hns
from cni.config import Address, Prefix
from cni.ipam import source_vip, store
from cni.plugins import flannel
from cni.request import Owner

log = logging.getLogger(__name__)


class Reservations:
    def __init__(self, client: hns.Client, network: str, directory: str, seconds: float) -> None:
        self._client, self._network, self._data_directory = client, network, directory
        self._directory, self._seconds = os.path.join(directory, network), seconds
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
        owners = {}
        if os.path.isdir(self._directory):
            with store.locked(self._directory) as files:  # Windows cannot delete a file being read.
                owners = files.owners()
        with ExitStack() as locks:
            suspects, idle = self._orphans(owners), set()
            for container in {owner.container_id for owner in suspects.values()}:
                with suppress(BlockingIOError):  # An ADD or a DEL is at work on it.
                    where = (self._data_directory, self._network, container)
                    locks.enter_context(store.attachment_lock(*where, wait=False))
                    idle.add(container)
            orphans = self._orphans({a: o for a, o in suspects.items() if o.container_id in idle})
            for address, (container, _) in orphans.items():
                if container and container not in self._lost:
                    log.warning("pod %s (%s) has lost its endpoint; delete it", container, address)
                    self._lost[container] = address
            self._orphaned_at = {key: self._orphaned_at.get(key, now) for key in orphans.items()}
            self._release([k for k, at in self._orphaned_at.items() if now - at >= self._seconds])

    def _orphans(self, owners: dict[Address, Owner]) -> dict[Address, Owner]:
        pods = {a: owner for a, owner in owners.items() if not source_vip.is_owner(owner)}
        endpoints = self._client.endpoint_summaries() if pods else []
        addresses = {address for endpoint in endpoints for address in endpoint.addresses}
        names = {endpoint.name for endpoint in endpoints}
        self._lost = {c: a for c, a in self._lost.items() if f"{c}_{self._network}" not in names}
        return {
            address: owner
            for address, owner in pods.items()
            if address not in addresses and f"{owner.container_id}_{self._network}" not in names
        }

    def _release(self, leaked: list[tuple[Address, Owner]]) -> None:
        if not leaked:
            return
        with store.locked(self._directory) as files:
            for address, owner in files.owners().items() & leaked:
                files.release(address)
                log.info("freed %s, which %s held", address, owner.container_id or "nobody")
        for key in leaked:
            del self._orphaned_at[key]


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
