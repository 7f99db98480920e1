"""`config check`: telling what each file is, and checking the conflists against the net-conf."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cni import text
from cni.config import Address, Field, Prefix
from cni.errors import CniError
from cni.plugin_types import WINDOWS_TYPES
from flannel.errors import SetupError
from flannel.inputs.reading import parse_yaml_stream, read_yaml, reading
from flannel.tools.config import (
    conf_dir,
    manifest,
    multus,
    net_conf_checks,
    node_list,
    rbac,
    templates,
)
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
    blanks: Sequence[str] = ()  # The keys that a start script fills in.

    @property
    def is_net_conf(self) -> bool:
        return bool(
            {"network", "ipv6network", "backend"} & set(map(str.lower, self.document.value))
        )


class _NodeList(NamedTuple):
    source: str
    content: str


_Opened = Finding | _Config | _NodeList


def review(paths: Sequence[str], known: Known) -> list[Finding]:
    findings: list[Finding] = []
    configs: list[_Config] = []
    lists: list[_NodeList] = []
    for path in paths:
        try:
            for each in _open_directory(path) if os.path.isdir(path) else _open_file(path):
                if isinstance(each, Finding):
                    findings.append(each)
                elif isinstance(each, _NodeList):
                    lists.append(each)
                else:
                    configs.append(each)
        except SetupError as error:
            findings.append(Finding("fail", "unreadable", str(error)))
    findings += _check_together(configs, known)
    read = (net_conf_checks.read(c.document, windows=False) for c in configs if c.is_net_conf)
    net_confs = next(read, [])
    for source, content in lists:
        findings += node_list.check(content, source, net_confs)
    return worst_first(dict.fromkeys(findings))


def _open_directory(directory: str) -> Iterator[_Opened]:
    winner, findings = conf_dir.check_directory(directory)
    yield from findings
    if winner:
        yield _Config(winner, conf_dir.load(winner))


def _open_file(path: str) -> Iterator[_Opened]:
    with reading(path):
        content = text.read(path)
        is_json = content.lstrip().startswith("{") or path.endswith((".json", ".conf", ".conflist"))
        if is_json:
            documents = [Field(text.parse_json(content.encode(), path))]
        else:
            parsed = parse_yaml_stream(read_yaml(path))
            documents = [Field(each) for each in parsed if isinstance(each, dict)]
        if any("nodes" in map(str.lower, map(str, each.mapping())) for each in documents):
            yield _NodeList(path, read_yaml(path))
        elif is_json and not documents[0]["kind"]:
            yield (config := _config(path, documents[0], os.path.dirname(path)))
            if not config.is_net_conf:  # Only a warning, since no runtime is known to read it.
                yield from (f._replace(verdict="warn") for f in conf_dir.check_loadable(path))
        else:
            yield from _open_manifest(path, manifest.parse(documents))


def _open_manifest(path: str, found: manifest.Manifest) -> Iterator[_Opened]:
    yield from rbac.check(found, path)
    # With a ConfigMap for each system, which of them reads a file cannot be told.
    is_shared = sum(map(bool, found.configs.values())) == 1
    systems = frozenset(found.systems if is_shared else ())
    for name, files in found.configs.items():
        for key, value in files.items():
            source = f"{path} ({name}/{key})"
            try:
                config = _config(source, Field(text.parse_json(value.encode(), source)), None)
                filled, blanks = templates.fill(
                    config.document, is_scripted=found.has_script_for(key)
                )
                yield _Config(source, filled, f"{path} {name}", systems, blanks)
            except CniError as error:
                yield Finding("fail", "unreadable", str(error))


def _config(source: str, document: Field, directory: str | None) -> _Config:
    with suppress(CniError):  # The check itself reports it.
        document = multus.unwrapped(document, directory)
    return _Config(source, document)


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
        yield from _check_conflist(conflist, context)
    for source, document, group, *_ in net_confs:
        systems = readers[source] or {"linux" if group else known.host_system}
        yield from net_conf_checks.check_net_conf(
            document, source, windows="windows" in systems, linux="linux" in systems
        )


def _check_conflist(conflist: _Config, context: Context) -> Iterator[Finding]:
    with suppress(CniError):  # The check itself reports it.
        if multus.is_multus(conflist.document):
            yield conf_dir.unseen_behind_multus(conflist.source)
            return
    for finding in check_conflist(conflist.document, conflist.source, context):
        if not conflist.blanks or finding.code not in templates.UNKNOWABLE:
            yield finding
    if conflist.blanks:
        cause = f"{conflist.source}: a start script has to fill in {', '.join(conflist.blanks)}"
        yield Finding("not checked", "conflist-template", cause, "run `pyflannel doctor` on a node")


def _system_of(conflist: _Config, known: Known) -> str:
    try:
        first = chain(conflist.document)[0]
        attacher = first["delegate"] or first
        if attacher["type"].text() in WINDOWS_TYPES or attacher["policies"]:
            return "windows"
    except CniError:
        pass  # The check itself reports it.
    return "linux" if conflist.group else known.host_system
