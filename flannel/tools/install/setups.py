"""What a version was running with when the node left it, so that a rollback brings that back."""

import sys
from pathlib import Path
from typing import Any

import msgspec

from cni import files
from flannel.errors import SetupError
from flannel.tools.install import kube_proxy
from flannel.tools.install.ledger import Given, Ledger, Service, is_launcher

if sys.platform == "win32":
    from flannel.tools.install import windows as manager
else:
    from flannel.tools.install import systemd as manager


class Setup(msgspec.Struct):
    daemon_flags: list[str] | None
    net_conf: dict[str, Any]
    configs: dict[str, bytes | None]  # By path. None for a file that was set aside.
    given: Given | None
    cluster_plugins: list[str]


def of_node(ledger: Ledger) -> Setup:
    service = ledger.service or Service()
    flags = service.flags if ledger.service else None
    configs = {path: files.read(path) for path in config_paths(ledger)}
    return Setup(flags, service.net_conf, configs, ledger.given, ledger.cluster_plugins)


def config_paths(ledger: Ledger) -> list[str]:
    """The conflist comes last, since a runtime takes it as the sign that it can start pods."""
    others = (*manager.FILES, kube_proxy.CONFIG)
    paths = (path for path in ledger.placed if not is_launcher(path) and path not in others)
    return sorted(paths, key=lambda path: path.endswith(".conflist"))


def save(version: Path, setup: Setup) -> None:
    # Private, since the first release kept passwords among the service's flags.
    files.make_directories(str(_path(version).parent), 0o700)
    files.replace(str(_path(version)), msgspec.json.encode(setup), 0o600, durable=True)


def load(version: Path) -> Setup | None:
    try:
        content = files.read(str(_path(version)))
        return None if content is None else msgspec.json.decode(content, type=Setup)
    except msgspec.DecodeError as error:
        remedy = "remove it, to go back with today's flags and configs"
        raise SetupError(f"{_path(version)} is damaged: {error}; {remedy}") from error


def discard(version: Path) -> None:
    files.remove(str(_path(version)))


def _path(version: Path) -> Path:
    return version / "left" / "setup.json"
