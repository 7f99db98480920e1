"""`config check`: telling what each file is, and checking the conflists against the net-conf."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cni import text
from cni.config import Address, Field, Prefix
from cni.errors import CniError
from cni.plugin_types import WINDOWS_TYPES
from flannel.errors import SetupError
from flannel.inputs.reading import read_yaml, reading
from flannel.tools.config import conf_dir, manifest, net_conf_checks
from flannel.tools.config.checks import Context, check_conflist
from flannel.tools.config.rehearsal import chain
from flannel.tools.findings import Finding, worst_first


class Known(NamedTuple):
    """What the command line and the machine say."""

    system: str | None  # Overrides what each file suggests.
    host_system: str
    service_cidrs: Sequence[Prefix] = ()
    node_address: Address | None = None


class _Config(NamedTuple):
    source: str
    document: Field
    group: str = ""  # Its ConfigMap, where it has one.
    systems: frozenset[str] = frozenset()  # Those that read it, where the manifest says.

    @property
    def is_net_conf(self) -> bool:
        return bool(
            {"network", "ipv6network", "backend"} & set(map(str.lower, self.document.value))
        )


def review(paths: Sequence[str], known: Known) -> list[Finding]:
    findings: list[Finding] = []
    configs: list[_Config] = []
    for path in paths:
        try:
            for each in _open_directory(path) if os.path.isdir(path) else _open_file(path):
                if isinstance(each, Finding):
                    findings.append(each)
                else:
                    configs.append(each)
        except SetupError as error:
            findings.append(Finding("fail", "unreadable", str(error)))
    findings += _check_together(configs, known)
    return worst_first(findings)


def _open_directory(directory: str) -> Iterator[Finding | _Config]:
    winner, findings = conf_dir.check_directory(directory)
    yield from findings
    if winner:
        with reading(winner):
            yield _config(winner, text.read(winner))


def _open_file(path: str) -> Iterator[Finding | _Config]:
    with reading(path):
        content = text.read(path)
        is_json = content.lstrip().startswith("{") or path.endswith((".json", ".conf", ".conflist"))
        if is_json and not (config := _config(path, content)).document["kind"]:
            yield config
            if not config.is_net_conf:  # Only a warning, since no runtime is known to read it.
                yield from (f._replace(verdict="warn") for f in conf_dir.check_loadable(path))
            return
        found = manifest.parse(read_yaml(path))
        yield from manifest.check_rbac(found, path)
    # With a ConfigMap for each system, which of them reads a file cannot be told.
    is_shared = sum(map(bool, found.configs.values())) == 1
    systems = frozenset(found.systems if is_shared else ())
    for name, files in found.configs.items():
        for key, value in files.items():
            try:
                config = _config(f"{path} ({name}/{key})", value)
                yield config._replace(group=f"{path} {name}", systems=systems)
            except CniError as error:
                yield Finding("fail", "unreadable", str(error))


def _config(source: str, content: str) -> _Config:
    return _Config(source, Field(text.parse_json(content.encode(), source)))


def _check_together(configs: list[_Config], known: Known) -> Iterator[Finding]:
    net_confs = [each for each in configs if each.is_net_conf]
    readers = {each.source: {*each.systems, *filter(None, [known.system])} for each in net_confs}
    for conflist in (each for each in configs if not each.is_net_conf):
        system = known.system or _system_of(conflist, known)
        context = Context(system == "windows", (), known.service_cidrs, known.node_address)
        if net_confs:
            nearest = min(net_confs, key=lambda each: each.group != conflist.group)
            readers[nearest.source].add(system)
            as_read = net_conf_checks.read(nearest.document, windows=context.windows)
            context = context._replace(net_confs=as_read)
        yield from check_conflist(conflist.document, conflist.source, context)
    for source, document, group, _ in net_confs:
        systems = readers[source] or {"linux" if group else known.host_system}
        yield from net_conf_checks.check_net_conf(
            document, source, windows="windows" in systems, linux="linux" in systems
        )


def _system_of(conflist: _Config, known: Known) -> str:
    try:
        first = chain(conflist.document)[0]
        attacher = first["delegate"] or first
        if attacher["type"].text() in WINDOWS_TYPES or attacher["policies"]:
            return "windows"
    except CniError:
        pass  # The check itself reports it.
    return "linux" if conflist.group else known.host_system
