"""kube-proxy's files, and the service that runs it."""

import logging
import logging.handlers
import os
import signal
import subprocess
import threading

import pytest
import yaml

from flannel.cli import pyflannel
from flannel.tools import kube_proxy, kube_proxy_service
from flannel.tools.install.kube_proxy import kubeconfig_from
from tests.support.calls import SUBNET_ENV
from tests.support.manifest import DEPLOY
from tests.support.tools import eventually, program

CONFIG = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"
KUBELET = """
clusters: [{name: c, cluster: {server: "https://192.0.2.1:6443", certificate-authority: ca.crt}}]
contexts: [{name: x, context: {cluster: c, user: u}}]
current-context: x
users:
- {name: u, user: {client-certificate: /pki/current.pem, client-key: /pki/current.pem}}
- {name: admin, user: {token: secret}}
"""


@pytest.fixture
def logged(monkeypatch):
    """The service's messages. caplog loses those that come between set-up and the test."""
    handler = logging.handlers.BufferingHandler(1000)
    monkeypatch.setattr(kube_proxy_service.log, "handlers", [handler])
    return lambda: [each.getMessage() for each in handler.buffer]


@pytest.fixture
def starts(client, tmp_path, monkeypatch, caplog, logged):
    """Runs the service, and lists the process and the config of each start."""
    caplog.set_level(logging.INFO, "flannel")
    monkeypatch.setattr(kube_proxy_service, "POLL_SECONDS", 0.005)
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    (tmp_path / "config").write_text(CONFIG)
    noted, script = tmp_path / "starts", tmp_path / "kube-proxy"
    noted.touch()
    script.write_text(
        f'#!/bin/sh\nprintf -- "---\\npid: $$\\n%s\\n" "$(cat "${{1#*=}}")" >>{noted}\n'
        "exec sleep 60"
    )
    script.chmod(0o755)
    paths = map(str, (script, tmp_path / "config", tmp_path / "subnet.env", tmp_path))
    supervisor = kube_proxy_service.Supervisor(kube_proxy_service.Paths(*paths), client, None)
    stop = threading.Event()
    (thread := threading.Thread(target=supervisor.serve, args=[stop])).start()

    def listed():
        return list(yaml.safe_load_all(noted.read_text()))

    yield listed
    stop.set()
    thread.join()
    assert not any(os.path.exists(f"/proc/{each['pid']}") for each in listed())


def test_it_starts_once_the_network_is_ready_and_follows_it(starts, sim, client, tmp_path, logged):
    def start(number):
        return eventually(lambda: starts()[number:])[0]

    eventually(lambda: "waiting: HNS has no network for 10.244.1.0/24" in logged())
    assert starts() == []
    sim.add_network("flannel.4096", "Overlay")
    assert start(0)["winkernel"] == {"networkName": "flannel.4096", "sourceVip": "10.244.1.2"}
    os.kill(start(0)["pid"], signal.SIGKILL)
    assert start(1)["winkernel"] == start(0)["winkernel"]
    client.delete_network(client.networks()[0].id)
    sim.add_network("flannel.4096", "Overlay")
    assert start(2)["winkernel"] == start(0)["winkernel"]
    (tmp_path / "edited").write_text(f"{CONFIG}winkernel: {{enableDSR: true}}")
    (tmp_path / "edited").replace(tmp_path / "config")
    assert start(3)["winkernel"]["enableDSR"] is True
    (tmp_path / "config").write_text("kind: [")
    eventually(lambda: any("not valid YAML" in each for each in logged()))
    assert (len(starts()), os.path.exists(f"/proc/{start(3)['pid']}")) == (4, True)


def test_an_update_replaces_a_linux_mode_and_says_so(client, sim, tmp_path, capsys):
    sim.add_network("flannel.4096", "Overlay")
    (tmp_path / "env").write_text(SUBNET_ENV)
    (path := tmp_path / "config").write_text(f"{CONFIG}mode: ipvs  # fast\n")
    flags = [f"--subnet-file={tmp_path}/env", f"--ipam-dir={tmp_path}", f"--update={path}"]
    assert pyflannel.main(["kube-proxy-config", *flags], client=client) == 0
    assert 'mode: "kernelspace"  # fast' in path.read_text()
    assert "set mode to kernelspace" in capsys.readouterr().out


def test_the_real_kube_proxy_reads_every_key_that_we_write(tmp_path):
    keys = kube_proxy.keys({"networkName": "flannel.4096", "sourceVip": "10.244.1.2"})
    keys |= {"hostnameOverride": "win1", "clientConnection": {"kubeconfig": r"C:\k\config"}}
    (tmp_path / "ours").write_text(kube_proxy.render(keys | {"mode": "iptables"}))
    command = [program("kube-proxy"), "--config=ours", "--write-config-to=read"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    read = yaml.safe_load((tmp_path / "read").read_text())
    assert read["hostnameOverride"] == "win1"
    for section in ("winkernel", "clientConnection"):
        assert read[section].items() >= keys[section].items()


def test_its_kubeconfig_names_kubelets_files_and_holds_no_other_user(tmp_path):
    (tmp_path / "kubelet.conf").write_text(KUBELET)
    written = yaml.safe_load(kubeconfig_from(str(tmp_path / "kubelet.conf")))
    assert written["clusters"][0]["cluster"]["certificate-authority"] == f"{tmp_path}/ca.crt"
    assert [each["user"] for each in written["users"]] == [
        yaml.safe_load(KUBELET)["users"][0]["user"]
    ]


@pytest.mark.parametrize("preset", ["k3s", "rke2"])
def test_a_distributions_own_kube_proxy_is_left_alone(preset, tmp_path, capsys):
    flags = [f"--preset={preset}", "--kube-proxy=kube-proxy.exe", f"--bin-dir={tmp_path}"]
    assert pyflannel.main(["install", *flags, "--dry-run"]) == 1
    assert f"{preset} runs kube-proxy itself" in capsys.readouterr().err


def test_the_manifests_selector_picks_kube_proxy_and_all_that_it_needs():
    documents = yaml.safe_load_all((DEPLOY / "pyflannel.yaml").read_text())
    picked = {
        (each["kind"], each["metadata"]["name"]): each
        for each in documents
        if each["metadata"].get("labels", {}).get("needed-by") == "kube-proxy"
    }
    daemon_set = picked.pop(("DaemonSet", "kube-proxy-windows"))
    pod = daemon_set["spec"]["template"]["spec"]
    sources = [each["valueFrom"] for each in pod["containers"][0]["env"]]
    assert picked.keys() == {
        ("Namespace", daemon_set["metadata"]["namespace"]),
        ("ServiceAccount", pod["serviceAccountName"]),
        ("ClusterRoleBinding", "pyflannel-kube-proxy"),
        *(("ConfigMap", s["configMapKeyRef"]["name"]) for s in sources if "configMapKeyRef" in s),
    }
