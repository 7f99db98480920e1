"""Which config in a CNI directory the runtime uses: the first by name, and no other."""

import os

from cni import text
from cni.config import Field
from cni.plugins import WINDOWS_TYPES
from flannel.errors import FlannelError, SetupError
from flannel.reading import reading

_SUFFIXES = (".conf", ".conflist", ".json")
_OUR_TYPES = ("flannel", *WINDOWS_TYPES)


def winner(directory: str) -> str:
    """The path of the config in use. Raises unless it starts with one of our plugins."""
    with reading(directory):
        entries = [e for e in os.scandir(directory) if e.name.endswith(_SUFFIXES) and e.is_file()]
    if not entries:
        raise FlannelError(f"{directory} has no file that ends in {', '.join(_SUFFIXES)}")
    first, *others = sorted(entry.path for entry in entries)
    if (plugin := _first_plugin(first)) in _OUR_TYPES:
        return first
    shadowed = next((os.path.basename(path) for path in others if _is_ours(path)), None)
    remedy = (
        f"it shadows {shadowed}, so move it away" if shadowed else "no file here is for flannel"
    )
    raise FlannelError(f"{first} wins, being first by name, and its plugin is {plugin!r}; {remedy}")


def _first_plugin(path: str) -> str:
    with reading(path), open(path, "rb") as file:
        config = Field(text.parse_json(file.read(), path))
        return (config["plugins"].items() or [config])[0]["type"].required().text()


def _is_ours(path: str) -> bool:
    try:
        return _first_plugin(path) in _OUR_TYPES
    except SetupError:
        return False
