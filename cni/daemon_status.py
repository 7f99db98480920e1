"""The document in which flanneld says how it is doing, beside subnet.env."""

import os
from contextlib import suppress

from cni import files, text
from cni.config import Field
from cni.errors import CniError


def path_beside(subnet_file: str) -> str:
    return f"{os.path.splitext(subnet_file)[0]}.status.json"


def lock_beside(subnet_file: str) -> str:
    """The path of the lock that the daemon holds for as long as it runs."""
    return f"{os.path.splitext(subnet_file)[0]}.lock"


def last_error(subnet_file: str) -> str:
    """The daemon's reason why the network is not ready, or an empty string."""
    path = path_beside(subnet_file)
    with suppress(OSError, CniError):
        if error := Field(text.parse_json(files.read(path) or b"", path))["error"].text():
            return f"flanneld last reported: {error}"
    return ""
