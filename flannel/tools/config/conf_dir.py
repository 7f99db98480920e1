"""The runtime's side: which file in a CNI directory it uses, and whether it can load that."""

import json
import os
from contextlib import suppress
from pathlib import Path

from cni import text
from cni.config import Field
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.tools.config import multus
from flannel.tools.config.rehearsal import OUR_TYPES, chain
from flannel.tools.findings import Finding

SUFFIXES = (".conf", ".conflist", ".json")


def candidates(directory: str) -> list[str]:
    """In the runtime's order. It uses the first and no other."""
    with reading(directory):
        entries = os.scandir(directory)
        return sorted(e.path for e in entries if e.name.endswith(SUFFIXES) and e.is_file())


def candidates_if_any(directory: str) -> list[str]:
    """A node that is not set up yet may lack the directory."""
    return candidates(directory) if os.path.isdir(directory) else []


def check_directory(directory: str) -> tuple[str | None, list[Finding]]:
    """The path of the config in use, unless it is unreadable or not for one of our plugins."""
    install = "`pyflannel install` writes one"
    try:
        paths = candidates(directory)
    except SetupError as error:
        return None, [Finding("fail", "conflist-missing", str(error), install)]
    if not paths:
        cause = f"{directory} has no file that ends in {', '.join(SUFFIXES)}"
        return None, [Finding("fail", "conflist-missing", cause, install)]
    first, *others = paths
    try:
        plugin = _first_plugin(first)
    except SetupError as error:
        remedy = "the runtime uses only this file, being first by name: correct it or move it away"
        return None, [Finding("fail", "conflist", str(error), remedy)]
    if plugin in OUR_TYPES:
        in_use = Finding("ok", "conflist-order", f"the runtime uses {first}")
        return first, [in_use, *check_loadable(first)]
    if plugin in multus.TYPES:
        return None, [unseen_behind_multus(first)]
    cause = f"{first} wins, being first by name, and its plugin is {plugin!r}"
    if shadowed := next(filter(_is_ours, others), None):
        cause += f"; it shadows {os.path.basename(shadowed)}"
        return None, [Finding("fail", "conflist-order", cause, "move it out of the directory")]
    return None, [Finding("fail", "conflist-missing", f"{cause}; none is for flannel", install)]


def load(path: str) -> Field:
    """The config in this file, or the one that Multus hands pods to from there."""
    with reading(path):
        document = Field(text.parse_json(Path(path).read_bytes(), path))
        return multus.unwrapped(document, os.path.dirname(path))


def is_multus(path: str) -> bool:
    with suppress(SetupError), reading(path):
        return multus.is_multus(Field(text.parse_json(Path(path).read_bytes(), path)))
    return False


def unseen_behind_multus(source: str) -> Finding:
    cause = f"{source} is Multus's, and its default network is in no file here"
    return Finding("not checked", "conflist-order", cause, "run `config check` on that network")


def check_loadable(path: str) -> list[Finding]:
    """The runtime parses the file before any plugin sees it, and forgives less than we do."""
    with reading(path):
        data = Path(path).read_bytes()
    try:
        document = json.loads(data.decode())
    except ValueError:
        problem = "it has a byte-order mark, UTF-16 or non-breaking spaces"
        remedy = "save it as plain UTF-8, as with PowerShell's `Set-Content -Encoding ascii`"
    else:
        is_list = path.endswith(".conflist")
        exact = ("name", "plugins", "cniVersion") if is_list else ()
        miscased = [
            (k, key) for k in document for key in exact if k != key and k.lower() == key.lower()
        ]
        if miscased:
            problem, remedy = f'it has the key "{miscased[0][0]}"', f'write "{miscased[0][1]}"'
        elif path.endswith(SUFFIXES) and is_list != bool(Field(document)["plugins"]):
            problem = f"its name says that it is {'a' if is_list else 'not a'} list of plugins"
            remedy = f"rename it to end in {'.conf' if is_list else '.conflist'}"
        else:
            return []
    cause = f"{path}: the runtime cannot load it, since {problem}"
    return [Finding("fail", "conflist-unloadable", cause, remedy)]


def _first_plugin(path: str) -> str:
    with reading(path):
        return chain(load(path))[0]["type"].required().text()


def _is_ours(path: str) -> bool:
    try:
        return _first_plugin(path) in OUR_TYPES
    except SetupError:
        return False
