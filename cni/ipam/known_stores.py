"""The stores that ADDs have used, noted beside subnet.env so that the daemon can sweep them."""

import json
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from cni import files
from cni.ipam import claims, store
from cni.request import Request

SUFFIX = ".stores.jsonl"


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


def note(subnet_file: str, request: Request) -> None:
    location, namespace = location_of(request), network_namespace()
    if read(subnet_file).get(location) != namespace:
        # Appended, so that parallel ADDs lose no line. The newline first ends a torn one.
        with open(claims.beside(subnet_file, SUFFIX), "ab", opener=_private) as file:
            file.write(b"\n" + json.dumps([*location, namespace]).encode())


def read(subnet_file: str) -> dict[Location, int]:
    """The recorded stores, each with the network namespace in which its latest ADD ran."""
    found = {}
    for line in (files.read(claims.beside(subnet_file, SUFFIX)) or b"").splitlines():
        with suppress(ValueError, TypeError):
            *names, namespace = json.loads(line)
            found[Location(*map(str, names))] = int(namespace)
    return found


def network_namespace() -> int:
    return os.stat("/proc/thread-self/ns/net").st_ino if sys.platform == "linux" else 0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
