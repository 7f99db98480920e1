"""What a version was running with when the node left it, so that a rollback brings that back."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from cni import files, text
from cni.config import Field
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.tools.config import chained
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


def without_gaps(ledger: Ledger, setup: Setup) -> Setup:
    """Keep today's config where the version had none, as when its conflist was moved away."""
    gaps = (path for path, content in setup.configs.items() if content is None)
    kept = {path: files.read(path) for path in gaps if ledger.is_ours(path)}
    return msgspec.structs.replace(setup, configs=setup.configs | kept)


def with_portmap(ledger: Ledger, setup: Setup) -> Setup:
    """For a version whose bridge maps no ports, in case it gets a later version's conflist."""
    configs = setup.configs or of_node(ledger).configs
    for path, content in configs.items():
        if not (content and path.endswith(".conflist")):
            continue
        with reading(path):
            conflist = chained.with_portmap(Field(text.parse_json(content, path)))
        if conflist:
            bin_dirs = {Path(each).parent for each in ledger.placed if is_launcher(each)}
            if not any((each / "portmap").exists() for each in bin_dirs):
                problem = f"the earlier version needs portmap in {ledger.bin_dir} for host ports"
                raise SetupError(f"{problem}; it is in containernetworking/plugins")
            changed = {path: f"{json.dumps(conflist, indent=2)}\n".encode()}
            return msgspec.structs.replace(setup, configs=configs | changed)
    return setup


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
