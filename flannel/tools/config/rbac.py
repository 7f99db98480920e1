"""Whether a manifest's roles reach its flanneld, and allow what that does."""

from collections.abc import Iterator
from typing import NamedTuple

from cni.config import Field
from flannel.tools.config.manifest import Manifest
from flannel.tools.findings import Finding

_NEEDED = [("list", "nodes"), ("watch", "nodes"), ("patch", "nodes/status")]
_FOR_POLICY = [
    (verb, resource)
    for resource in ("pods", "namespaces", "networkpolicies")
    for verb in ("list", "watch")
]


class _Daemon(NamedTuple):
    name: str
    namespace: str  # Empty if it is left to kubectl or kustomize.
    account: str
    needs: dict[tuple[str, str], str]  # Each verb and resource, with why if that is not plain.


def check(manifest: Manifest, source: str) -> Iterator[Finding]:
    roles = {each["metadata"]["name"].text(): each for each in manifest.of_kind("ClusterRole")}
    bindings = manifest.of_kind("ClusterRoleBinding")
    unknown = _Daemon("", "", "", dict.fromkeys(_NEEDED, ""))
    for daemon in list(_daemons(manifest)) or [unknown]:
        names = list(roles)
        if bindings and daemon.account:
            names = [each["roleRef"]["name"].text() for each in bindings if _binds(each, daemon)]
            if not names:
                cause = f"{source}: {_unbound(daemon, bindings)}"
                yield Finding("fail", "manifest-rbac", cause, "correct the binding's subjects")
                continue
        if not names or not all(name in roles for name in names):  # The cluster has the rest.
            continue
        rules = [rule for name in names for rule in roles[name]["rules"].items()]
        lacking = [
            f"{verb} on {resource}{why}"
            for (verb, resource), why in daemon.needs.items()
            if not any(_has(r["verbs"], verb) and _has(r["resources"], resource) for r in rules)
        ]
        if lacking:
            cause = f"{source}: no ClusterRole of flanneld's allows {', '.join(lacking)}"
            yield Finding("fail", "manifest-rbac", cause, "add that to flannel's")


def _daemons(manifest: Manifest) -> Iterator[_Daemon]:
    """Those that log in as their ServiceAccount."""
    for daemon_set in manifest.of_kind("DaemonSet"):
        metadata, pod = daemon_set["metadata"], daemon_set["spec"]["template"]["spec"]
        for container in pod["containers"].items():
            words = [*container["command"].items(), *container["args"].items()]
            line = " ".join(str(word.value) for word in words)
            if "flanneld" not in line or "-kubeconfig-file" in line:
                continue
            variables = {each["name"].text() for each in container["env"].items()}
            needs = dict.fromkeys(_NEEDED, "")
            if "POD_NAME" in variables and "NODE_NAME" not in variables:
                needs["get", "pods"] = " (by which POD_NAME leads to the Node)"
            if "-network-policy" in line:
                needs |= dict.fromkeys(_FOR_POLICY, "")
            account = (pod["serviceAccountName"] or pod["serviceAccount"]).text("default")
            yield _Daemon(metadata["name"].text(), metadata["namespace"].text(), account, needs)


def _binds(binding: Field, daemon: _Daemon) -> bool:
    groups = ("system:serviceaccounts", f"system:serviceaccounts:{daemon.namespace}")
    for subject in binding["subjects"].items():
        kind, name = subject["kind"].text(), subject["name"].text()
        if kind == "Group" and name in (*groups, "system:authenticated"):
            return True
        is_account = (kind, name) == ("ServiceAccount", daemon.account)
        if is_account and daemon.namespace in ("", subject["namespace"].text()):
            return True
    return False


def _unbound(daemon: _Daemon, bindings: list[Field]) -> str:
    bound = [
        f"{subject['namespace'].text()}/{subject['name'].text()}"
        for binding in bindings
        for subject in binding["subjects"].items()
        if subject["kind"].text() == "ServiceAccount"
    ]
    account = f"{daemon.namespace}/{daemon.account}".lstrip("/")
    cause = f"the DaemonSet {daemon.name} runs as {account}, which no ClusterRoleBinding names"
    return cause + (f"; they name {', '.join(dict.fromkeys(bound))}" if bound else "")


def _has(listed: Field, wanted: str) -> bool:
    return not {wanted, "*"}.isdisjoint(listed.texts())
