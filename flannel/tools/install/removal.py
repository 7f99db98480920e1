"""The steps that take pyflannel off a node, and put back what it replaced."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob
from typing import Protocol

import hns
from cni import call_counts, daemon_status, files, subnet_env, text
from cni.config import Field
from cni.errors import CniError
from cni.ipam import known_stores, source_vip, store
from cni.ipam.claims import ENDPOINTS_LOCK_SUFFIX
from cni.ipam.known_stores import Location
from cni.leaks import traces
from flannel.daemon import secrets
from flannel.daemon.flags import SERVICE_LOG
from flannel.errors import FlannelError
from flannel.inputs.reading import reading
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.stores.file import copy_path
from flannel.tools.config.documents import LINUX_NETWORK
from flannel.tools.install import Step, network_policy, pods, versions
from flannel.tools.install.ledger import Ledger, is_launcher
from flannel.tools.install.pods import Lease, Pod

if sys.platform == "win32":
    from flannel.tools.install import windows as manager
else:
    from flannel.tools.install import systemd as manager

_MOST_NAMED = 3
_IN_USE_SECONDS = 10 if sys.platform == "win32" else 0
_BESIDE_SUBNET_FILE = (
    *(".status.json", ".routes.json", ".link.json", ".nat.json", ".sock", ".serve.lock", ".lock"),
    *(known_stores.SUFFIX, source_vip.SUFFIX, call_counts.SUFFIX, ENDPOINTS_LOCK_SUFFIX),
)


class Network(Protocol):
    pods: list[Pod]  # Live and dead.

    def attached(self) -> list[str]: ...

    def steps(self, configs: list[NetConf]) -> Iterator[Step]: ...


def steps(
    ledger: Ledger, client: hns.Client | None, *, keeps_network: bool, is_forced: bool
) -> Iterator[Step]:
    if not ledger.path.exists():
        return
    subnet_file = subnet_env.DEFAULT_PATH if ledger.service else ledger.subnet_file
    settings = _settings(subnet_file)
    # A daemon that failed to start has not said. With neither, the network is another flanneld's.
    net_conf = settings["netConf"] or Field((ledger.service and ledger.service.net_conf) or None)
    removes_network = bool(net_conf) and not keeps_network
    network_steps: list[Step] = []
    if not keeps_network:
        with reading("flanneld's status"):
            configs = netconf.parse(net_conf, windows=client is not None) if net_conf else []
            ipam_dir = settings["flags"]["ipam-dir"].text(store.DEFAULT_DIRECTORY)
        stores, lease = pods.locations(subnet_file, ipam_dir), _lease(subnet_file, configs)
        network = _network(client, subnet_file, stores, lease)
        if not is_forced:
            _refuse_to_cut_off(network.attached())
        if removes_network:
            network_steps += network.steps(configs)
            own = _own_stores(stores, network.pods, configs[0], subnet_file)
            network_steps.append(_state(subnet_file, ipam_dir, network.pods, own, lease))
    will_run = files.is_locked(daemon_status.lock_beside(subnet_file))
    will_run &= not ledger.service or manager.is_stopped()
    if removes_network and will_run:
        raise FlannelError("flanneld is running, and would make the network again; stop it first")
    stops_flanneld = bool(ledger.service) and not will_run
    policy_steps = network_policy.removal(subnet_file, client, stops_flanneld=stops_flanneld)
    # The configs first, so that the runtime starts no more pods.
    placed = sorted(ledger.placed, key=is_launcher)
    placed = [path for path in placed if path not in manager.FILES]
    yield from (Step(_restoring(ledger, path), partial(ledger.restore, path)) for path in placed)
    if ledger.service:
        yield Step(f"stop and remove {manager.NAME}", partial(_remove_service, ledger))
    yield from policy_steps
    if sys.platform == "win32" and ledger.has_firewall_rule:
        yield Step("remove the firewall's rule for UDP 4789", manager.close_firewall)
    if removes_network:
        yield from network_steps
    elif settings and not will_run:  # Or the network would pass for ours once it is another's.
        status = daemon_status.path_beside(subnet_file)
        yield Step(f"leave the network, and remove {status}", partial(files.remove, status))
    yield Step(f"remove {ledger.home}", partial(_remove_home, ledger))


def _refuse_to_cut_off(attached: list[str]) -> None:
    if attached:
        named = ", ".join(attached[:_MOST_NAMED])
        if len(attached) > _MOST_NAMED:
            named += ", ..."
        remedy = "drain the node, or pass --keep-network to leave them running, or --force"
        raise FlannelError(f"pods are attached ({named}); {remedy}")


def _lease(subnet_file: str, configs: list[NetConf]) -> Lease:
    networks = [config.network for config in configs]
    try:
        written = subnet_env.load(subnet_file)
    except (OSError, CniError):
        return Lease(networks, [])
    return Lease([*networks, *written.networks], written.subnets)


def _network(
    client: hns.Client | None, subnet_file: str, stores: list[Location], lease: Lease
) -> Network:
    if client:
        from flannel.tools.install.network_windows import WindowsNetwork

        return WindowsNetwork(client, subnet_file, stores, lease)
    from flannel.tools.install.network_linux import LinuxNetwork

    return LinuxNetwork(stores, lease)


def _settings(subnet_file: str) -> Field:
    path = daemon_status.path_beside(subnet_file)
    with reading(path):
        return Field(text.parse_json(files.read(path) or b"{}", path))["settings"]


def _restoring(ledger: Ledger, path: str) -> str:
    if os.path.lexists(path) and not ledger.is_ours(path):
        return f"leave {path}, which has changed since"
    return f"put the old {path} back" if ledger.placed[path].original else f"remove {path}"


def _remove_service(ledger: Ledger) -> None:
    manager.remove(ledger)
    secrets.save({})
    ledger.service = None
    ledger.save()


def _own_stores(
    stores: list[Location], found: list[Pod], config: NetConf, subnet_file: str
) -> list[Location]:
    """Those that the daemon or a pod's ADD has used."""
    names = {LINUX_NETWORK, config.name, *(each.network for each in known_stores.read(subnet_file))}
    names |= {
        location.network for location, holder in found if holder.reservations or holder.record
    }
    return [each for each in stores if each.network in names]


