"""Which keys each plugin reads. ADD and `config check` both name the others with `unread`.

Upstream's plugins pass over a key that they do not know, so a misplaced one is lost in silence.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from cni.config import Field
from cni.plugin_types import WINDOWS_TYPES

# For each key: None if it is read whole, the keys inside it, or as text why it is not read.
Keys = Mapping[str, Any]


def _read(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


CONFLIST = _read(
    "cniVersion cniVersions name plugins disableCheck disableGC loadOnlyInlinedPlugins"
)
_PROTOCOL = CONFLIST | _read("type prevResult")
_DNS = _read("nameservers domain search options")
_POLICY = _read("name value")
_RANGE = _read("subnet rangeStart rangeEnd gateway")
_LINK = _read("bridge mtu forceAddress")
_BRIDGE = _LINK | _read(
    "isGateway isDefaultGateway hairpinMode ipMasq ipMasqBackend promiscMode vlan vlanTrunk "
    "preserveDefaultVlan macspoofchk enabledad portIsolation disableContainerInterface args"
)
_PORT_FLAGS = _read("localRoutedPortMapping allowAclPortMapping")
_SDN_FLAGS = _read("forceBridgeGateway gatewayFromAdditionalRoutes loopbackDSR enableDualStack")
_RUNTIME = {
    "portMappings": _read("hostPort containerPort protocol hostIP"),
    "dns": _read("servers searches options"),
}

_OF_SDN = "only sdnbridge and sdnoverlay read it"
_OF_FLANNEL = 'only the flannel plugin reads it, beside "type": "flannel"'
_FILLED_IN = "flannel replaces it with the value in subnet.env"
_MISPLACED = dict.fromkeys(("subnetFile", "dataDir", "delegate"), _OF_FLANNEL)


@lru_cache(maxsize=4)
def unread(plugin: str, config: Field, on_windows: bool) -> list[str]:
    """A sentence for each key of this plugin's config that has no effect."""
    if plugin == "flannel":
        return list(_in(config, _flannel(config, on_windows)))
    if plugin in WINDOWS_TYPES:
        keys = _PROTOCOL | _MISPLACED | _windows(plugin, config, on_windows)
        has_ipam = bool(_at(config, "ipam", "type"))
        if on_windows and not has_ipam:
            keys["endpointMacPrefix"] = "without ipam.type, HNS chooses the MAC"
        return list(_in(config, keys | _shared(plugin, config, "", on_windows)))
    return []


def unread_beside_plugins(conflist: Field) -> list[str]:
    """A runtime hands a plugin none of these, so only `config check` sees them."""
    return list(_in(conflist, CONFLIST, 'a runtime passes on only what is inside "plugins"'))


def _flannel(config: Field, on_windows: bool) -> Keys:
    delegate = config["delegate"]
    name = _at(delegate, "type") or ("win-bridge" if on_windows else "bridge")
    keys = _PROTOCOL | _read("subnetFile dataDir")
    keys["args"] = "flannel does not pass it on to its delegate"
    if name in WINDOWS_TYPES:
        inner = _windows(name, delegate, on_windows)
        inner |= dict.fromkeys(("ipMasq", "ipMasqNetwork"), _FILLED_IN)
    elif name == "bridge":
        inner = _BRIDGE | {"dns": _DNS, "runtimeConfig": None}
    else:  # Its keys are its own.
        return keys | _read("delegate ipam runtimeConfig capabilities")
    moved = {key: 'move it into "delegate"' for key in inner if key not in keys}
    shared = _shared(name, config, "host-local", on_windows)
    if shared["ipam"]:
        filled_in = ("ranges", "subnet") if name in WINDOWS_TYPES else ("ranges",)
        shared["ipam"] |= dict.fromkeys(filled_in, _FILLED_IN)
    inner |= _read("type name ipam cniVersion args") | _MISPLACED  # `name` and `ipam` are refused.
    inner["capabilities"] = 'a runtime looks for it beside "type": "flannel"'
    inner["runtimeConfig"] = shared["runtimeConfig"]
    if config["runtimeConfig"]:
        inner["runtimeConfig"] = "the runtime's own replaces it"
    return keys | moved | shared | {"delegate": inner}


