"""The keys of a net-conf.json that have no effect where they stand."""

from collections.abc import Iterator

from cni.config import Field
from flannel.tools.findings import Finding

_ETCD_KEYS = [f"{family}Subnet{key}" for family in ("", "IPv6") for key in ("Len", "Min", "Max")]
_TOP_KEYS = [
    *("Network", "IPv6Network", "EnableIPv4", "EnableIPv6", "EnableNFTables", "Backend"),
    *("NATExceptions", "TunnelSources", *_ETCD_KEYS),
]
_BOTH, _LINUX, _WINDOWS = {"linux", "windows"}, {"linux"}, {"windows"}
# The systems on which each backend reads each key.
_BACKEND_KEYS = {
    "vxlan": dict.fromkeys(("Type", "VNI", "Port"), _BOTH)
    | dict.fromkeys(("MTU", "DirectRouting", "GBP", "Learning"), _LINUX)
    | {"Name": _WINDOWS},
    "host-gw": {"Type": _BOTH, "Name": _WINDOWS, "DNSServerList": _WINDOWS},
}


def unread(document: Field, backend: str, systems: set[str]) -> Iterator[Finding]:
    """`systems` are all that may read the file. A key that asks for nothing is not named."""
    keys, nested = _BACKEND_KEYS[backend], document["Backend"]
    for field in _unknown(document, _TOP_KEYS):
        is_misplaced = field.path.lower() in map(str.lower, keys)
        remedy = "move it into Backend" if is_misplaced else f"use one of {', '.join(_TOP_KEYS)}"
        yield Finding("warn", "unread-key", f"{field.path} is not read", remedy)
    for field in _unknown(nested, list(keys)):
        is_misplaced = field.path.partition(".")[2].lower() in map(str.lower, _TOP_KEYS)
        remedy = "move it out of Backend" if is_misplaced else f"use one of {', '.join(keys)}"
        yield Finding("warn", "unread-key", f"{field.path} is not read by {backend}", remedy)
    for field, why, remedy in _idle(document, backend, systems):
        if field.value not in (None, False, 0, []):
            yield Finding("warn", "unread-key", f"{field.path} has no effect {why}", remedy)


def _idle(document: Field, backend: str, systems: set[str]) -> Iterator[tuple[Field, str, str]]:
    enabled = {4: document["EnableIPv4"].flag(default=True), 6: document["EnableIPv6"].flag()}
    for version, stem in ((4, ""), (6, "IPv6")):
        remedy = f'set "EnableIPv{version}": true, or remove it'
        ranges = [*document["NATExceptions"].items(), *document["TunnelSources"].items()]
        ranges = [each for each in ranges if each.prefix().version == version]
        if not enabled[version]:
            for field in (document[f"{stem}Network"], *ranges):
                yield field, f"while EnableIPv{version} is not true", remedy
    for key in _ETCD_KEYS:
        yield document[key], "unless leases are in etcd", "remove it, if nodes have podCIDRs"
    if "VNI" not in _BACKEND_KEYS[backend]:
        yield document["TunnelSources"], f"with {backend}, which has no tunnel", "remove it"
    readers = {document["Backend"][key]: on for key, on in _BACKEND_KEYS[backend].items()}
    readers |= {document[key]: _LINUX for key in ("EnableNFTables", "TunnelSources")}
    for field, on in readers.items():
        if not on & systems:
            yield field, f"on {' and '.join(map(str.title, sorted(systems)))}", "remove it"


def _unknown(document: Field, known: list[str]) -> list[Field]:
    return [document[key] for key in document.mapping() if key.lower() not in map(str.lower, known)]
