"""What a network's pods have left in files, which is the proof that a pod's ADD made them."""

import os
from contextlib import suppress
from typing import NamedTuple

from cni import files, runtime_cache
from cni.config import Address, Field
from cni.errors import CniError
from cni.ipam import source_vip, store
from cni.ipam.known_stores import Location
from cni.request import Owner
from cni.runtime_cache import Attachment
from cni.saved_config import load_record

_USUAL_IFNAME = "eth0"  # A saved config does not name the interface.


class Holder(NamedTuple):
    """One container's traces on one network. It need not be a pod."""

    container: str
    reservations: dict[Address, Owner]
    marked: frozenset[Owner]  # The attachments that our own plugins made.
    record_path: str  # Of its saved config, even a torn one. Empty if it has none.
    record: Field
    cached: Attachment

    @property
    def is_pod(self) -> bool:
        """Whether a pod's ADD left these traces, and not a direct call of host-local."""
        return bool(self.marked or self.record_path or self.cached.has_interface)

    @property
    def owners(self) -> set[Owner]:
        known = {*self.reservations.values(), *self.marked}
        return known or {Owner(self.container, self.cached.ifname or _USUAL_IFNAME)}

    @property
    def add_is_visible(self) -> bool:
        """Whether we can tell that the pod's ADD has ended.

        Our plugins hold a lock during ADD, and the runtime writes its cache after ADD.
        """
        return bool(self.marked or self.cached.has_interface)


def remove(location: Location, holder: Holder) -> None:
    """The saved config goes last, since it is how a second attempt knows the pod."""
    if os.path.isdir(location.store):
        with store.locked(location.store) as held:
            for address, owner in holder.reservations.items():
                if held.owner(address) == owner:
                    held.release(address)
            for owner in holder.marked:
                held.unmark(owner)
    if holder.record_path:
        files.remove(files.draft_of(holder.record_path))
        files.remove(holder.record_path)


def read(location: Location) -> list[Holder]:
    reserved: dict[str, dict[Address, Owner]] = {}
    marked: dict[str, set[Owner]] = {}
    if os.path.isdir(location.store):
        with store.locked(location.store) as held:  # Windows cannot delete a file being read.
            owners = held.owners()
            guessed = (Owner(name, _USUAL_IFNAME) for name in _names(location.saved_directory))
            for owner in held.marked([*owners.values(), *guessed]):
                marked.setdefault(owner.container_id, set()).add(owner)
        for address, owner in owners.items():
            if not source_vip.is_owner(owner):
                reserved.setdefault(owner.container_id, {})[address] = owner
    saved = _saved(location, {*reserved, *marked})
    cached = runtime_cache.attachments(location.network)
    return [
        Holder(
            container,
            reserved.get(container, {}),
            frozenset(marked.get(container, ())),
            os.path.join(location.saved_directory, container) if container in saved else "",
            saved.get(container, Field(None)),
            cached.get(container, Attachment()),
        )
        for container in sorted({*reserved, *marked, *saved})
    ]


def saved_locations(saved_directory: str) -> set[Location]:
    """The stores that the saved configs in this directory name."""
    records = _records(saved_directory).values()
    return set(filter(None, (_location(record, saved_directory) for record in records)))


def _saved(location: Location, in_store: set[str]) -> dict[str, Field]:
    """The saved configs of this store's pods, by container.

    A power cut can corrupt a saved config, most often by emptying it. Its name is still the pod's.
    """
    directory = location.saved_directory
    return {
        container: record
        for container, record in _records(directory).items()
        if _location(record, directory) == location
        or (not record and (container in in_store or _is_empty(directory, container)))
    }


def _records(directory: str) -> dict[str, Field]:
    paths = {name: os.path.join(directory, name) for name in _names(directory)}
    return {name: load_record(path) for name, path in paths.items() if os.path.isfile(path)}


def _names(directory: str) -> list[str]:
    """The files in the directory, without temporary files."""
    return [name for name in files.names_in(directory) if not name.startswith(".")]


def _location(record: Field, saved_directory: str) -> Location | None:
    """The store that a saved config names. None for another IPAM, whose DEL needs the config."""
    with suppress(CniError):
        if record["ipam"]["type"].value == "host-local":
            directory = record["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY)
            return Location(record["name"].text(), os.path.abspath(directory), saved_directory)
    return None


def _is_empty(directory: str, name: str) -> bool:
    return files.read(os.path.join(directory, name)) == b""