def _windows(plugin: str, config: Field, on_windows: bool) -> dict[str, Any]:
    """The keys of win-* or sdn* that stand in `delegate`, when flannel calls it."""
    keys = _read("apiVersion ipMasq ipMasqNetwork endpointMacPrefix") | {"dns": _DNS}
    keys |= dict.fromkeys(_LINK, "it is for Linux") if on_windows else _LINK
    keys["master"] = "flanneld makes the network, on the adapter of its --iface"
    if on_windows and plugin != "win-overlay":
        keys["endpointMacPrefix"] = "only win-overlay chooses a pod's MAC"
    if not plugin.startswith("sdn"):
        return keys | {
            "policies": _POLICY,
            "loopbackDSR": None,
            "optionalFlags": _PORT_FLAGS | dict.fromkeys(_SDN_FLAGS, _OF_SDN),
            "AdditionalArgs": f"{plugin} takes policies from policies",
            "additionalRoutes": _OF_SDN,
        }
    flags = _PORT_FLAGS | _SDN_FLAGS
    if plugin == "sdnoverlay":
        flags["enableDualStack"] = "an HNS overlay has no IPv6"
    has_flag = str(_at(config, "optionalFlags", "gatewayFromAdditionalRoutes")).lower() == "true"
    return keys | {
        "AdditionalArgs": _POLICY,
        "optionalFlags": flags,
        "additionalRoutes": _read("dst gw")
        if has_flag
        else "it needs optionalFlags.gatewayFromAdditionalRoutes",
        "policies": f"{plugin} takes them from AdditionalArgs",
        "loopbackDSR": "move it into optionalFlags",
    }


def _shared(plugin: str, config: Field, usual_ipam: str, on_windows: bool) -> dict[str, Any]:
    """The keys that stand at the top level, also when flannel calls the plugin."""
    ipam_type = _at(config, "ipam", "type") or usual_ipam
    runtime: dict[str, Any] = dict(_RUNTIME) if plugin in WINDOWS_TYPES else _read("mac")
    if plugin == "bridge":
        runtime["portMappings"] = _RUNTIME["portMappings"]
    runtime["bandwidth"] = "on Linux, give it to a chained bandwidth plugin"
    if on_windows:
        runtime["bandwidth"] = _read("egressRate egressBurst ingressRate ingressBurst")
    ipam: dict[str, Any] | None = None  # Another project's plugin has its own.
    if ipam_type == "host-local":
        ipam = _RANGE | _read("type name dataDir resolvConf routes") | {"ranges": _RANGE}
    elif not ipam_type:
        reason = "without ipam.type, HNS assigns the address from the network's subnet"
        ipam = dict.fromkeys((*_RANGE, "ranges", "dataDir", "resolvConf"), reason)
        ipam["routes"] = None
    if ipam_type:
        runtime |= _read("ips ipRanges")
    capabilities = {key: why if isinstance(why, str) else None for key, why in runtime.items()}
    capabilities["dnsCapabilities"] = 'runtimes call it "dns"'
    keys = {"ipam": ipam, "runtimeConfig": runtime, "capabilities": capabilities}
    if ipam is None:  # It gets the whole config, and may read these too.
        keys |= _read("runtimeConfig capabilities")
    return keys if usual_ipam or not ipam_type else keys | _read("args")


def _in(field: Field, keys: Keys, otherwise: str = "") -> Iterator[str]:
    """A value of the wrong type is left for the plugin's reader to refuse."""
    if isinstance(field.value, list):
        for item in field.items():
            yield from _in(item, keys)
    elif isinstance(field.value, dict):
        known = {name.lower(): entry for name, entry in keys.items()}
        for name, value in field.value.items():
            entry = known.get(name.lower(), otherwise or "check its spelling, and where it stands")
            is_off = value is False and field.path.endswith(("capabilities", "optionalFlags"))
            if entry is None or is_off or value in (None, "", [], {}):
                continue
            path = f"{field.path}.{name:.100}".removeprefix(".")
            if isinstance(entry, str):
                yield f"{path} is not read: {entry}"
            else:
                yield from _in(Field(value, path), entry)


def _at(field: Field, *names: str) -> Any:
    for name in names:
        if not isinstance(field.value, dict):
            return None
        field = field[name]
    return field.value
