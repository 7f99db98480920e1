"""The steps from what a node has to what is wanted. A node that is right needs none."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cni.ipam import store
from cni.plugins import flannel
from flannel.daemon import secrets
from flannel.daemon.flags import SERVICE_LOG
from flannel.errors import SetupError
from flannel.model import settings
from flannel.tools.install import (
    Step,
    interpreter,
    kube_proxy,
    launchers,
    network_policy,
    setups,
    versions,
)
from flannel.tools.install.ledger import Given, Ledger, Service, holds, is_launcher
from flannel.tools.install.versions import Version

if sys.platform == "win32":
    from flannel.tools.install import windows as manager
else:
    from flannel.tools.install import pod_rules
    from flannel.tools.install import systemd as manager


class Wanted(NamedTuple):
    version: Version
    subnet_file: str
    files: Mapping[str, bytes | None] = {}  # None sets a file aside.
    daemon_flags: list[str] | None = None
    opens_firewall: bool = False
    net_conf: Mapping[str, Any] = {}
    is_rollback: bool = False
    secret_flags: Mapping[str, str] = {}
    bin_dir: str = ""  # For the launchers. Those that are elsewhere already are renewed too.
    proxy: kube_proxy.Wanted | None = None
    given: Given | None = None
    cluster_plugins: Sequence[str] | None = None  # None leaves both of these as they are.
    searched: Sequence[str] = ()  # All of the runtime's plugin directories.


def shadowing_defaults(conflist: str) -> list[str]:
    """containerd's installers for Windows leave a NAT config, which would come before ours."""
    return sorted(map(str, Path(conflist).parent.glob("0-containerd-nat.*")))


def previous(ledger: Ledger) -> Wanted:
    """The version before this one, as it was left. If that is not known, with today's settings."""
    if len(ledger.versions) < 2:
        raise SetupError(f"{ledger.home} has no earlier version to go back to")
    version = Version.installed(ledger.home, ledger.versions[1])
    setup, flags = setups.load(version.directory) or setups.of_node(ledger), None
    setup = setups.without_gaps(ledger, setup)
    if sys.platform == "linux" and version.is_first_release:
        setup = setups.with_portmap(ledger, setup)
    if ledger.service and version.has_daemon:
        flags = ledger.service.flags if setup.daemon_flags is None else setup.daemon_flags
    now = ledger.service.flags if ledger.service else ()
    network_policy.check_rollback(ledger.subnet_file, version, now, flags or ())
    version.try_out(flags or ())
    return Wanted(
        version,
        ledger.subnet_file,
        setup.configs,
        flags,
        net_conf=setup.net_conf,
        is_rollback=True,
        given=setup.given,
        cluster_plugins=setup.cluster_plugins,
    )


def steps(ledger: Ledger, wanted: Wanted) -> Iterator[Step]:
    version = wanted.version
    if not version.is_staged:
        if version.has_own_python:
            interpreter.check_copyable()
        yield Step(f"copy pyflannel to {version.directory}", version.stage)
    # Another build is a better way back than this one in another wrapping.
    others = [name for name in ledger.versions if name != version.directory.name]
    others = [name for name in others if version.directory.with_name(name).exists()]
    others.sort(key=lambda name: name.startswith(version.build))
    order = [version.directory.name, *others[:1]]
    switch = Step(f"switch to {version.build}", partial(_switch, ledger, order, wanted))
    if ledger.versions[:1] not in ([], order[:1]):
        left = version.directory.with_name(ledger.versions[0])
        # After a rollback that failed, the node has a mixture.
        if left.name in order and not (wanted.is_rollback and setups.load(left)):
            text = f"keep the flags and configs of {left.name}"
            yield Step(text, partial(setups.save, left, setups.of_node(ledger)))
    is_switched = order == ledger.versions and wanted.subnet_file == ledger.subnet_file
    if not (wanted.is_rollback or is_switched):
        yield switch
    bin_dirs = {os.path.dirname(path) for path in ledger.placed if is_launcher(path)}
    for bin_dir in sorted({*bin_dirs, wanted.bin_dir or ledger.bin_dir}):
        for plugin, path in launchers.paths(bin_dir).items():
            if plugin in version.plugins:
                content: bytes | None = launchers.render(plugin, version, wanted.subnet_file)
                yield from _file(ledger, path, content, 0o755)
            elif path in ledger.placed and ledger.placed[path].original:
                # With no original, the newer launcher stays: a pod may not start without one.
                yield Step(f"put the earlier {path} back", partial(ledger.restore, path))
    if sys.platform == "linux" and "loopback" in version.plugins:
        yield from _loopback(ledger, wanted, bin_dirs)
    # Made here so that `uninstall` knows them for ours.
    for directory, mode in _state_directories(wanted).items():
        if not directory.exists():
            yield Step(f"make {directory}", partial(ledger.make_directories, directory, mode))
    for path, content in wanted.files.items():
        yield from _file(ledger, path, content, 0o644)
    if wanted.is_rollback and wanted.files:
        for path in setups.config_paths(ledger):
            if path not in wanted.files:
                yield Step(f"take back {path}", partial(ledger.restore, path))
    if sys.platform == "win32" and wanted.opens_firewall and not ledger.has_firewall_rule:
        yield Step("open UDP 4789 in the firewall", partial(_open_firewall, ledger))
    if wanted.daemon_flags is not None:
        yield from _service(ledger, wanted, wanted.daemon_flags)
    if sys.platform == "win32" and wanted.proxy:
        yield from kube_proxy.steps(ledger, wanted.proxy, version)
    if sys.platform == "linux" and version.is_first_release:
        restarts = wanted.daemon_flags is not None
        yield from pod_rules.steps(wanted.subnet_file, restarts_flanneld=restarts)
    if wanted.is_rollback:  # Last, so that one which failed can be repeated.
        yield switch
    plugins = wanted.cluster_plugins
    if plugins is not None and (wanted.given, [*plugins]) != (ledger.given, ledger.cluster_plugins):
        yield Step("remember the flags", partial(_remember, ledger, wanted.given, plugins))
    in_use = [ledger.service.version] if ledger.service and wanted.daemon_flags is None else []
    in_use += [ledger.kube_proxy.version] if ledger.kube_proxy and not wanted.proxy else []
    for directory in versions.unused(ledger.home, order + in_use):
        yield Step(f"remove {directory}", partial(versions.remove, directory))


