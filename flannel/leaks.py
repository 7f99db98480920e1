"""Finding and freeing reservations that no pod has, for the daemon's sweep and `pyflannel ipam`."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import hns
from cni.config import Address
from cni.ipam import source_vip, store
from cni.request import Owner

IsLive = Callable[[Address | None, Owner], bool]  # Either one is enough.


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

    @contextmanager
    def orphans(self, owners: Mapping[Address, Owner]) -> Iterator[Orphans]:
        """Those that do not live. Inside the block, our plugins cannot touch the idle ones.

        Go's plugins take no lock, so give one of their ADDs time to finish before freeing any.
        """
        suspects, idle = self._unattached(owners), set()
        with ExitStack() as locks:
            for container in {owner.container_id for owner in suspects.values()}:
                with suppress(BlockingIOError):
                    where = (self._data_directory, self._network, container)
                    locks.enter_context(store.attachment_lock(*where, wait=False))
                    idle.add(container)
            busy = {a: owner for a, owner in suspects.items() if owner.container_id not in idle}
            # Again, since an ADD may have finished between the first look and the lock.
            yield Orphans(self._unattached({a: suspects[a] for a in suspects.keys() - busy}), busy)

    def release(self, leaked: Collection[tuple[Address, Owner]]) -> dict[Address, Owner]:
        """Call inside `orphans`. Returns those that had not changed hands, and so were freed."""
        if not leaked:
            return {}
        with store.locked(self.directory) as files:
            freed = dict(files.owners().items() & leaked)
            for address in freed:
                files.release(address)
        return freed

    def _unattached(self, owners: Mapping[Address, Owner]) -> dict[Address, Owner]:
        pods = {a: owner for a, owner in owners.items() if not source_vip.is_owner(owner)}
        if not pods:
            return {}
        is_live = self._look()
        return {address: owner for address, owner in pods.items() if not is_live(address, owner)}


def live_in_hns(client: hns.Client, network: str) -> IsLive:
    endpoints = client.endpoint_summaries()
    addresses = {address for endpoint in endpoints for address in endpoint.addresses}
    names = {endpoint.name for endpoint in endpoints}
    return lambda address, owner: address in addresses or f"{owner.container_id}_{network}" in names
