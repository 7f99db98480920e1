"""The flannel plugin: it completes a delegate's config from subnet.env, saves it, and delegates."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from cni import daemon_status, files, subnet_env
from cni.cleanup import attempt_all, undo_on_failure
from cni.config import Field
from cni.errors import CniError, Code, ConfigError
from cni.external import ExternalPlugin
from cni.ipam import locking
from cni.ipam.occupancy import Occupancy
from cni.plugin_types import WINDOWS_TYPES
from cni.plugins import bridge, delegate_config, external_delegate
from cni.request import Owner, Plugin, Request
from cni.result import Result
from cni.saved_config import DEFAULT_DIRECTORY as DEFAULT_DIRECTORY
from cni.saved_config import load_record as load_record

_NAT_KEYS = ("policies", "AdditionalArgs", "ipMasq", "ipMasqNetwork")


class Flannel:
    """The flannel plugin. ADD saves the delegate's config, and DEL and CHECK use that copy."""

    def add(self, request: Request) -> Result:
        with _explained(request):
            plugin, call = _current_delegate(request)
            with locking.attachment_locked(request, locking.Layer.DELEGATOR):
                # The record is the sandbox's, and its other containers leave it alone.
                if request.is_workload:
                    return plugin.add(call)
                return _add_recorded(request, plugin, call)

    def delete(self, request: Request) -> None:
        with locking.attachment_locked(request, locking.Layer.DELEGATOR):
            self._delete(request)

    def _delete(self, request: Request) -> None:
        path = _record_path(request, request.sandbox_id)
        record = load_record(path)
        is_ours = record["name"].value == request.network
        if not (is_ours and _delete_as_recorded(request, record)):
            _delete_without_record(request, was_added=os.path.exists(path))
        if not request.on_windows and _may_have_used_portmap(request, record):
            from vxlan.firewall import portmap

            portmap.remove(request.network, request.owner.container_id)
        if not request.is_workload:
            files.remove(files.draft_of(path))
            if is_ours or not record:  # Records go by container, so it may be another network's.
                files.remove(path)

    def check(self, request: Request) -> None:
        record = load_record(_record_path(request, request.sandbox_id))
        if record["name"].value != request.network:
            record = _current_delegate(request)[1].config
        passed_on = {
            "cniVersion": request.version,
            "prevResult": request.config["prevResult"].value,
        }
        if request.on_windows:  # There, a running pod's NAT exceptions follow the conflist.
            with suppress(CniError):
                current = _current_delegate(request)[1].config
                if current["type"].value == record["type"].value:
                    passed_on |= {key: current[key].value for key in _NAT_KEYS}
        plugin, call = _delegate(request, Field(record.replaced(passed_on)))
        plugin.check(call)

    def gc(self, request: Request, keep: set[Owner]) -> None:
        plugin, call = _current_delegate(request)
        valid = [{"containerID": owner.container_id, "ifname": owner.ifname} for owner in keep]
        config = call.config.replaced({"cni.dev/valid-attachments": valid})
        plugin.gc(call._replace(config=Field(config)), keep)
        from cni import leaks  # Seldom needed.

        if isinstance(plugin, ExternalPlugin):
            leaks.collect(call, keep, Occupancy(call).in_use())
        # A pod that still has its address keeps its saved config, by which a sweep will know it.
        containers = {owner.container_id for owner in keep} | leaks.containers_with_addresses(call)
        kept = {_record_path(request, container) for container in containers}
        directory = _record_path(request, "")
        stale = {*records(directory, request.network), *_drafts(directory)} - kept
        attempt_all(partial(files.remove, path) for path in sorted(stale))

    def status(self, request: Request) -> None:
        with _explained(request):
            plugin, call = _current_delegate(request)
            plugin.status(call)


def own_paths(request: Request) -> list[str]:
    return [_subnet_file(request), _record_path(request, "")]


def possible_delegates(request: Request) -> list[tuple[Plugin, Request]]:
    """The delegates that this call may reach: the conflist's, and the one that ADD saved."""
    found = [_delegate(request, delegate_config.without_lease(request))]
    if request.command in ("DEL", "CHECK"):
        record = load_record(_record_path(request, request.sandbox_id))
        if record["name"].value == request.network:
            found.append(_delegate(request, record))
    return found


