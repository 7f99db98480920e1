"""The stores that ADDs have used, and the network namespace in which each store's pods are."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from cni import files
from cni.ipam import claims, store
from cni.request import Request

SUFFIX = ".stores.jsonl"  # Beside subnet.env, so that the daemon can sweep them.
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Location(NamedTuple):
    """Where one network's pods have their files."""

    network: str
    data_directory: str  # host-local's.
    saved_directory: str  # The flannel plugin's. Empty if pods are attached without it.

    @property
    def store(self) -> str:
        return os.path.join(self.data_directory, self.network)


def location_of(request: Request) -> Location:
    directory = request.config["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY)
    saved = request.saved_directory and os.path.abspath(request.saved_directory)
    return Location(request.network, os.path.abspath(directory), saved)


def note(request: Request) -> None:
    location = location_of(request)
    if not request.on_windows:
        _note_namespace(location)
    if request.hns_client and not request.subnet_file:  # A library call, and not the node's.
        return
    try:
        _list(claims.subnet_file(request), location)
    except OSError as error:
        # subnet.env may be read-only to plugins. Saved configs name their stores too.
        if error.errno in files.SHORTAGES:
            raise


def read(subnet_file: str) -> set[Location]:
    found = set()
    for line in (files.read(claims.beside(subnet_file, SUFFIX)) or b"").splitlines():
        with suppress(ValueError, TypeError):
            found.add(Location(*map(str, json.loads(line))))
    return found


def is_attached_here(location: Location) -> bool | None:
    """Whether the store's latest ADD ran in this network namespace.

    None if none of our plugins has added a pod to the store since the node started.
    """
    noted = (files.read(_note_path(location)) or b"").split()
    if not noted:
        return None
    here = _namespace().split()
    return noted == here if noted[0] == here[0] else None


def _list(subnet_file: str, location: Location) -> None:
    path, line = claims.beside(subnet_file, SUFFIX), json.dumps(location).encode()
    if line not in (files.read(path) or b"").splitlines():
        files.make_directories(os.path.dirname(subnet_file))
        # Appended, so that parallel ADDs lose no line. The newline first ends a torn one.
        with open(path, "ab", opener=_private) as file:
            file.write(b"\n" + line)


def _note_namespace(location: Location) -> None:
    """The note is in the store, so that whoever can free an address can read it."""
    if files.read(_note_path(location)) != (namespace := _namespace()):
        files.make_directories(location.store)
        files.overwrite(_note_path(location), namespace, 0o600)


def _note_path(location: Location) -> str:
    return os.path.join(location.store, store.NAMESPACE_NOTE)


def _namespace() -> bytes:
    """An inode names a namespace only until the next boot."""
    from vxlan import netns  # Linux alone has notes.

    return b"%s %d" % ((files.read(_BOOT_ID) or b"unknown").strip(), netns.current_inode())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