def _loopback(ledger: Ledger, wanted: Wanted, bin_dirs: set[str]) -> Iterator[Step]:
    """Renew our loopback, and place one if the runtime would find none."""
    first = wanted.bin_dir or ledger.bin_dir
    ours = set(filter(ledger.is_ours, (os.path.join(each, "loopback") for each in bin_dirs)))
    is_found = any(Path(each, "loopback").exists() for each in (first, *wanted.searched))
    if not (is_found or wanted.is_rollback):
        ours.add(os.path.join(first, "loopback"))
    for path in sorted(ours):
        content = launchers.render("loopback", wanted.version, wanted.subnet_file)
        yield from _file(ledger, path, content, 0o755)


def _state_directories(wanted: Wanted) -> dict[Path, int]:
    if wanted.daemon_flags is None:
        return {}
    modes = {
        os.path.dirname(wanted.subnet_file): 0o755,
        store.DEFAULT_DIRECTORY: 0o755,
        flannel.DEFAULT_DIRECTORY: 0o700,
        **({os.path.dirname(SERVICE_LOG): 0o755} if sys.platform == "win32" else {}),
    }
    return {Path(os.path.abspath(path)): mode for path, mode in modes.items()}


def _switch(ledger: Ledger, order: list[str], wanted: Wanted) -> None:
    ledger.versions, ledger.subnet_file = order, wanted.subnet_file
    ledger.save()
    setups.discard(wanted.version.directory)


def _remember(ledger: Ledger, given: Given | None, cluster_plugins: Sequence[str]) -> None:
    ledger.given, ledger.cluster_plugins = given, list(cluster_plugins)
    ledger.save()


def _file(ledger: Ledger, path: str, content: bytes | None, mode: int) -> Iterator[Step]:
    if os.path.isdir(path):
        raise SetupError(f"{path} is a directory")
    if not holds(path, content):
        text = f"write {path}"
        if content is None:
            text = f"set {path} aside"
        elif os.path.lexists(path) and not ledger.is_ours(path):
            text += ", keeping the old one"
        yield Step(text, partial(ledger.place, path, content, mode))


def _service(ledger: Ledger, wanted: Wanted, flags: list[str]) -> Iterator[Step]:
    command = [*wanted.version.command("flanneld"), *flags]
    applied = hashlib.sha256(
        repr((command, [c for c in wanted.files.values() if c])).encode()
    ).hexdigest()

    def start() -> None:
        ledger.service = ledger.service or Service()
        ledger.service.flags, ledger.service.version = flags, wanted.version.directory.name
        ledger.service.net_conf = dict(wanted.net_conf) or ledger.service.net_conf
        ledger.service.applied = ""
        ledger.save()
        if has_new_secrets:
            secrets.save(wanted.secret_flags)
        manager.start(command, ledger)
        ledger.service.applied = applied
        ledger.save()

    manager.check()
    # Not part of the digest, against which any user could try passwords.
    has_new_secrets = not (wanted.is_rollback or secrets.are_saved(wanted.secret_flags))
    is_current = ledger.service and ledger.service.applied == applied and not has_new_secrets
    if not is_current or manager.is_stopped():
        shown = " ".join(map(_without_credentials, flags))
        yield Step(f"register and start {manager.NAME}: {shown}", start)


def _without_credentials(flag: str) -> str:
    name, equals, value = flag.partition("=")
    return name + equals + (settings.without_credentials(value) if "@" in value else value)


if sys.platform == "win32":

    def _open_firewall(ledger: Ledger) -> None:
        manager.open_firewall()
        ledger.has_firewall_rule = True
        ledger.save()
