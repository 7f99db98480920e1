"""Which pod each ADD gave its addresses to. A Pod's status says so only after the pod has started.

The files let a restarted enforcer know too. DEL removes its file, with or without an enforcer.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

import msgspec

from cni import files, policy_gate
from cni.policy_gate import RECORD_SUFFIX
from flannel.policy.model import Pod


class Record(msgspec.Struct, frozen=True):
    pod: str  # As namespace/name. Empty for a container that is not Kubernetes'.
    uid: str
    addresses: tuple[int, ...]

    def is_of(self, pod: Pod | None) -> bool:
        """A name can return with a new UID."""
        return pod is not None and (not self.uid or self.uid in pod.uids)


class Records:
    def __init__(self, subnet_file: str) -> None:
        self._directory = policy_gate.directory(subnet_file)
        self._held: dict[str, Record] = {}
        for name in self._names():
            with suppress(msgspec.DecodeError):  # Then the Pod's status will do.
                content = files.read(self._path(name)) or b""
                self._held[name] = msgspec.json.decode(content, type=Record)

    def put(self, name: str, record: Record) -> None:
        for other, old in list(self._held.items()):
            if other != name and not set(old.addresses).isdisjoint(record.addresses):
                self.remove(other)
        files.replace(self._path(name), msgspec.json.encode(record), 0o600)
        self._held[name] = record

    def remove(self, name: str) -> None:
        files.remove(self._path(name))
        self._held.pop(name, None)

    def forget_deleted(self) -> None:
        names = self._names()
        self._held = {name: record for name, record in self._held.items() if name in names}

    def attached(self, pods: Mapping[str, Pod]) -> dict[str, Collection[int]]:
        """Each pod's addresses. Removes the records of Pods that have gone."""
        found: dict[str, Collection[int]] = {}
        for name, record in list(self._held.items()):
            if record.is_of(pods.get(record.pod)):
                found[record.pod] = {*found.get(record.pod, ()), *record.addresses}
            elif record.pod:
                self.remove(name)
        return found

    def of_other_containers(self) -> list[int]:
        return [a for record in self._held.values() if not record.pod for a in record.addresses]

    def _names(self) -> set[str]:
        names = files.names_in(self._directory)
        return {name.removesuffix(RECORD_SUFFIX) for name in names if name.endswith(RECORD_SUFFIX)}

    def _path(self, name: str) -> str:
        return os.path.join(self._directory, name + RECORD_SUFFIX)
