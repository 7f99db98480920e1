"""host-local's files, byte for byte upstream's, so that Go and Python can share a directory."""

import hashlib
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from ipaddress import ip_address

from cni import files
from cni.config import Address
from cni.request import Owner

DEFAULT_DIRECTORY = files.on_system_drive("/var/lib/cni/networks")
ATTACHMENT_LOCKS = ".attachments.lock"
NAMESPACE_NOTE = "netns"
NOBODY = Owner("", "")  # Of a file that is empty, garbled or unreadable.

_LOCK = "lock"
_CURSOR = "last_reserved_ip."
_MARK = "pod."  # Go reads no name but an address's as a reservation.
_ADDRESS_LAYER, _SWEEP_LAYER = 254, 255
_DRAFT = ".reservation.new"
_LONGEST_OWNER = 4096
_CONTAINER_ID = re.compile(r"[\w.-]+", re.ASCII)
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_SEPARATOR = "\r\n"  # On Linux too.
_COLON = "_" if sys.platform == "win32" else ":"


class Store:
    """One network's reservations. To change them, get one from `locked`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def owners(self) -> dict[Address, Owner]:
        return self._owners(b"")

    def owners_by_name(self) -> dict[str, Owner]:
        """Each reservation's owner by file name. It parses no address, so it is quick."""
        return {name: _owner_in(content) for name, content in self._contents()}

    def held_by(self, owner: Owner) -> list[Address]:
        found = self._owners(os.fsencode(owner.container_id))
        return [address for address, its_owner in found.items() if its_owner == owner]

    def has(self, address: Address) -> bool:
        return os.path.lexists(self.path(address))

    def owner(self, address: Address) -> Owner:
        return _owner_in(_content(self.path(address)))

    def reserve(self, address: Address, owner: Owner, set_index: int) -> None:
        files.overwrite(self._cursor_path(set_index), str(address).encode(), 0o600)
        # A crash must not leave a reservation without its owner, which no DEL could find.
        content, draft = os.fsencode(_SEPARATOR.join(owner)), os.path.join(self._directory, _DRAFT)
        files.create_whole(self.path(address), content, 0o600, draft=draft)

    def mark(self, owner: Owner) -> None:
        """Note that a pod's ADD reserves for this owner, so that a sweep may free it.

        The content is a reservation's, so a DEL by Go's host-local removes the mark too.
        """
        with suppress(FileExistsError):
            files.create(self._mark_path(owner), os.fsencode(_SEPARATOR.join(owner)), 0o600)

    def unmark(self, owner: Owner) -> None:
        files.remove(self._mark_path(owner))

    def marked(self, known: Iterable[Owner] = ()) -> set[Owner]:
        """The owners that have a mark.

        A power cut can empty a mark's file. Its name still identifies an owner that is `known`.
        """
        paths = self._mark_paths()
        candidates = {*known, *(_owner_in(_content(path)) for path in paths)}
        return {owner for owner in candidates if self._mark_path(owner) in paths}

    def discard_marks(self, kept: Iterable[Owner]) -> None:
        for path in self._mark_paths() - set(map(self._mark_path, kept)):
            files.remove(path)

    def discard_draft(self) -> None:
        files.remove(os.path.join(self._directory, _DRAFT))

    def release(self, address: Address) -> None:
        files.remove(self.path(address))

    def last_reserved(self, set_index: int) -> Address | None:
        content = files.read(self._cursor_path(set_index)) or b""
        return _parse_address(content.decode(errors="replace").strip())

    def _owners(self, mention: bytes) -> dict[Address, Owner]:
        """The format has no index, so every file is read. Those that mention this are parsed."""
        return {
            address: _owner_in(content)
            for name, content in self._contents()
            if mention in content and (address := parse_name(name))
        }

    def _contents(self) -> Iterator[tuple[str, bytes]]:
        prefix = os.path.join(self._directory, "")
        for name in files.names_in(self._directory):
            # Windows will not let a locked file be read.
            if not name.startswith((_LOCK, _CURSOR, _MARK, _DRAFT, NAMESPACE_NOTE)):
                yield name, _content(prefix + name)

    def _mark_paths(self) -> set[str]:
        names = files.names_in(self._directory)
        return {os.path.join(self._directory, name) for name in names if name.startswith(_MARK)}

    def _mark_path(self, owner: Owner) -> str:
        digest = hashlib.sha256(os.fsencode("/".join(owner))).hexdigest()
        return os.path.join(self._directory, _MARK + digest[:32])

    def path(self, address: Address) -> str:
        return os.path.join(self._directory, str(address).replace(":", _COLON))

    def _cursor_path(self, set_index: int) -> str:
        return os.path.join(self._directory, f"{_CURSOR}{set_index}")


@contextmanager
def locked(directory: str) -> Iterator[Store]:
    files.make_directories(directory)
    with files.locked(os.path.join(directory, _LOCK)):
        yield Store(directory)


def attachment_lock(
    data_directory: str, network: str, container_id: str, *, wait: bool = True, layer: int = 0
) -> AbstractContextManager[int]:
    """Lock one attachment, for as long as its reservation may lack an endpoint.

    Take this lock before the store's own lock.
    """
    files.make_directories(data_directory)
    # A byte for each attachment, so that there are no lock files to clear away.
    byte = layer << 32 | zlib.crc32(os.fsencode(f"{network}/{container_id}"))
    return files.locked(os.path.join(data_directory, ATTACHMENT_LOCKS), byte, wait=wait)


def address_lock(data_directory: str, address: Address) -> AbstractContextManager[int]:
    """Lock an address for all networks. Raises BlockingIOError if it is locked already."""
    return attachment_lock(data_directory, "", str(address), wait=False, layer=_ADDRESS_LAYER)


def sweep_lock(data_directory: str, network: str) -> AbstractContextManager[int]:
    """Let one sweep at a time take dead pods' attachment locks.

    Otherwise a sweep would see the other sweep's locks, and think that those pods are busy.
    """
    return attachment_lock(data_directory, network, "", layer=_SWEEP_LAYER)


def _content(path: str) -> bytes:
    """Read a reservation. An unreadable file counts as empty, or it would stop every pod."""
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
    """Parse a reservation's owner. Old files name no interface."""
    container_id, _, ifname = os.fsdecode(content.strip().strip(b"\0")).partition(_SEPARATOR)
    is_legible = _CONTAINER_ID.fullmatch(container_id) and ifname.isprintable()
    return Owner(container_id, ifname) if is_legible else NOBODY


def parse_name(name: str) -> Address | None:
    return _parse_address(name.replace(_COLON, ":"))


def _parse_address(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
