"""Checks of what the container runtime will use: its CNI config and the plugins' executables."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress

from cni import files
from cni.config import Prefix
from cni.plugin_types import WINDOWS_TYPES
from cni.plugins import bridge
from flannel.clients import kubeconfig
from flannel.tools.config import checks, conf_dir, discover
from flannel.tools.config.rehearsal import chain
from flannel.tools.doctor.check import Problem, some
from flannel.tools.findings import Finding
from flannel.tools.install import exposure
from flannel.tools.install import launchers as installed
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey

_LARGEST_LAUNCHER = 1 << 20  # Go's plugins are all larger.


def config_findings(node: NodeSurvey, service_cidrs: list[Prefix]) -> list[Finding]:
    path, findings = conf_dir.check_directory(node.conf_dir)
    if node.runtime_error:
        cause = f"{node.conf_dir} and {node.bin_dir} may not be containerd's: {node.runtime_error}"
        findings.append(Finding("not checked", "runtime-config", cause))
    if not path:
        return findings
    env, underlay = if_known(lambda: node.env), if_known(lambda: node.underlay(node.configs[0]))
    context = checks.Context(
        windows=node.client is not None,
        net_confs=if_known(lambda: node.configs) or (),
        service_cidrs=service_cidrs or if_known(lambda: _discovered(node)) or (),
        node_address=underlay.address if underlay else None,
        ip_masq=env.ip_masq if env else node.flags.ip_masq,
    )
    return findings + checks.check_conflist(node.conflist, path, context)


def missing(node: NodeSurvey) -> Iterator[Problem]:
    if absent := [name for name in _needed(node) if not _executable(node, name)]:
        cause = f"the CNI config needs {some(absent)}, which {node.bin_dir} lacks"
        remedy = "`pyflannel install` places ours; the others come from containernetworking/plugins"
        yield Problem("fail", cause, remedy)


def loopback(node: NodeSurvey) -> Iterator[Problem]:
    """Only a warning, since CRI-O and containerd 2 can bring up a pod's lo themselves."""
    if not _executable(node, "loopback"):
        cause = f"{node.bin_dir} lacks loopback, without which containerd starts no pod by default"
        yield Problem("warn", cause, "run `pyflannel install` again")


def exposed(node: NodeSurvey) -> Iterator[Problem]:
    for cause in exposure.writable_by_anyone([*node.bin_dirs, node.conf_dir]):
        yield Problem("warn", cause, exposure.REMEDY)


def launchers(node: NodeSurvey) -> Iterator[Problem]:
    states, remedy = installed.states(node.bin_dir), "run `pyflannel install` again"
    needed = if_known(lambda: _needed(node)) or []
    for name in (name for name, state in states.items() if state == "foreign"):
        cause = f"something has overwritten our {name} in {node.bin_dir}"
        # Mostly it is Go's plugin of that name, from an init container or a distribution's upgrade.
        if name in needed and not _is_a_plugin(_executable(node, name)):
            yield Problem("fail", f"{cause}, and what is there does not work", remedy)
        else:
            yield Problem("warn", cause, f"{remedy}, and stop what copies plugins there")
    if "outdated" in states.values():
        yield Problem("warn", "the plugins are of another version than this command", remedy)
    if not states:
        yield Problem("ok", f"`pyflannel install` has put nothing in {node.bin_dir} to overwrite")


def _is_a_plugin(path: str | None) -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        env = os.environ | {"CNI_COMMAND": "VERSION"}
        done = subprocess.run([path or ""], input=b"{}", env=env, capture_output=True, timeout=10)
        return b"supportedVersions" in done.stdout
    return False


def _discovered(node: NodeSurvey) -> list[Prefix]:
    if not node.flags.kube_subnet_mgr or not node.leases:  # One wait for a dead server is enough.
        return []
    with kubeconfig.connect(node.flags.kubeconfig_file, node.flags.kube_api_url) as api:
        return discover.service_cidrs(api)


def _needed(node: NodeSurvey) -> list[str]:
    """The chain's plugins, and those that the first starts. Ours start none that they contain."""
    first, *later = chain(node.conflist)
    name, started = first["type"].text(), []
    is_ours = _is_ours(_executable(node, name))
    if name == "flannel":
        delegate = first["delegate"]["type"].text("win-bridge" if node.client else "bridge")
        is_ours &= delegate in WINDOWS_TYPES or (
            delegate == "bridge" and bridge.can_serve(first["delegate"])
        )
        started += [] if is_ours else [delegate]
        if not is_ours and delegate == "bridge" and first["capabilities"]["portMappings"].value:
            started.append("portmap")
    ipam = first["ipam"]["type"].text("host-local" if name == "flannel" else "")
    started += [ipam] if ipam and not (is_ours and ipam == "host-local") else []
    return list(dict.fromkeys([name, *started, *(each["type"].text() for each in later)]))


def _executable(node: NodeSurvey, name: str) -> str | None:
    names = (f"{name}.exe", name) if node.client else (name,)
    plain = [each for each in names if os.path.basename(each) == each]
    paths = (os.path.join(bin_dir, each) for bin_dir in node.bin_dirs for each in plain)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def _is_ours(path: str | None) -> bool:
    """A launcher, or the script that pip makes. If there is none, the remedy is ours."""
    if path is None:
        return True
    content = files.read(path) if os.path.getsize(path) < _LARGEST_LAUNCHER else None
    return any(mark in (content or b"") for mark in (b"from launcher import", b"from cni."))
