"""What ADD and DEL note under /run, so that pods' rules can be checked and rebuilt."""

import json
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from ipaddress import ip_address, ip_interface, ip_network
from typing import NamedTuple

from cni import files
from cni.config import Address
from vxlan import netns
from vxlan.firewall.pod_nat import PodNat
from vxlan.port_mapping import PortMapping

DIRECTORY = "/run/flannel/pods"  # The daemon's container has /run/flannel.
_SUFFIX, _LOCALNET = ".json", "localnet-"
_FLUSHED = "flushed"  # A folder, since it gains a file for each address, and every ADD lists ours.


class Record(NamedTuple):
    nat: PodNat
    holder: str  # The pod, as an error names it.
    fingerprint: str = ""  # Of its chains, as the kernel held them right after they were written.


class Records:
    """The files for this network namespace, whose rules and flows they describe."""

    def __init__(self) -> None:
        self.directory = os.path.join(DIRECTORY, str(netns.current_inode()))

    def locked(self, *, wait: bool = True) -> AbstractContextManager[int]:
        """Take the lock that is needed to change pods' rules or records."""
        files.make_directories(self.directory, 0o700)
        return files.locked(self._path("lock"), wait=wait)

    def pods(self) -> set[str]:
        names = files.names_in(self.directory)
        return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}

    def load(self, key: str, *, with_any_port: Collection[int] = ()) -> Record | None:
        """Read a pod's record. None if it is missing or corrupt, or has none of these ports."""
        try:
            saved = json.loads(files.read(self._path(key + _SUFFIX)) or b"")
            if with_any_port and all(each[1] not in with_any_port for each in saved["forwards"]):
                return None
            exceptions = saved["exceptions"]
            nat = PodNat(
                key,
                [ip_interface(each) for each in saved["addresses"]],
                None if exceptions is None else [ip_network(each) for each in exceptions],
                [
                    PortMapping(int(protocol), int(port), int(pod_port), host and ip_address(host))
                    for protocol, port, pod_port, host in saved["forwards"]
                ],
                bytes.fromhex(saved["mac"]),
                [ip_network(each) for each in saved["networks"]],
                bool(saved.get("serves_localhost")),
            )
            return Record(nat, saved["holder"], saved["fingerprint"])
        except (ValueError, TypeError, LookupError):
            return None

    def save(self, record: Record) -> None:
        nat, holder, fingerprint = record
        saved = nat._asdict() | {"mac": nat.mac.hex(), "holder": holder, "fingerprint": fingerprint}
        files.replace(self._path(nat.key + _SUFFIX), json.dumps(saved, default=str).encode(), 0o600)

    def remove(self, key: str) -> None:
        path = self._path(key + _SUFFIX)
        files.remove(files.draft_of(path))
        files.remove(path)

    def remove_all(self) -> None:
        for directory in (self._path(_FLUSHED), self.directory):
            for name in files.names_in(directory):
                files.remove(os.path.join(directory, name))
            with suppress(OSError):  # Missing.
                os.rmdir(directory)
        with suppress(OSError):  # Another network namespace has files here.
            os.rmdir(DIRECTORY)

    def shared_fingerprint(self) -> str:
        """The saved fingerprint of the chains that all pods share."""
        return (files.read(self._path("shared")) or b"").decode(errors="replace")

    def save_shared_fingerprint(self, fingerprint: str) -> None:
        files.replace(self._path("shared"), fingerprint.encode(), 0o600)

    def note_flushed(self, address: Address) -> None:
        """Record that the address's pod is gone, and that its flows have been flushed."""
        for directory in (self.directory, self._path(_FLUSHED)):
            files.make_directories(directory, 0o700)
        files.overwrite(self._path(f"{_FLUSHED}/{address}"), b"", 0o600)

    def take_flushed(self, address: Address) -> bool:
        """Remove the note that `note_flushed` left. Return whether there was one."""
        with suppress(OSError):
            os.unlink(self._path(f"{_FLUSHED}/{address}"))
            return True
        return False

    def note_localnet(self, link_name: str) -> None:
        """Record that it is we who turn on this link's route_localnet."""
        files.overwrite(self._path(_LOCALNET + link_name), b"", 0o600)

    def localnet_links(self) -> list[str]:
        names = files.names_in(self.directory)
        return [name.removeprefix(_LOCALNET) for name in names if name.startswith(_LOCALNET)]

    def forget_localnet(self, link_name: str) -> None:
        files.remove(self._path(_LOCALNET + link_name))

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)
