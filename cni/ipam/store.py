"""host-local's files, byte for byte upstream's, so that Go and Python can share a directory."""

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from ipaddress import ip_address

from cni import files
from cni.config import Address
from cni.request import Owner

DEFAULT_DIRECTORY = "/var/lib/cni/networks"

_SEPARATOR = "\r\n"  # On Linux too.
_COLON = "_" if sys.platform == "win32" else ":"


class Store:
    """One network's reservations. To change them, get one from `locked`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def owners(self) -> dict[Address, Owner]:
        names = os.listdir(self._directory) if os.path.isdir(self._directory) else []
        addresses = ((_parse_address(name.replace(_COLON, ":")), name) for name in names)
        return {
            address: _owner_in(os.path.join(self._directory, name))
            for address, name in addresses
            if address
        }

    def owner(self, address: Address) -> Owner:
        return _owner_in(self._path(address))

    def is_torn(self, address: Address) -> bool:
        """Empty or all zeros, as a power cut or a full disk leaves a file."""
        with suppress(OSError):
            return not (files.read(self._path(address)) or b"").strip(b"\0 \r\n")
        return False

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


def attachment_lock(
    data_directory: str, network: str, container_id: str, *, wait: bool = True
) -> AbstractContextManager[None]:
    """Held while a reservation may lack its endpoint. Take it before the store's own lock."""
    os.makedirs(data_directory, 0o755, exist_ok=True)
    # A byte for each attachment, so that there are no lock files to clear away.
    byte = zlib.crc32(os.fsencode(f"{network}/{container_id}"))
    return files.locked(os.path.join(data_directory, ".attachments.lock"), byte, wait=wait)


def _owner_in(path: str) -> Owner:
    """Old files name no interface. A file that cannot be read has an empty owner."""
    content = b""
    with suppress(OSError):
        content = files.read(path) or b""
    container_id, _, ifname = os.fsdecode(content.strip().strip(b"\0")).partition(_SEPARATOR)
    return Owner(container_id, ifname)


def _parse_address(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
