"""The cluster's NATExceptions, which flanneld hands to the plugins in a file beside subnet.env."""

import json
import os
from collections.abc import Sequence

from cni import files, text
from cni.config import Field, Prefix
from cni.errors import CniError, Code


def path_beside(subnet_file: str) -> str:
    return f"{os.path.splitext(subnet_file)[0]}.nat.json"


def load(subnet_file: str) -> list[Prefix]:
    path = path_beside(subnet_file)
    try:
        document = Field(text.parse_json(files.read(path) or b"{}", path))
        return [each.prefix() for each in document["NATExceptions"].items()]
    except CniError as error:
        message, hint = f"cannot use {path}: {error}", "flanneld writes it again within 10 s"
        raise CniError(Code.TRY_AGAIN_LATER, message, hint) from error


def save(subnet_file: str, exceptions: Sequence[Prefix]) -> None:
    """Write the file if it differs. An empty list has no file."""
    path, content = path_beside(subnet_file), None
    if exceptions:
        content = json.dumps({"NATExceptions": list(map(str, exceptions))}).encode()
    if files.read(path) == content:
        return
    if content:
        files.make_directories(os.path.dirname(path))
        files.replace(path, content, 0o644, durable=True)
    else:
        files.remove(path)
