"""host-local's files, byte for byte upstream's, so that Go and Python can share a directory."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ipaddress import ip_address

from cni import files
from cni.config import Address
from cni.request import Owner

DEFAULT_DIRECTORY = files.on_system_drive("/var/lib/cni/networks")
ATTACHMENT_LOCKS = ".attachments.lock"
NOBODY = Owner("", "")  # Of a file that is empty, garbled or unreadable.

_LOCK = "lock"
_DRAFT = ".reservation.new"
_LONGEST_OWNER = 4096
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_SEPARATOR = "\r\n"  # On Linux too.
_COLON = "_" if sys.platform == "win32" else ":"


class Store:
    """One network's reservations. To change them, get one from `locked`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def owners(self) -> dict[Address, Owner]:
        return self._owners(b"")

    def held_by(self, owner: Owner) -> list[Address]:
        found = self._owners(os.fsencode(owner.container_id))
        return [address for address, its_owner in found.items() if its_owner == owner]

    def has(self, address: Address) -> bool:
        return os.path.lexists(self._path(address))

    def owner(self, address: Address) -> Owner:
        return _owner_in(_content(self._path(address)))

    def reserved_at(self, address: Address) -> float:
        return os.path.getmtime(self._path(address))

    def reserve(self, address: Address, owner: Owner, set_index: int) -> None:
        files.overwrite(self._cursor_path(set_index), str(address).encode(), 0o600)
        self._create(address, os.fsencode(_SEPARATOR.join(owner)))

    def set_aside(self, address: Address) -> None:
        """For an address that is in use by an unknown owner."""
        self._create(address, b"")

    def discard_draft(self) -> None:
        files.remove(os.path.join(self._directory, _DRAFT))

    def release(self, address: Address) -> None:
        files.remove(self._path(address))

    def last_reserved(self, set_index: int) -> Address | None:
        content = files.read(self._cursor_path(set_index)) or b""
        return _parse_address(content.decode(errors="replace").strip())

    def _create(self, address: Address, content: bytes) -> None:
        # A crash must not leave a reservation without its owner, which no DEL could find.
        draft = os.path.join(self._directory, _DRAFT)
        files.create_whole(self._path(address), content, 0o600, draft=draft)

    def _owners(self, mention: bytes) -> dict[Address, Owner]:
        """The format has no index, so every file is read. Those that mention this are parsed."""
        prefix = os.path.join(self._directory, "")
        return {
            address: _owner_in(content)
            for name in files.names_in(self._directory)
            # Windows will not let a locked file be read.
            if name != _LOCK and mention in (content := _content(prefix + name))
            if (address := _parse_address(name.replace(_COLON, ":")))
        }

    def _path(self, address: Address) -> str:
        return os.path.join(self._directory, str(address).replace(":", _COLON))

    def _cursor_path(self, set_index: int) -> str:
        return os.path.join(self._directory, f"last_reserved_ip.{set_index}")


@contextmanager
def locked(directory: str) -> Iterator[Store]:
    files.make_directories(directory)
    with files.locked(os.path.join(directory, _LOCK)):
        yield Store(directory)


def attachment_lock(
    data_directory: str, network: str, container_id: str, *, wait: bool = True, layer: int = 0
) -> AbstractContextManager[int]:
    """Held while a reservation may lack its endpoint. Take it before the store's own lock."""
    files.make_directories(data_directory)
    # A byte for each attachment, so that there are no lock files to clear away.
    byte = layer << 32 | zlib.crc32(os.fsencode(f"{network}/{container_id}"))
    return files.locked(os.path.join(data_directory, ATTACHMENT_LOCKS), byte, wait=wait)


def _content(path: str) -> bytes:
    """One bad file must not stop every pod, so it counts as empty."""
    try:
        descriptor = os.open(path, _READ)
        try:
            return os.read(descriptor, _LONGEST_OWNER)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in files.SHORTAGES:
            raise
        return b""


def _owner_in(content: bytes) -> Owner:
    """Old files name no interface."""
    container_id, _, ifname = os.fsdecode(content.strip().strip(b"\0")).partition(_SEPARATOR)
    is_legible = re.fullmatch(r"[\w.-]+", container_id, re.ASCII) and ifname.isprintable()
    return Owner(container_id, ifname) if is_legible else NOBODY


def _parse_address(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
