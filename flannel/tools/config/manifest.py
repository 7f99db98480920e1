"""A kube-flannel manifest: its objects, the configs in them, and the systems that it runs on."""

from typing import NamedTuple

from cni.config import Field
from cni.errors import ConfigError
from flannel.tools.config.conf_dir import SUFFIXES

_OS = "kubernetes.io/os"


class Manifest(NamedTuple):
    objects: list[Field]

    def of_kind(self, kind: str) -> list[Field]:
        return [each for each in self.objects if each["kind"].text() == kind]

    @property
    def configs(self) -> dict[str, dict[str, str]]:
        """Each ConfigMap's JSON files."""
        maps = self.of_kind("ConfigMap")
        return {each["metadata"]["name"].text(): _files(each["data"]) for each in maps}

    @property
    def systems(self) -> set[str]:
        """Those of its DaemonSets."""
        return {_system(each["spec"]["template"]["spec"]) for each in self.of_kind("DaemonSet")}

    def has_script_for(self, name: str) -> bool:
        """Whether a script in a ConfigMap mentions this file."""
        return any(
            name in str(content)
            for each in self.of_kind("ConfigMap")
            for key, content in each["data"].mapping().items()
            if str(key).endswith((".ps1", ".sh", ".cmd"))
        )


def parse(documents: list[Field]) -> Manifest:
    manifest = Manifest([item for each in documents for item in each["items"].items() or [each]])
    if not any(manifest.configs.values()):
        raise ConfigError(
            "not a conflist, a net-conf.json, a node list, or a manifest with a flannel config"
        )
    return manifest


def _system(pod: Field) -> str:
    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    by_affinity = [
        value
        for term in required["nodeSelectorTerms"].items()
        for match in term["matchExpressions"].items()
        if (match["key"].text(), match["operator"].text()) == (_OS, "In")
        for value in match["values"].texts()
    ]
    return pod["nodeSelector"][_OS].text(next(iter(by_affinity), "linux"))


def _files(data: Field) -> dict[str, str]:
    names = (name for name in data.mapping() if str(name).lower().endswith(SUFFIXES))
    # A .conf can also be kube-proxy's, which is YAML.
    return {
        name: data[name].text()
        for name in names
        if name.lower().endswith(".json") or data[name].text().lstrip().startswith("{")
    }