def _state(
    subnet_file: str, ipam_dir: str, found: list[Pod], stores: list[Location], lease: Lease
) -> Step:
    paths = []
    if sys.platform == "win32":
        paths += [SERVICE_LOG, *glob(f"{escape(SERVICE_LOG)}.[0-9]")]
    # The status last: it is how a second attempt knows what to remove.
    stem = os.path.splitext(subnet_file)[0]
    paths += [subnet_file, *(stem + suffix for suffix in reversed(_BESIDE_SUBNET_FILE))]

    def remove() -> None:
        for pod in found:
            traces.remove(*pod)
        files.remove(copy_path(ipam_dir, subnet_file))
        for location in stores:
            pods.remove_store(location, lease.networks)
        pods.remove_locks({ipam_dir, *(each.data_directory for each in stores)})
        for path in paths:
            files.remove(path)

    return Step("remove our pods' reservations, the lease and the daemon's files", remove)


def _remove_home(ledger: Ledger) -> None:
    # Windows holds a program's files for a moment after it has ended.
    deadline = time.monotonic() + _IN_USE_SECONDS
    while left := [each for each in versions.unused(ledger.home, ()) if not versions.remove(each)]:
        if time.monotonic() >= deadline:
            raise FlannelError(f"cannot remove {left[0]}; uninstall again once nothing uses it")
        time.sleep(0.1)
    with suppress(FileNotFoundError):
        (ledger.home / "versions").rmdir()
    ledger.path.unlink()
