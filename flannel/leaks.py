"""Finding and freeing reservations that no pod has, for the daemon's sweep and `pyflannel ipam`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import hns
from cni.config import Address
from cni.ipam import source_vip, store, turn
from cni.request import Owner

IsLive = Callable[[Address | None, Owner], bool]  # Either one is enough.

_BATCH_SIZE = 64  # Each lock is an open file.


class Orphans(NamedTuple):
    idle: dict[Address, Owner]
    busy: dict[Address, Owner]  # An ADD or a DEL is at work on these.


class Ledger:
    """One network's reservations. Each call of `look` asks the OS anew which of them live."""

    def __init__(self, data_directory: str, network: str, look: Callable[[], IsLive]) -> None:
        self._data_directory, self._network, self._look = data_directory, network, look
        self.directory = os.path.join(data_directory, network)

    def owners(self) -> dict[Address, Owner]:
        if not os.path.isdir(self.directory):
            return {}
        with store.locked(self.directory) as files:  # Windows cannot delete a file being read.
            return files.owners()

    def orphans(self, owners: Mapping[Address, Owner]) -> Orphans:
        """Those that do not live."""
        found = Orphans({}, {})
        for batch in _batches(self._unattached(owners)):
            with self._held_still(batch) as (idle, busy):
                found.idle.update(idle)
                found.busy.update(busy)
        return found

    def release(self, leaked: Mapping[Address, Owner]) -> dict[Address, Owner]:
        """Free those that still have this owner, and still do not live. Returns them.

        Go's plugins take no lock, so first give one of their ADDs time to finish.
        """
        freed = {}
        for batch in _batches(leaked):
            with self._held_still(batch) as (idle, _), store.locked(self.directory) as files:
                for address, owner in files.owners().items() & idle.items():
                    files.release(address)
                    freed[address] = owner
        return freed

    @contextmanager
    def _held_still(self, suspects: dict[Address, Owner]) -> Iterator[Orphans]:
        """Inside the block our plugins cannot touch the idle ones."""
        with ExitStack() as locks:
            containers = {owner.container_id for owner in suspects.values()}
            ours = {each for each in containers if self._try_to_lock(locks, each)}
            busy = {a: owner for a, owner in suspects.items() if owner.container_id not in ours}
            # Only a look under the lock counts: an ADD may have finished since any earlier one.
            yield Orphans(self._unattached({a: suspects[a] for a in suspects.keys() - busy}), busy)

    def _try_to_lock(self, locks: ExitStack, container: str) -> bool:
        where = (self._data_directory, self._network, container)
        try:
            for layer in turn.Layer:
                locks.enter_context(store.attachment_lock(*where, wait=False, layer=layer))
        except BlockingIOError:
            return False
        return True

    def _unattached(self, owners: Mapping[Address, Owner]) -> dict[Address, Owner]:
        pods = {a: owner for a, owner in owners.items() if not source_vip.is_owner(owner)}
        if not pods:
            return {}
        is_live = self._look()
        return {address: owner for address, owner in pods.items() if not is_live(address, owner)}


def _batches(owners: Mapping[Address, Owner]) -> Iterator[dict[Address, Owner]]:
    listed = list(owners.items())
    return (dict(listed[at : at + _BATCH_SIZE]) for at in range(0, len(listed), _BATCH_SIZE))


def live_in_hns(client: hns.Client, network: str) -> IsLive:
    endpoints = client.endpoint_summaries()
    addresses = {address for endpoint in endpoints for address in endpoint.addresses}
    names = {endpoint.name for endpoint in endpoints}
    return lambda address, owner: address in addresses or f"{owner.container_id}_{network}" in names