def _add_recorded(request: Request, plugin: Plugin, call: Request) -> Result:
    path = _record_path(request, request.sandbox_id)
    earlier = files.read(path)
    is_recorded = earlier is not None and load_record(path)["name"].value == request.network
    files.make_directories(os.path.dirname(path), 0o700)
    with undo_on_failure(request) as undo:
        record = json.dumps(call.config.value, sort_keys=True, separators=(",", ":")).encode()
        files.replace(path, record, 0o600)
        if earlier is not None:
            undo.append(partial(files.replace, path, earlier, 0o600))
        else:
            undo.append(partial(files.remove, path))
        if isinstance(plugin, ExternalPlugin):
            return external_delegate.add(plugin, call, undo, is_recorded=is_recorded)
        return plugin.add(call)


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    """Add the daemon's last error to an error that says the network is not ready."""
    try:
        yield
    except CniError as error:
        if error.code == Code.TRY_AGAIN_LATER:
            error.details = daemon_status.last_error(_subnet_file(request)) or error.details
        raise


def _subnet_file(request: Request) -> str:
    return request.config["subnetFile"].text(subnet_env.DEFAULT_PATH)


def _current_delegate(request: Request) -> tuple[Plugin, Request]:
    """The delegate, and its call, for the lease that the node has now."""
    path = _subnet_file(request)
    try:
        lease = subnet_env.load(path)
    except (OSError, CniError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        hint = "flanneld writes it once this node has a lease; see its log"
        raise CniError(Code.TRY_AGAIN_LATER, f"cannot use {path}: {reason}", hint) from error
    config = delegate_config.complete(request, lease)
    return _delegate(request._replace(leased_subnet=lease.subnets[0]), config)


def _delegate(request: Request, field: Field) -> tuple[Plugin, Request]:
    name = field["type"].text()
    plugin: Plugin | None = None
    if name in WINDOWS_TYPES:
        from cni.plugins import win  # A Linux node's plugin process seldom needs it.

        plugin = win.plugin(name)
    elif name == "bridge" and not request.on_windows and bridge.can_serve(field):
        plugin = bridge.BRIDGE
    call = request._replace(
        config=field, subnet_file=_subnet_file(request), saved_directory=_record_path(request, "")
    )
    return plugin or ExternalPlugin(field["type"]), call


def _may_have_used_portmap(request: Request, record: Field) -> bool:
    """Whether the pod may have host ports from Go's portmap, which the runtime will not call.

    The conflist may have chained portmap when the pod was added, or ADD ran it for Go's bridge.
    """
    if not bridge.asks_for_host_ports(record):
        return bridge.asks_for_host_ports(request.config)
    return record["type"].value == "bridge" and not bridge.can_serve(record)


def _delete_as_recorded(request: Request, record: Field) -> bool:
    """Run DEL with the saved config. Return False if that config cannot be used."""
    try:
        record["ipam"]["type"].required()
        plugin, call = _delegate(request, record)
        plugin.delete(call)
    except ConfigError as error:
        request.warn(f"the saved config is of no use: {error}")
        return False
    return True


def _delete_without_record(request: Request, *, was_added: bool) -> None:
    """Run DEL with the conflist's delegate.

    The built-in delegates need only names, so a lost or corrupt saved config leaks nothing.
    """
    plugin, call = _delegate(request, delegate_config.without_lease(request))
    if (
        not isinstance(plugin, ExternalPlugin)
        and call.config["ipam"]["type"].text() == "host-local"
    ):
        plugin.delete(call)
        return
    try:
        plugin, call = _current_delegate(request)
        plugin.delete(call)
    except CniError as error:
        if was_added:
            raise
        # Most likely the ADD failed for this very reason, and DEL would go on failing.
        request.warn(f"no record of this container, and its delegate could not be asked: {error}")


def _record_path(request: Request, container_id: str) -> str:
    return os.path.join(request.config["dataDir"].text(DEFAULT_DIRECTORY), container_id)


def records(directory: str, network: str) -> Iterator[str]:
    for name in files.names_in(directory):
        path = os.path.join(directory, name)
        if not os.path.isdir(path) and load_record(path)["name"].value == network:
            yield path


def _drafts(directory: str) -> Iterator[str]:
    for name in files.names_in(directory):
        path = os.path.join(directory, name)
        if path == files.draft_of(os.path.join(directory, name[1:].removesuffix(".new"))):
            yield path
