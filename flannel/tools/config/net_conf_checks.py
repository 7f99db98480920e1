"""What a net-conf.json can get wrong."""

from collections.abc import Iterator
from contextlib import suppress

from cni.config import Field
from cni.errors import CniError
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.tools.config import net_conf_keys
from flannel.tools.findings import Finding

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
    systems = {name for name, reads in (("linux", linux), ("windows", windows)) if reads}
    yield from net_conf_keys.unread(document, configs[0].backend, systems)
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
