"""What a net-conf.json can get wrong."""

from collections.abc import Iterator
from contextlib import suppress

from cni.config import Field
from cni.errors import CniError
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.tools.findings import Finding

_ETCD_KEYS = [f"{family}Subnet{key}" for family in ("", "IPv6") for key in ("Len", "Min", "Max")]
_KEYS = ["Network", "IPv6Network", "EnableIPv4", "EnableIPv6", "EnableNFTables", "Backend"]
_OUR_KEYS = ["TunnelSources"]
_BACKEND_KEYS = "Type VNI Port MTU Name DirectRouting GBP Learning MacPrefix DNSServerList"
_FOR_WINDOWS = 'for Windows nodes, give every node "VNI": 4096 and "Port": 4789 (docs/migrating.md)'


def read(document: Field, *, windows: bool) -> list[NetConf]:
    """Empty if that system refuses it."""
    with suppress(CniError):
        return netconf.parse(document, windows=windows)
    return []


def check_net_conf(document: Field, source: str, *, windows: bool, linux: bool) -> list[Finding]:
    """`windows` and `linux` say which systems are known to read this very file."""
    try:
        findings = list(_check(document, windows=windows, linux=linux))
    except CniError as error:
        findings = [Finding("fail", "net-conf", str(error), "correct that field")]
    return [each._replace(cause=f"{source}: {each.cause}") for each in findings]


def _check(document: Field, *, windows: bool, linux: bool) -> Iterator[Finding]:
    configs = netconf.parse(document, windows=windows)
    networks = ", ".join(str(each.network) for each in configs)
    yield Finding("ok", "net-conf", f"{networks} over {configs[0].backend}")
    yield from _unread(document, [*_KEYS, *_OUR_KEYS, *_ETCD_KEYS])
    yield from _unread(document["Backend"], _BACKEND_KEYS.split())
    on_linux = netconf.parse(document, windows=False)[0].shared_settings()
    try:
        on_windows = netconf.parse(document, windows=True)[0].shared_settings()
    except CniError as error:
        yield Finding("warn", "net-conf-mixed", f"Windows nodes cannot use it: {error}")
        return
    if on_linux != on_windows:
        cause = f"Linux takes it for {_shown(on_linux)}, and Windows for {_shown(on_windows)}"
        yield Finding(
            "fail" if windows and linux else "warn", "net-conf-mixed", cause, _FOR_WINDOWS
        )


def _shown(shared: dict[str, int]) -> str:
    return f"VNI {shared['vni']} on port {shared['port']}"


def _unread(document: Field, known: list[str]) -> Iterator[Finding]:
    for key in document.mapping():
        if key.lower() not in map(str.lower, known):
            remedy = f"the keys there are {', '.join(known)}"
            yield Finding("warn", "unread-key", f"{document[key].path} is not read", remedy)
