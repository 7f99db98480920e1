"""install and uninstall from the offline zip, which brings its own Python."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.calls import SUBNET_ENV, environment
from tests.support.hosts import Daemon, run
from tests.support.manifest import Manifest
from tests.support.tools import ROOT, eventually
from tests.support.wine import PYTHON, SCRIPTS, SITECUSTOMIZE

HOME, BIN = "C:/hpc", r"C:\opt\cni\bin"
ENTRYPOINT = (r"C:\hpc\python\python.exe", "-I", "-S", r"C:\hpc\run.py")
CONFLIST = "C:/etc/cni/net.d/10-flannel.conflist"
RULE = 'rule name="pyflannel VXLAN"'
WRITERS = """
import sys, win32security as s
acl = s.GetFileSecurity(sys.argv[1], s.DACL_SECURITY_INFORMATION).GetSecurityDescriptorDacl()
aces = map(acl.GetAce, range(acl.GetAceCount()))
print(*(s.ConvertSidToStringSid(sid) for _, mask, sid in aces if mask & 6))
"""


@pytest.fixture(scope="session")
def unzipped(booted, wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("zip")
    archive = run([sys.executable, ROOT / "scripts/make-windows-zip", wheel, directory]).stdout
    shutil.unpack_archive(archive.decode().strip(), booted.path(HOME))
    shutil.rmtree(directory)
    # The zip's Python runs no sitecustomize, so the stand-in goes where `install` copies it too.
    with booted.path(f"{HOME}/lib/hns/native.py").open("a") as native:
        native.write(SITECUSTOMIZE)
    netsh = booted.path("C:/windows/system32/netsh.exe")
    run([booted.compiler, ROOT / "tests/simulator/netsh.c", "-o", netsh])


@pytest.fixture
def windows(windows, unzipped, monkeypatch):
    monkeypatch.setattr(windows, "bin", BIN)
    monkeypatch.setitem(windows.env, "WINEDLLOVERRIDES", "mscoree=;mshtml=;netsh.exe=n")
    yield windows
    windows.run(rf"{SCRIPTS}\flanneld.exe", "--unregister-service")  # If the test failed.
    shutil.rmtree(windows.path("C:/opt"), ignore_errors=True)
    windows.path("C:/netsh.log").unlink(missing_ok=True)


def pyflannel(windows, *arguments, **options):
    return windows.run("cmd", "/c", r"C:\hpc\pyflannel.cmd", *arguments, timeout=300, **options)


def snapshot(windows):
    paths = (
        path for top in ("etc", "opt", "run", "var") for path in windows.drive.glob(f"{top}/**/*")
    )
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


def first_plugin(windows):
    conflist = json.loads(windows.path(CONFLIST).read_text())
    return conflist | conflist["plugins"][0]


def test_from_a_bare_node_to_a_pod_and_back(windows, sim, kernel, cluster):
    cluster.add_node("win1", "10.244.1.0/24")
    windows.write("C:/etc/kubernetes/kubelet.conf", cluster.kubeconfig.read_text())
    windows.write("C:/etc/cni/net.d/0-containerd-nat.conf", '{"name": "nat", "type": "nat"}')
    windows.write("C:/opt/cni/bin/host-local.exe", "Go's")
    before, routes = snapshot(windows), windows.host.routes()

    pyflannel(windows, "install", "--preset=kubeadm", "--node-name=win1")
    pyflannel(windows, "wait", "--timeout=90")

    assert [path.name for path in windows.path(CONFLIST).parent.iterdir()] == [
        "10-flannel.conflist"
    ]
    opened = f"advfirewall firewall add {RULE} dir=in action=allow protocol=UDP localport=4789"
    assert windows.path("C:/netsh.log").read_text().splitlines()[-1].endswith(opened)
    writers = windows.run(PYTHON, "-c", WRITERS, rf"{BIN}\.pyflannel").stdout.decode().split()
    assert "S-1-5-18" in writers
    assert not {"S-1-1-0", "S-1-5-11", "S-1-5-32-545"} & set(writers)
    config, netns = first_plugin(windows), sim.add_namespace()
    windows.plugin(config, environment("ADD", netns=netns)).ok()
    log = windows.path("C:/var/log/flanneld/flanneld.log")
    eventually(lambda: "ADD pod1 served" in log.read_text())
    windows.write(proxy := "C:/etc/kube-proxy.yaml", "kind: KubeProxyConfiguration\n")
    pyflannel(windows, "kube-proxy-config", f"--update={proxy}")
    assert "10.244.1.2" in windows.path(proxy).read_text()
    windows.path(proxy).unlink()
    assert b"flanneld is ready" in pyflannel(windows, "doctor").stdout
    assert b"nothing to do" in pyflannel(windows, "install", "--node-name=win1").stdout

    assert b"pods are attached (pod1_" in pyflannel(windows, "uninstall", check=False).stderr
    pyflannel(windows, "uninstall", "--force")
    assert (sim.all("Network"), sim.all("Endpoint")) == ([], [])
    assert (snapshot(windows), windows.host.routes()) == (before, routes)
    assert windows.path("C:/netsh.log").read_text().splitlines()[-1].endswith(f"delete {RULE}")
    query = "import win32serviceutil as u; u.QueryServiceStatus('flanneld')"
    assert b"1060" in windows.run(PYTHON, "-c", query, check=False).stderr


def test_the_manifests_pods_and_an_upgrade_under_adds(windows, sim, kernel, cluster):
    cluster.add_node("win1", "10.244.1.0/24")
    manifest, sandbox = Manifest(cluster), {"CONTAINER_SANDBOX_MOUNT_POINT": "C:\\etc\\pod\\"}
    windows.write("C:/etc/pod/etc/kube-flannel/net-conf.json", manifest.net_conf)
    account = windows.path("C:/etc/pod/var/run/secrets/kubernetes.io/serviceaccount")
    cluster.mount_service_account(account, "kube-flannel")
    (install, env), (flanneld, daemon_env) = manifest.containers("pyflannel-windows", "win1")
    *proxy_steps, (proxy, _) = manifest.containers("kube-proxy-windows", "win1")

    windows.run(*ENTRYPOINT, *install, env=env | sandbox, timeout=300)
    daemon = Daemon(windows.command(*ENTRYPOINT, *flanneld), windows.env | daemon_env | sandbox)
    try:
        for arguments, _ in proxy_steps:
            windows.run(*ENTRYPOINT, *arguments, env=sandbox)
    finally:
        with sim.at_rest():
            windows.kill(daemon)
    written = windows.path(proxy[0].removeprefix("--config=").replace("\\", "/")).read_text()
    assert yaml.safe_load(written)["winkernel"]["sourceVip"] == "10.244.1.2"

    config, launcher = first_plugin(windows), windows.path("C:/opt/cni/bin/flannel.exe")
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    first, is_over = launcher.read_bytes(), threading.Event()

    def add_pods():
        count = 0
        while count < 200 and not is_over.is_set():
            count += 1
            windows.plugin(config, environment("ADD", f"pod{count}", sim.add_namespace())).ok()
        return count

    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add_pods)
        try:
            pyflannel(windows, "install", "--plugins-only")  # Another version, having no daemon.
            assert launcher.read_bytes() != first
            pyflannel(windows, "install", "--rollback")
        finally:
            is_over.set()
        assert adding.result() == len(sim.all("Endpoint")) > 1
    assert launcher.read_bytes() == first

    windows.path(HOME).rename(gone := windows.path("C:/gone"))  # As the pod's files are, by now.
    try:
        windows.plugin(config, environment("DEL", "pod1")).ok()
    finally:
        gone.rename(windows.path(HOME))
