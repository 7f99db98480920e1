"""The steps that take pyflannel off a node, and put back what it replaced."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob
from pathlib import Path
from typing import Protocol

import hns
from cni import daemon_status, files, subnet_env, text
from cni.config import Field
from cni.ipam import claims, known_stores, source_vip, store
from cni.plugins import flannel
from flannel import netconf
from flannel.cli import secrets
from flannel.cli.flags import SERVICE_LOG
from flannel.errors import FlannelError
from flannel.install import Step, versions
from flannel.install.ledger import Ledger
from flannel.netconf import NetConf
from flannel.reading import reading

if sys.platform == "win32":
    from flannel.install import windows as manager
else:
    from flannel.install import systemd as manager

_MOST_NAMED = 3
_IN_USE_SECONDS = 10
_BESIDE_SUBNET_FILE = (
    *(".status.json", ".routes.json", ".sock", ".serve.lock", ".lock"),
    *(claims.SUFFIX, known_stores.SUFFIX, source_vip.SUFFIX),
)


class Network(Protocol):
    def pods(self) -> list[str]: ...

    def steps(self, configs: list[NetConf]) -> Iterator[Step]: ...

    def name(self, config: NetConf) -> str:
        """The CNI network's."""


def steps(
    ledger: Ledger, client: hns.Client | None, *, keeps_network: bool, is_forced: bool
) -> Iterator[Step]:
    if not ledger.path.exists():
        return
    subnet_file = subnet_env.DEFAULT_PATH if ledger.service else ledger.subnet_file
    network, settings = _network(client, subnet_file), _settings(subnet_file)
    if not (keeps_network or is_forced) and (pods := network.pods()):
        named = ", ".join(pods[:_MOST_NAMED]) + ", ..." * (len(pods) > _MOST_NAMED)
        remedy = "drain the node, or pass --keep-network to leave them running, or --force"
        raise FlannelError(f"pods are attached ({named}); {remedy}")
    # A daemon that failed to start has not said. With neither, the network is another flanneld's.
    net_conf = settings["netConf"] or Field((ledger.service and ledger.service.net_conf) or None)
    removes_network = bool(net_conf) and not keeps_network
    will_run = files.is_locked(daemon_status.lock_beside(subnet_file))
    will_run &= not ledger.service or manager.is_stopped()
    if removes_network and will_run:
        raise FlannelError("flanneld is running, and would make the network again; stop it first")
    # The configs first, so that the runtime starts no more pods.
    placed = sorted(ledger.placed, key=lambda path: os.path.dirname(path) == ledger.bin_dir)
    placed = [path for path in placed if path not in manager.FILES]
    yield from (Step(_restoring(ledger, path), partial(ledger.restore, path)) for path in placed)
    if ledger.service:
        yield Step(f"stop and remove {manager.NAME}", partial(_remove_service, ledger))
    if sys.platform == "win32" and ledger.has_firewall_rule:
        yield Step("remove the firewall's rule for UDP 4789", manager.close_firewall)
    if removes_network:
        with reading("flanneld's status"):
            configs = netconf.parse(net_conf, windows=client is not None)
        yield from network.steps(configs)
        yield from _state(subnet_file, settings["flags"], network.name(configs[0]))
    elif settings and not will_run:  # Or the network would pass for ours once it is another's.
        status = daemon_status.path_beside(subnet_file)
        yield Step(f"leave the network, and remove {status}", partial(files.remove, status))
    yield Step(f"remove {ledger.home}", partial(_remove_home, ledger))


def _network(client: hns.Client | None, subnet_file: str) -> Network:
    if client:
        from flannel.install.network_windows import WindowsNetwork

        return WindowsNetwork(client, subnet_file)
    from flannel.install.network_linux import LinuxNetwork

    return LinuxNetwork()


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


def _state(subnet_file: str, flags: Field, network: str) -> Iterator[Step]:
    stores = Path(flags["ipam-dir"].text(store.DEFAULT_DIRECTORY))
    paths = [
        *flannel.records(flannel.DEFAULT_DIRECTORY, network),
        *glob(f"{escape(str(stores / network))}/*"),
    ]
    if all(each.name == network for each in stores.glob("*") if each.is_dir()):
        paths.append(str(stores / store.ATTACHMENT_LOCKS))
    if sys.platform == "win32":
        paths += [SERVICE_LOG, *glob(f"{escape(SERVICE_LOG)}.[0-9]")]
    # The status last: it is how a second attempt knows what to remove.
    stem = os.path.splitext(subnet_file)[0]
    paths += [subnet_file, *(stem + suffix for suffix in reversed(_BESIDE_SUBNET_FILE))]

    def remove() -> None:
        for path in paths:
            files.remove(path)
        with suppress(OSError):
            (stores / network).rmdir()

    yield Step(f"remove the reservations of {network}, the lease and the daemon's files", remove)


def _remove_home(ledger: Ledger) -> None:
    # Windows holds a program's files for a moment after it has ended.
    deadline = time.monotonic() + _IN_USE_SECONDS * (sys.platform == "win32")
    while left := [each for each in versions.unused(ledger.home, ()) if not versions.remove(each)]:
        if time.monotonic() >= deadline:
            raise FlannelError(f"cannot remove {left[0]}; uninstall again once nothing uses it")
        time.sleep(0.1)
    with suppress(FileNotFoundError):
        (ledger.home / "versions").rmdir()
    ledger.path.unlink()
