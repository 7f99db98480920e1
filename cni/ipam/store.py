"""host-local's files, byte for byte upstream's, so that Go and Python can share a directory."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from cni import files
from cni.config import Address
from cni.request import Owner

DEFAULT_DIRECTORY = "/var/lib/cni/networks"

_SEPARATOR = "\r\n"  # On Linux too.
_COLON = "_" if sys.platform == "win32" else ":"


class Store:
    """One network's reservations. Get one from `locked`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def owners(self) -> dict[Address, Owner]:
        """Old files name no interface. A file that cannot be read has an empty owner."""
        found = {}
        for name in os.listdir(self._directory):
            if address := _parse_address(name.replace(_COLON, ":")):
                content = b""
                with suppress(OSError):
                    content = files.read(os.path.join(self._directory, name)) or b""
                container_id, _, ifname = os.fsdecode(content.strip()).partition(_SEPARATOR)
                found[address] = Owner(container_id, ifname)
        return found

    def reserve(self, address: Address, owner: Owner, set_index: int) -> None:
        files.replace(self._cursor_path(set_index), str(address).encode(), 0o600)
        files.create(self._path(address), os.fsencode(_SEPARATOR.join(owner)), 0o600)

    def release(self, address: Address) -> None:
        files.remove(self._path(address))

    def last_reserved(self, set_index: int) -> Address | None:
        content = files.read(self._cursor_path(set_index)) or b""
        return _parse_address(content.decode(errors="replace").strip())

    def _path(self, address: Address) -> str:
        return os.path.join(self._directory, str(address).replace(":", _COLON))

    def _cursor_path(self, set_index: int) -> str:
        return os.path.join(self._directory, f"last_reserved_ip.{set_index}")


@contextmanager
def locked(directory: str) -> Iterator[Store]:
    os.makedirs(directory, 0o755, exist_ok=True)
    with files.locked(os.path.join(directory, "lock")):
        yield Store(directory)


def _parse_address(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
