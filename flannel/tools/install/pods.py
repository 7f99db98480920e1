"""Our pods' files, on whatever network, for `uninstall`. Other makers' reservations stay."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from cni import files
from cni.config import Prefix
from cni.ipam import source_vip, store
from cni.ipam.known_stores import Location
from cni.leaks import traces
from cni.leaks.traces import Holder
from flannel.backends import sweep

HasOurName = Callable[[str, Holder], bool]  # Whether a live interface is named after the holder.


class Pod(NamedTuple):
    location: Location
    holder: Holder


class Lease(NamedTuple):
    """As far as it is known: a node may have no subnet.env, and its daemon may not be ours."""

    networks: list[Prefix]
    subnets: list[Prefix]


def locations(subnet_file: str, ipam_dir: str) -> list[Location]:
    """Every store that may have one of our pods."""
    names = [n for n in files.names_in(ipam_dir) if os.path.isdir(os.path.join(ipam_dir, n))]
    return sweep.locations(subnet_file, ipam_dir, names)


def find(
    stores: Collection[Location], networks: Collection[Prefix], has_our_name: HasOurName
) -> list[Pod]:
    """Live or dead: those that our plugins added, and those that Go's added to these networks."""

    def is_ours(location: Location, holder: Holder) -> bool:
        if holder.marked or has_our_name(location.network, holder):
            return True
        inside = (any(address in each for each in networks) for address in holder.reservations)
        return bool(holder.record_path) and (not networks or all(inside))

    return [Pod(each, h) for each in stores for h in traces.read(each) if is_ours(each, h)]


def remove_store(location: Location, networks: Collection[Prefix]) -> None:
    """Free the source VIP, and remove the store unless it still has a reservation."""
    if os.path.isdir(location.store):
        with store.locked(location.store) as held:
            for address, owner in held.owners().items():
                if owner == source_vip.OWNER and any(address in each for each in networks):
                    held.release(address)
            if held.owners():
                return
        for name in files.names_in(location.store):
            if name.startswith(
                ("lock", "last_reserved_ip.", ".reservation.", store.NAMESPACE_NOTE)
            ):
                files.remove(os.path.join(location.store, name))
        with suppress(OSError):
            os.rmdir(location.store)


def remove_locks(data_directories: Collection[str]) -> None:
    """Ours alone take these, and the launchers have gone."""
    for directory in data_directories:
        files.remove(os.path.join(directory, store.ATTACHMENT_LOCKS))
