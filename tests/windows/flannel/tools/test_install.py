"""install and uninstall from the offline zip, which brings its own Python."""

import json
import ntpath
import shutil
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.calls import SUBNET_ENV, environment
from tests.support.hosts import LAN_ADDRESS, Daemon, Namespace, run
from tests.support.manifest import Manifest
from tests.support.systemd import SystemdHost
from tests.support.tools import ROOT, eventually, examples
from tests.support.wine import PYTHON, SCRIPTS, SITECUSTOMIZE

HOME, BIN = "C:/hpc", r"C:\opt\cni\bin"
ENTRYPOINT = (r"C:\hpc\python\python.exe", "-I", "-S", r"C:\hpc\run.py")
CONFLIST = "C:/etc/cni/net.d/10-flannel.conflist"
RULE = 'rule name="pyflannel VXLAN"'
USERS = {"S-1-1-0", "S-1-5-11", "S-1-5-32-545"}
CONTAINERD = """version = 3
imports = ['C:\\Program Files\\containerd\\conf.d\\*.toml']
[plugins.'io.containerd.cri.v1.runtime'.cni]
  bin_dir = ''
  bin_dirs = ['c:/opt/cni/bin']
  conf_dir = 'c:/etc/cni/net.d'
"""
LIST_SERVICES = """
import sys
from flannel.clients import kubeconfig, kubernetes_types as types
services = kubeconfig.connect(sys.argv[1]).list(types.SERVICES.within("default"))
print(next(services).metadata.name)
"""
ALLOWED = """
import sys, win32security as s
acl = s.GetFileSecurity(sys.argv[1], s.DACL_SECURITY_INFORMATION).GetSecurityDescriptorDacl()
aces = map(acl.GetAce, range(acl.GetAceCount()))
print(*(s.ConvertSidToStringSid(sid) for _, mask, sid in aces if mask & int(sys.argv[2])))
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
    service(windows, "unregister", "kube-proxy")
    for made in ("C:/opt", "C:/k", "C:/Program Files/containerd"):
        shutil.rmtree(windows.path(made), ignore_errors=True)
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


def prepare_and_join(windows, cluster, directory):
    """As sig-windows-tools' scripts and `kubeadm join` leave a node, with the guide's role."""
    (directory / "role").write_text(textwrap.dedent(examples("joining.md", "yaml")[0]))
    cluster.apply(directory / "role")
    name = windows.run("hostname").stdout.decode().strip().lower()
    cluster.add_node(name, "10.244.1.0/24")
    certificate = "C:/var/lib/kubelet/pki/kubelet-client-current.pem"
    windows.write(certificate, cluster.kubelet_certificate(name))
    kubeconfig = json.loads(cluster.kubeconfig.read_text())
    kubeconfig["users"][0]["user"] = dict.fromkeys(
        ("client-certificate", "client-key"), certificate
    )
    windows.write("C:/etc/kubernetes/kubelet.conf", yaml.safe_dump(kubeconfig))
    windows.write("C:/Program Files/containerd/config.toml", CONTAINERD.replace("\n", "\r\n"))
    windows.write("C:/etc/cni/net.d/0-containerd-nat.conf", '{"name": "nat", "type": "nat"}')
    windows.write("C:/opt/cni/bin/host-local.exe", "Go's")
    windows.path("C:/k").mkdir()
    program = windows.path("C:/k/kube-proxy.exe")
    run([windows.compiler, ROOT / "tests/simulator/kube_proxy.c", "-o", program])
    return name


def service(windows, call, name):
    script = f"from flannel.daemon import service; print(service.{call}({name!r}))"
    return windows.run(PYTHON, "-c", script).stdout.decode().strip()


def test_the_kubeadm_guide_from_a_bare_node_to_a_pod_and_back(
    windows, sim, kernel, cluster, tmp_path
):
    name = prepare_and_join(windows, cluster, tmp_path)
    before, routes = snapshot(windows), windows.host.routes()

    guide = [line.split() for line in examples("joining.md", "powershell")[0].strip().splitlines()]
    installed, _, examined = (pyflannel(windows, *arguments) for _, *arguments in guide)

    assert {program for program, *_ in guide} == {r".\pyflannel.cmd"}
    assert b"has the role" not in installed.stderr
    assert b"flanneld is ready" in examined.stdout
    assert r"run-kube-proxy C:\k\kube-proxy.exe" in service(windows, "command_line", "kube-proxy")
    proxy_log = windows.path("C:/var/log/flanneld/kube-proxy.log")
    eventually(lambda: proxy_log.exists() and "sourceVip" in proxy_log.read_text(), 60)
    proxy = yaml.safe_load(windows.path("C:/run/flannel/kube-proxy.yaml").read_text())
    assert proxy["winkernel"] == {"networkName": "flannel.4096", "sourceVip": "10.244.1.2"}
    assert (proxy["mode"], proxy["hostnameOverride"]) == ("kernelspace", name)
    credentials = proxy["clientConnection"]["kubeconfig"]
    assert windows.run(PYTHON, "-c", LIST_SERVICES, credentials).stdout.strip() == b"kubernetes"
    readers = windows.run(PYTHON, "-c", ALLOWED, ntpath.dirname(credentials), "1").stdout.decode()
    assert ("S-1-5-18" in readers, USERS & set(readers.split())) == (True, set())
    assert [path.name for path in windows.path(CONFLIST).parent.iterdir()] == [
        "10-flannel.conflist"
    ]
    opened = f"advfirewall firewall add {RULE} dir=in action=allow protocol=UDP localport=4789"
    assert windows.path("C:/netsh.log").read_text().splitlines()[-1].endswith(opened)
    writers = windows.run(PYTHON, "-c", ALLOWED, rf"{BIN}\.pyflannel", "6").stdout.decode().split()
    assert "S-1-5-18" in writers
    assert not USERS & set(writers)
    config, netns = first_plugin(windows), sim.add_namespace()
    windows.plugin(config, environment("ADD", netns=netns)).ok()
    log = windows.path("C:/var/log/flanneld/flanneld.log")
    eventually(lambda: "ADD pod1 served" in log.read_text())
    assert "10.244.1.2" in pyflannel(windows, "kube-proxy-config").stdout.decode()
    assert b"nothing to do" in pyflannel(windows, "install").stdout

    assert b"pods are attached (pod1_" in pyflannel(windows, "uninstall", check=False).stderr
    pyflannel(windows, "uninstall", "--force")
    assert (sim.all("Network"), sim.all("Endpoint")) == ([], [])
    assert (snapshot(windows), windows.host.routes()) == (before, routes)
    assert windows.path("C:/netsh.log").read_text().splitlines()[-1].endswith(f"delete {RULE}")
    assert [service(windows, "command_line", each) for each in ("flanneld", "kube-proxy")] == [
        "",
        "",
    ]
    assert b"kube-proxy" not in windows.run("tasklist").stdout


def test_the_zip_has_each_parts_licence(booted, unzipped):
    home = booted.path(HOME)
    lines = (home / "LICENSES.txt").read_text().splitlines()
    texts = {line.split()[0].lower().replace("-", "_"): line.partition(": ")[2] for line in lines}
    wheels = {path.name.partition("-")[0].lower() for path in home.glob("lib/*.dist-info")}
    libraries = {"python", "openssl", "bzip2", "libexpat", "libffi", "libzlib", "vc14_runtime"}
    for part in wheels - {"pyflannel"} | libraries:
        assert texts[part]
        assert all((home / path).exists() for path in texts[part].split(", "))


def test_the_zip_registers_a_service_that_starts(windows, kernel):
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
    windows.write("C:/etc/kube-flannel/net-conf.json", json.dumps(net_conf))
    flags = ["--register-service", "--nodes-file=C:/etc/gone"]
    windows.run("cmd", "/c", r"C:\hpc\flanneld.cmd", *flags)
    service(windows, "start", "flanneld")
    log = windows.path("C:/var/log/flanneld/flanneld.log")
    eventually(lambda: log.exists() and "gone" in log.read_text(), 60)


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


def test_the_edge_guide_joins_a_linux_box_and_a_windows_box(windows, sim, kernel, make_host):
    def commands(language, index):
        return [line.split() for line in examples("edge.md", language)[index].splitlines()]

    box, (nodes,) = make_host("linux1", 11, SystemdHost).boot(), examples("edge.md", "yaml")
    box.put("/etc/nodes.yaml", nodes)
    box.put("/run/systemd/resolve/resolv.conf", "nameserver 192.0.2.53\n")
    windows.write("C:/etc/nodes.yaml", nodes.replace("\n", "\r\n"))
    adapter = r"HKLM\SYSTEM\CurrentControlSet\Services\Tcpip\Parameters\Interfaces\{edge}"
    for name, value in (("DhcpIPAddress", "192.0.2.10"), ("DhcpNameServer", "192.0.2.53")):
        windows.run("reg", "add", adapter, "/v", name, "/d", value, "/f")
    routes = windows.host.routes()

    for program, *arguments in commands("sh", 0):
        getattr(box, program)(*arguments)
    for _, *arguments in commands("powershell", 0):
        pyflannel(windows, *arguments)
    (ctr,) = commands("sh", 1)
    box.start_containerd(ctr[4])
    box.run(ctr)

    cni = windows.path("C:/Program Files/containerd/cni")
    windows.bin = r"C:\Program Files\containerd\cni\bin"
    conflist = json.loads((cni / "conf/10-flannel.conflist").read_text())
    pod = windows.host.pod(sim.add_namespace())
    added = windows.plugin(conflist | conflist["plugins"][0], environment("ADD", "box2", pod.name))
    (_, pid, _) = box.text("ctr tasks list").splitlines()[1].split()
    container = Namespace(None, [*box.prefix, "nsenter", "--target", pid, "--net"])
    eventually(lambda: container.pings(added.address()))
    assert pod.pings("10.244.1.2")
    assert pod.pings(LAN_ADDRESS)
    linux_conflist = json.loads(box.text("cat /etc/cni/net.d/10-flannel.conflist"))
    for each in (conflist, linux_conflist):
        assert each["plugins"][0]["delegate"]["dns"]["nameservers"] == ["192.0.2.53"]
        assert "10.96." not in json.dumps(each)
    assert conflist["plugins"][0]["delegate"]["type"] == "win-bridge"
    box.pyflannel("doctor")

    assert b"nothing to do" in box.pyflannel("install").stdout
    assert b"nothing to do" in pyflannel(windows, "install").stdout
    pyflannel(windows, "uninstall", "--force")
    windows.host.run("ip -all netns delete")
    assert (sim.all("Network"), windows.host.routes()) == ([], routes)
