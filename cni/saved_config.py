"""The delegate's config, which the flannel plugin saves from a pod's ADD until its DEL."""

from cni import files, text
from cni.config import Field
from cni.errors import CniError

DEFAULT_DIRECTORY = files.on_system_drive("/var/lib/cni/flannel")


def load_record(path: str) -> Field:
    """Read a saved delegate config. Return an unset field if it is missing or corrupt."""
    try:
        record = Field(text.parse_json(files.read(path) or b"", path))
        record["name"].required()
        record["type"].required()
    except CniError:
        return Field(None)
    return record
