"""What the container runtime's CNI library remembers of each ADD, such as the pod's name."""

import os
from contextlib import suppress
from typing import NamedTuple

from cni import files, text
from cni.config import Field
from cni.errors import CniError

DIRECTORY = files.on_system_drive("/var/lib/cni/results")


class Attachment(NamedTuple):
    pod: str = ""  # As namespace/name.
    ifname: str = ""
    host_links: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()

    @property
    def has_interface(self) -> bool:
        """Whether the cached result has an interface. An IPAM plugin's own result has none."""
        return bool(self.host_links or self.namespaces)


def attachments(network: str) -> dict[str, Attachment]:
    """The runtime's cached results, by container ID.

    A runtime need not keep a cache, so a missing entry proves nothing.
    """
    found = {}
    for name in files.names_in(DIRECTORY):
        if name.startswith(f"{network}-"):
            with suppress(CniError):
                content = files.read(os.path.join(DIRECTORY, name)) or b""
                entry = Field(text.parse_json(content, name))
                if entry["networkName"].text() == network:
                    found[entry["containerId"].text()] = _attachment(entry)
    return found


def _attachment(entry: Field) -> Attachment:
    pairs = (pair.texts() for pair in entry["cniArgs"].items())
    args = {pair[0]: pair[-1] for pair in pairs if pair}
    interfaces = entry["result"]["interfaces"].items()
    return Attachment(
        "/".join(filter(None, map(args.get, ("K8S_POD_NAMESPACE", "K8S_POD_NAME")))),
        entry["ifName"].text(),
        frozenset(each["name"].text() for each in interfaces if not each["sandbox"]),
        frozenset(each["sandbox"].text() for each in interfaces if each["sandbox"]),
    )
