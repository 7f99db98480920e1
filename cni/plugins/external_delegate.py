"""ADD by a delegate that is another program, with the checks that built-in delegates make."""

from functools import partial

from cni.cleanup import Step
from cni.config import Field
from cni.errors import CniError, ConfigError
from cni.external import ExternalPlugin
from cni.ipam import known_stores, locking
from cni.ipam.allocation import RANGE_IS_FULL
from cni.ipam.occupancy import Occupancy, refuse_if_in_use
from cni.plugins import bridge
from cni.policy_gate import Gate
from cni.request import Request
from cni.result import Result


def add(plugin: ExternalPlugin, call: Request, undo: list[Step], *, is_recorded: bool) -> Result:
    """`is_recorded` says that the container already has a saved config for this network."""
    if call.on_windows:
        result = _run(plugin, call, undo, is_repeat=is_recorded)
        refuse_if_in_use(call, result, set(), call.config["type"].text())
        Gate(call).admit(result.ips)
        return result
    from cni.plugins import external_linux

    # Saved configs go by container, so only the interface can tell a repeat from a second one.
    own = external_linux.own_addresses(call)
    in_use = Occupancy(call).in_use() - (own or set())
    external_linux.keep_hearing_routers(call)
    result = _run(plugin, call, undo, is_repeat=own is not None)
    refuse_if_in_use(call, result, in_use, call.config["type"].text())
    if own is None:
        external_linux.clear_past(call, [ip.address.ip for ip in result.ips])
    Gate(call).admit(result.ips)
    if call.config["type"].value == "bridge" and bridge.asks_for_host_ports(call.config):
        _map_ports(call, result, undo, is_repeat=own is not None)
    return result


def _map_ports(call: Request, result: Result, undo: list[Step], *, is_repeat: bool) -> None:
    """Go's bridge passes over host ports, so run Go's portmap after it."""
    config = {key: call.config[key].value for key in ("cniVersion", "name", "runtimeConfig")}
    chained = Field(config | {"type": "portmap", "prevResult": result.to_json(call.version)})
    portmap, call = ExternalPlugin(chained["type"]), call._replace(config=chained)
    if not portmap.find(call):
        raise ConfigError("with Go's bridge as the delegate, host ports need portmap in CNI_PATH")
    if not is_repeat:
        undo.append(partial(portmap.delete, call))
    portmap.add(call)


def _run(plugin: ExternalPlugin, call: Request, undo: list[Step], *, is_repeat: bool) -> Result:
    """Run ADD. If the range is full, reclaim dead pods and run it again."""
    # The spec wants a DEL even after a failed ADD.
    if not is_repeat and plugin.find(call):
        undo.append(partial(plugin.delete, call))
    uses_host_local = locking.uses_host_local(call, locking.Layer.INTERFACE)
    if uses_host_local:
        known_stores.note(call)
    try:
        return plugin.add(call)
    except CniError as error:
        from cni import leaks  # Seldom needed.

        if not (uses_host_local and RANGE_IS_FULL in str(error) and leaks.reclaim(call)):
            raise
    plugin.delete(call)  # It may have left its interface behind.
    return plugin.add(call)
