"""A support archive. It is made of chosen parts, never of whole directories, and then cleaned."""

import io
import json
import os
import platform
import zipfile
from collections.abc import Callable
from typing import Any

from cni import files, text
from flannel.build import build_id
from flannel.errors import TRANSIENT_ERRORS, FlannelError
from flannel.tools import status
from flannel.tools.config.conf_dir import SUFFIXES
from flannel.tools.doctor import redaction
from flannel.tools.survey.addresses import Addresses
from flannel.tools.survey.node import NodeSurvey

_LOG_BYTES = 1 << 20


def require_free(path: str) -> None:
    if os.path.lexists(path):
        raise FlannelError(f"{path} exists; give --bundle the name of a new file")
    if not os.path.isdir(directory := os.path.dirname(path) or "."):
        raise FlannelError(f"--bundle: there is no directory {directory}")


def write(path: str, node: NodeSurvey, report: dict[str, Any]) -> None:
    secrets = {node.flags.etcd_password}
    for each in filter(None, (node.flags.kubeconfig_file, node.flags.network_policy_kubeconfig)):
        secrets.update(redaction.in_kubeconfig(each))
    redactor, packed = redaction.Redactor(secrets), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in {"doctor.json": report, **_parts(node)}.items():
            if not isinstance(part, str):  # So that addresses and the like become text first.
                part = json.loads(json.dumps(part, default=str))
            clean = redactor.cleaned(part)
            content = clean if isinstance(clean, str) else json.dumps(clean, indent=1)
            archive.writestr(name, content.encode(errors="replace"))
    files.create(path, packed.getvalue(), 0o600)


def _parts(node: NodeSurvey) -> dict[str, Any]:
    versions = {"pyflannel": build_id(), "python": platform.python_version()}
    sources: dict[str, Callable[[], dict[str, Any]]] = {
        "versions": lambda: {"versions.json": versions | {"system": platform.platform()}},
        "status": lambda: {"status.json": status.report(node)},
        "ipam": lambda: {"ipam.json": [each.to_json() for each in Addresses(node).listed()]},
        "subnet.env": lambda: {"subnet.env": node.env.render().decode()},
        "CNI configs": lambda: {"cni-configs.json": _cni_configs(node.conf_dir)},
        "plugins": lambda: {"plugins.json": _sizes(node.bin_dir)},
        "log": lambda: {"flanneld.log": _tail(node.flags.log_file)} if node.flags.log_file else {},
        "network state": node.system.dump,
    }
    parts: dict[str, Any] = {}
    missing = {}
    for name, gather in sources.items():
        try:
            parts |= gather()
        except TRANSIENT_ERRORS as error:
            missing[name] = str(error)
    return parts | {"missing.json": missing}


def _cni_configs(directory: str) -> dict[str, Any]:
    """Other files are only named: Calico and Multus keep a kubeconfig here."""
    found: dict[str, Any] = dict.fromkeys(sorted(os.listdir(directory)))
    for name in (each for each in found if each.endswith(SUFFIXES)):
        try:
            content = files.read(os.path.join(directory, name)) or b""
            found[name] = redaction.cni_config(text.parse_json(content, name))
        except TRANSIENT_ERRORS as error:
            found[name] = str(error)
    return found


def _sizes(directory: str) -> dict[str, int]:
    return {each.name: each.stat(follow_symlinks=False).st_size for each in os.scandir(directory)}


def _tail(path: str) -> str:
    with open(path, "rb") as log:
        if os.path.getsize(path) > _LOG_BYTES:
            log.seek(-_LOG_BYTES, os.SEEK_END)
            log.readline()  # Half of a secret would not be recognised.
        return log.read(_LOG_BYTES).decode(errors="replace")
