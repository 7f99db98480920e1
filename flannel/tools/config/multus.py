"""Multus comes first in the CNI directory, and hands each pod's eth0 to another config."""

import os
from contextlib import suppress
from pathlib import Path

from cni import text
from cni.config import Field
from cni.errors import CniError
from flannel.tools.config.rehearsal import chain

TYPES = ("multus", "multus-shim")
_CONF_DIR = "/etc/cni/multus/net.d"


def is_multus(document: Field) -> bool:
    return chain(document)[0]["type"].value in TYPES


def unwrapped(document: Field, directory: str | None) -> Field:
    """The config of pods' default network. It is the document itself if that names no other here.

    `directory` holds the document, if that is a file.
    """
    if not is_multus(document):
        return document
    multus = chain(document)[0]
    if delegates := multus["delegates"].items():
        shared = {"cniVersion": delegates[0]["cniVersion"].value or document["cniVersion"].value}
        return Field(delegates[0].replaced(shared), delegates[0].path)
    network = multus["clusterNetwork"].text()
    if not network or directory is None:
        return document
    # A path is as Multus's container sees it. A name is that of a config in confDir.
    for path in (network, os.path.join(directory, os.path.basename(network))):
        if os.path.isabs(network) and os.path.isfile(path):
            return _load(Path(path))
    folder = network if os.path.isabs(network) else multus["confDir"].text(_CONF_DIR)
    for each in sorted(Path(folder).glob("*.conf*")):
        with suppress(CniError):
            if folder == network or _load(each)["name"].value == network:
                return _load(each)
    return document


def _load(path: Path) -> Field:
    return Field(text.parse_json(path.read_bytes(), str(path)))
