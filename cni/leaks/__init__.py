"""Pods that died with no DEL. ADD reclaims them here; the daemon's sweep uses the same ledger."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from cni import saved_config
from cni.config import Address
from cni.ipam import known_stores, locking, store
from cni.leaks.ledger import Ledger, System
from cni.leaks.traces import Holder
from cni.request import Owner, Request

if TYPE_CHECKING:
    import hns

_LONGEST_ADD_SECONDS = 60  # Of Go's plugins, which hold no lock that would show it running.


def system(client: "hns.Client | None") -> System:
    if client:
        from cni.leaks.windows import WindowsPods

        return WindowsPods(client)
    from cni.leaks.linux import LinuxPods

    return LinuxPods()


def reclaimable(request: Request) -> set[Address]:
    return {address for pod in _dead(_ledger(request)) for address in pod.reservations}


def reclaim(request: Request) -> bool:
    """Remove the network's dead pods. Return whether that may have freed an address."""
    ledger = _ledger(request)
    dead = _dead(ledger)
    try:
        freed = [address for pod in ledger.remove(dead) for address in pod.reservations]
    except OSError as error:  # The others have gone, and one address is enough.
        request.warn(f"a dead pod could not be removed: {error}")
        return True
    if freed:
        request.warn(f"reclaimed {len(freed)} addresses from pods that ended with no DEL")
    return bool(freed)


def collect(request: Request, keep: set[Owner], in_use: Collection[Address]) -> None:
    """GC's removal of whole pods. On Windows, a pod's rules have gone with its endpoint."""
    if not request.on_windows and locking.uses_host_local(request, locking.Layer.INTERFACE):
        _ledger(request).collect({owner.container_id for owner in keep}, in_use)


def containers_with_addresses(request: Request) -> set[str]:
    if not locking.uses_host_local(request, locking.Layer.INTERFACE):
        return set()
    owners = store.Store(known_stores.location_of(request).store).owners()
    return {owner.container_id for owner in owners.values()}


def _dead(ledger: Ledger) -> list[Holder]:
    leaked = ledger.leaked()
    return [pod for pod in leaked if pod.add_is_visible or ledger.age(pod) > _LONGEST_ADD_SECONDS]


def _ledger(request: Request) -> Ledger:
    location, client = known_stores.location_of(request), request.hns_client
    if not location.saved_directory:  # Earlier pods may have come by way of the flannel plugin.
        default = os.path.abspath(saved_config.DEFAULT_DIRECTORY)
        location = location._replace(saved_directory=default)
    if request.on_windows and client is None:
        import hns

        client = hns.Client()
    return Ledger(location, system(client))
