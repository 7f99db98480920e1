"""A kube-flannel manifest: the configs in it, the systems that it runs on, and its RBAC."""

from collections.abc import Iterator
from typing import NamedTuple

from cni.config import Field
from cni.errors import ConfigError
from flannel.inputs.reading import parse_yaml_stream
from flannel.tools.config.conf_dir import SUFFIXES
from flannel.tools.findings import Finding

_NEEDED = [("list", "nodes"), ("watch", "nodes"), ("patch", "nodes/status")]


class Manifest(NamedTuple):
    configs: dict[str, dict[str, str]]  # Each ConfigMap's JSON files.
    systems: set[str]  # Those of its DaemonSets.
    rules: list[Field] | None  # None if it has no ClusterRole.


def parse(content: str) -> Manifest:
    documents = [Field(each) for each in parse_yaml_stream(content) if isinstance(each, dict)]
    objects = [item for each in documents for item in each["items"].items() or [each]]

    def of_kind(kind: str) -> list[Field]:
        return [each for each in objects if each["kind"].text() == kind]

    configs = {
        each["metadata"]["name"].text(): _files(each["data"]) for each in of_kind("ConfigMap")
    }
    if not any(configs.values()):
        raise ConfigError("not a conflist, a net-conf.json, or a manifest with one in a ConfigMap")
    selectors = (each["spec"]["template"]["spec"]["nodeSelector"] for each in of_kind("DaemonSet"))
    systems = {selector["kubernetes.io/os"].text("linux") for selector in selectors}
    roles = of_kind("ClusterRole")
    rules = [rule for role in roles for rule in role["rules"].items()] if roles else None
    return Manifest(configs, systems, rules)


def check_rbac(manifest: Manifest, source: str) -> Iterator[Finding]:
    if (rules := manifest.rules) is None:
        return
    lacking = [
        f"{verb} on {resource}"
        for verb, resource in _NEEDED
        if not any(
            _has(rule["verbs"], verb) and _has(rule["resources"], resource) for rule in rules
        )
    ]
    if lacking:
        cause = f"{source}: no ClusterRole allows {', '.join(lacking)}"
        yield Finding("fail", "manifest-rbac", cause, "add that to flannel's")


def _files(data: Field) -> dict[str, str]:
    names = (name for name in data.mapping() if str(name).lower().endswith(SUFFIXES))
    # A .conf can also be kube-proxy's, which is YAML.
    return {
        name: data[name].text()
        for name in names
        if name.lower().endswith(".json") or data[name].text().lstrip().startswith("{")
    }


def _has(listed: Field, wanted: str) -> bool:
    return not {wanted, "*"}.isdisjoint(listed.texts())
