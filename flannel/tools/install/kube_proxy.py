"""kube-proxy on a Windows node: its config, its kubeconfig and its service."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob
from typing import Any, NamedTuple

import msgspec
import yaml

from cni import files
from flannel.clients import kubeconfig, kubeconfig_format
from flannel.clients.kubernetes import ApiError
from flannel.clients.kubernetes_types import Object, Resource
from flannel.errors import FlannelError, SetupError
from flannel.tools import kube_proxy
from flannel.tools.install import Step
from flannel.tools.install.ledger import KubeProxy, Ledger, holds
from flannel.tools.install.versions import Version
from flannel.tools.kube_proxy_service import LOG, NAME, running_config

CONFIG = os.path.abspath(files.on_system_drive("/etc/kube-flannel/kube-proxy.yaml"))
_ENDPOINT_SLICES = Resource("EndpointSlice", "/apis/discovery.k8s.io/v1", "endpointslices", Object)


class Wanted(NamedTuple):
    program: str
    credentials: str  # A kubeconfig that was given for kube-proxy alone, or empty.
    daemon_kubeconfig: str | None
    node_name: str
    network_name: str
    ipam_directory: str

    @property
    def kubeconfig(self) -> str:
        if path := self.credentials or self.daemon_kubeconfig:
            return path
        raise SetupError("kube-proxy needs credentials; pass --kube-proxy-kubeconfig")


def cautions(wanted: Wanted) -> Iterator[str]:
    """With kubelet's own role, kube-proxy would start and never serve a Service."""
    try:
        with kubeconfig.connect(wanted.kubeconfig) as api:
            next(api.list(_ENDPOINT_SLICES.within("default")), None)
    except FlannelError as error:
        is_forbidden = isinstance(error, ApiError) and error.status == 403
        yield f"kube-proxy {error}" + ("; docs/joining.md has the role" if is_forbidden else "")


def kubeconfig_from(path: str) -> bytes:
    """Its current context. Files are named and not copied, since kubelet renews its certificate."""
    config = kubeconfig_format.load(os.path.abspath(path))

    def section(struct: msgspec.Struct, *paths: str) -> dict[str, Any]:
        given = {key: value for key, value in msgspec.to_builtins(struct).items() if value}
        return given | {key: config.locate(given[key]) for key in paths if key in given}

    user = section(config.user, "client-certificate", "client-key", "tokenFile")
    if config.user.exec:
        command = config.user.exec.command
        user["exec"] = section(config.user.exec, *(["command"] if os.path.dirname(command) else []))
        user["exec"]["interactiveMode"] = "Never"
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": NAME, "cluster": section(config.cluster, "certificate-authority")}],
        "users": [{"name": NAME, "user": user}],
        "contexts": [{"name": NAME, "context": {"cluster": NAME, "user": NAME}}],
        "current-context": NAME,
    }
    return yaml.safe_dump(document, sort_keys=False).encode()


if sys.platform == "win32":
    from flannel.daemon import service
    from flannel.tools.install import windows

    def steps(ledger: Ledger, wanted: Wanted, version: Version) -> Iterator[Step]:
        if not os.path.isfile(wanted.program):
            raise SetupError(f"--kube-proxy: there is no file {wanted.program}")
        credentials, path = kubeconfig_from(wanted.kubeconfig), _kubeconfig_path(ledger)
        if not holds(path, credentials):
            yield Step(f"write {path}", partial(_write_kubeconfig, ledger, credentials))
        keys = kube_proxy.keys({"networkName": wanted.network_name})
        keys |= {"hostnameOverride": wanted.node_name, "clientConnection": {"kubeconfig": path}}
        if not os.path.exists(CONFIG):
            content = kube_proxy.render(keys).encode()
            yield Step(f"write {CONFIG}", partial(ledger.place, CONFIG, content))
        elif (edit := kube_proxy.edited(CONFIG, keys)).changes:
            text = f"set {', '.join(edit.changes)} in {CONFIG}"
            yield Step(text, partial(ledger.place, CONFIG, edit.content.encode()))
        command = [*version.command("pyflannel"), "run-kube-proxy", wanted.program]
        command += [f"--config={CONFIG}", f"--network-name={wanted.network_name}"]
        command += [f"--ipam-dir={wanted.ipam_directory}"]
        held = os.stat(wanted.program)  # A new kube-proxy.exe or new credentials need a restart.
        inputs = (command, credentials, held.st_size, held.st_mtime_ns)
        applied = hashlib.sha256(repr(inputs).encode()).hexdigest()
        record = KubeProxy(wanted.program, wanted.credentials, version.directory.name, applied)
        if ledger.kube_proxy != record or not service.is_running(NAME):
            text = f"register and start {NAME}: {wanted.program}, once the network is ready"
            yield Step(text, partial(_start, ledger, command, record))

    def removal(ledger: Ledger) -> Iterator[Step]:
        if ledger.kube_proxy or os.path.exists(_kubeconfig_path(ledger)):
            yield Step(f"stop and remove {NAME}", partial(_remove, ledger))

    def _kubeconfig_path(ledger: Ledger) -> str:
        return str(ledger.home / NAME / "kubeconfig.yaml")

    def _write_kubeconfig(ledger: Ledger, content: bytes) -> None:
        # A file gets its directory's access list. This one can hold a key.
        files.make_directories(os.path.dirname(path := _kubeconfig_path(ledger)), 0o700)
        files.replace(path, content, 0o600, durable=True)

    def _start(ledger: Ledger, command: list[str], record: KubeProxy) -> None:
        ledger.kube_proxy = msgspec.structs.replace(record, applied="")
        ledger.save()
        windows.start(command, ledger, NAME)
        ledger.kube_proxy = record
        ledger.save()

    def _remove(ledger: Ledger) -> None:
        windows.remove(ledger, NAME)
        logs = [LOG, *glob(f"{escape(LOG)}.[0-9]")]
        for path in (*logs, running_config(ledger.subnet_file), _kubeconfig_path(ledger)):
            files.remove(path)
        with suppress(FileNotFoundError):
            os.rmdir(ledger.home / NAME)
        ledger.kube_proxy = None
        ledger.save()
