"""install and uninstall, with real systemd."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flannel import build
from tests.support import calls
from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF, http_get
from tests.support.manifest import DEPLOY, Manifest
from tests.support.systemd import PLACES, SystemdHost, UnbootedHost
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually, program

CONFLIST = "/etc/cni/net.d/10-flannel.conflist"
UNIT = "/etc/systemd/system/flanneld.service"
CLIENT_SIDE = {"SYSTEMCTL_INSTALL_CLIENT_SIDE": "1"}
STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}


@pytest.fixture
def node(make_host):
    return make_host("n1", 11, UnbootedHost)


def add_pod(node, name):
    pod = node.pod(name)
    pod.address = node.plugin("ADD", STOCK, pod, Path(node.bin)).address()
    return pod


def another_version(directory, number):
    """A copy of this program that differs by a comment."""
    for package in build.PACKAGES:
        shutil.copytree(build.ROOT / package, directory / str(number) / package)
    with (directory / f"{number}/cni/main.py").open("a") as source:
        source.write(f"# {number}\n")
    main = "import sys; from flannel.cli.pyflannel import main; sys.exit(main())"
    return ["env", "-C", directory / str(number), OUR_BIN / "python", "-c", main]


@pytest.mark.parametrize("backend", ["vxlan", "host-gw"])
def test_from_a_bare_node_to_pods_and_back(make_host, cluster, backend):
    node, other = make_host("n1", 11, SystemdHost).boot(), make_host("n2", 12)
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_node("n2", "10.244.2.0/24")
    node.add_go_plugins("host-local")
    node.run("iptables -P FORWARD DROP")
    node.put(kubeconfig := "/etc/my 100% $kube/config", cluster.kubeconfig.read_text())
    before = node.snapshot()
    install = ["install", f"--kubeconfig={kubeconfig}", f"--backend={backend}"]
    more = ["--", "--healthz-port=8081", "--ip-blackhole-route"]

    assert f"would write {CONFLIST}" in node.pyflannel(*install, "--dry-run", *more).stdout.decode()
    assert node.snapshot() == before
    node.pyflannel(*install, *more)
    node.pyflannel("wait", "--timeout=60")

    assert node.text("systemctl is-active flanneld") == "active\n"
    assert node.text(f"readlink /etc/systemd/system/multi-user.target.wants/{Path(UNIT).name}")
    eventually(lambda: http_get(node, 8081, "/readyz")[0] == 200)
    net_conf = json.loads(node.text("cat /etc/kube-flannel/net-conf.json"))
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    other.flanneld(*flags, net_conf=net_conf).ready()
    pod, far = add_pod(node, "pod1"), other.attach("far", STOCK)
    eventually(lambda: pod.pings(far.address))
    assert node.subnet_file.with_suffix(".sock").exists()
    node.pyflannel("doctor")
    assert b"nothing to do" in node.pyflannel(*install, *more).stdout

    refused = node.pyflannel("uninstall", check=False)
    assert (refused.returncode, b"pods are attached (veth" in refused.stderr) == (1, True)
    assert (
        b"would delete the link cni0" in node.pyflannel("uninstall", "--force", "--dry-run").stdout
    )
    assert pod.pings(far.address)
    if backend == "vxlan":
        node.plugin("DEL", STOCK, pod, Path(node.bin)).ok()
    node.pyflannel("uninstall", *["--force"] * (backend != "vxlan"))
    assert node.snapshot() == before
    assert node.run("systemctl is-active flanneld", check=False).returncode
    assert b"nothing to do" in node.pyflannel("uninstall").stdout


def test_what_it_replaces_comes_back_and_what_was_edited_stays(node):
    node.put(CONFLIST, "{}")
    node.put(UNIT, "[Service]\nExecStart=/opt/bin/flanneld\n")
    node.run(f"mkdir -p {node.bin}")
    node.run(f"ln -s cni {node.bin}/flannel")
    before = node.snapshot()
    assert b"keeping the old one" in node.pyflannel("install", "--no-discovery").stdout
    assert "Written by `pyflannel install`" in node.text(f"cat {UNIT}")
    node.run(f"systemd-analyze verify {UNIT}")
    node.pyflannel("install", "--no-discovery", "--vni=4097")
    node.pyflannel("uninstall")
    assert node.snapshot() == before

    node.pyflannel("install", "--no-discovery")
    node.put(CONFLIST, "edited")
    done = node.pyflannel("uninstall")
    assert f"leave {CONFLIST}" in done.stdout.decode()
    assert b"still has the files that were replaced" in done.stderr
    assert node.text(f"sh -c 'cat {CONFLIST} {node.bin}/.pyflannel/replaced/*'") == "edited{}"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--service-cidr=<ServiceCIDR>"], "--service-cidr"),
        (["--", "--healthz-port=70000"], "--healthz-port"),
        (["--plugins-only", "--", "--ip-masq"], "--ip-masq is for a service"),
        (["--preset=k3s", "--", "--ip-masq"], "k3s runs flannel's daemon itself"),
        (["--rollback"], "no earlier version"),
        (["--rollback", "--service-cidr=10.0.0.0/24"], "leave out --service-cidr"),
        (["--conf-dir=/etc/hostname"], "/etc/hostname"),
    ],
)
def test_what_is_refused_changes_nothing(node, arguments, reason):
    before = node.snapshot()
    done = node.pyflannel("install", *arguments, check=False)
    assert (bool(done.returncode), reason in done.stderr.decode()) == (True, True), done.stderr
    assert node.snapshot() == before


def test_no_other_user_can_write_to_what_it_makes(node):
    node.run(["sh", "-c", f"umask 0; {OUR_BIN}/pyflannel install --no-discovery"])
    places = "/opt/cni /etc/cni /etc/kube-flannel /run/flannel /var/lib"
    assert node.text(f"find {places} -perm /022") == ""


def test_upgrades_and_a_rollback_fail_no_add(node, tmp_path):
    node.write_subnet_env()
    node.pyflannel("install", "--plugins-only")
    launchers, is_over = [], threading.Event()

    def add_pods(worker):
        for count in range(100):
            pod = add_pod(node, f"pod{worker}-{count}")
            node.plugin("DEL", STOCK, pod, Path(node.bin)).ok()
            if is_over.is_set():
                break
        return count

    with ThreadPoolExecutor() as pool:
        adding = pool.map(add_pods, range(2))
        try:
            for number in (1, 2):
                node.run([*another_version(tmp_path, number), "install", "--plugins-only"])
                launchers.append(node.text(f"cat {node.bin}/flannel"))
            node.pyflannel("install", "--rollback")
        finally:
            is_over.set()
        assert all(adding)
    assert node.text(f"cat {node.bin}/flannel") == launchers[0] != launchers[1]
    assert len(node.text(f"ls {node.bin}/.pyflannel/versions").split()) == 2


def test_a_rollback_that_failed_can_be_repeated_and_a_broken_one_is_refused(node, tmp_path):
    node.pyflannel("install", "--no-discovery")
    first = node.text(f"cat {node.bin}/win-overlay")
    for flag in ("--no-discovery", "--plugins-only"):
        node.run([*another_version(tmp_path / flag, 1), "install", flag])
    node.run(f"mount --bind {node.bin}/win-overlay {node.bin}/win-overlay")
    assert b"cannot replace" in node.pyflannel("install", "--rollback", check=False).stderr
    node.run(f"umount {node.bin}/win-overlay")
    node.pyflannel("install", "--rollback")
    assert node.text(f"cat {node.bin}/win-overlay") == first
    newer = json.loads(node.text(f"cat {node.bin}/.pyflannel/installed.json"))["versions"][1]
    node.run(f"rm -r {node.bin}/.pyflannel/versions/{newer}/lib/cni")
    assert b"does not run" in node.pyflannel("install", "--rollback", check=False).stderr
    assert node.text(f"cat {node.bin}/win-overlay") == first


def test_an_uninstall_that_failed_leaves_nothing_that_install_trusts(node):
    node.write_subnet_env()
    node.pyflannel("install", "--plugins-only")
    (busy,) = node.text(f"find {node.bin} -name dispatch.py").split()
    node.run(f"mount --bind {busy} {busy}")
    assert b"uninstall again" in node.pyflannel("uninstall", check=False).stderr
    node.run(f"umount {busy}")
    node.pyflannel("install", "--plugins-only")
    assert add_pod(node, "pod1").address == "10.244.1.2"


def test_a_distributions_newer_plugin_is_the_one_that_comes_back(node):
    node.put(CONFLIST, json.dumps(calls.stock_conflist()))
    for release in ("old", "new"):
        node.put(f"{node.bin}/flannel", release)
        said = node.pyflannel("install", "--no-discovery").stderr.decode()
    assert f"until {node.bin}/portmap is there" in said
    node.pyflannel("uninstall")
    assert node.text(f"cat {node.bin}/flannel") == "new"


@pytest.mark.parametrize("flags", [[], ["--keep-network"]])
def test_uninstall_knows_whose_the_network_is(node, flags):
    node.pyflannel("install", "--no-discovery")
    node.put(
        "/etc/nodes", f"nodes: [{{name: n1, podCIDR: 10.244.1.0/24, publicIP: {node.address}}}]"
    )
    node.flanneld("--nodes-file=/etc/nodes", "--ip-masq").ready().stop()
    if not flags:  # As after `kubeadm reset`, when the daemon cannot start.
        node.flanneld("--kube-subnet-mgr", "--kubeconfig-file=/etc/gone").exit_code()
    node.pyflannel("uninstall", *flags)
    node.pyflannel("install", "--plugins-only")
    node.pyflannel("uninstall")
    assert ("flannel.4096" in node.links()) == bool(node.rules()) == bool(flags)


def test_a_path_that_the_kernel_cannot_take_in_a_first_line(node):
    directory = f"/opt/it's a {'long ' * 30}name"
    node.pyflannel("install", "--plugins-only", "--with-python", f"--bin-dir={directory}")
    node.write_subnet_env()
    assert node.plugin("ADD", STOCK, node.pod("pod1"), Path(directory)).address() == "10.244.1.2"


def test_the_manifests_linux_pod_on_a_host_with_no_python(node, cluster):
    program("patchelf")
    cluster.add_node("n1", "10.244.1.0/24")
    manifest = Manifest(cluster)
    (install, env), (flanneld, daemon_env) = manifest.containers(
        "pyflannel-linux", "n1", node.address
    )
    node.put("/etc/kube-flannel/net-conf.json", manifest.net_conf)
    account = node.directory / "run/secrets/kubernetes.io/serviceaccount"
    cluster.mount_service_account(account, "kube-flannel")
    node.run([OUR_BIN / install[0], *install[1:]], env=env)
    daemon_env |= {"KUBERNETES_SERVICE_HOST": LAN_ADDRESS, "KUBERNETES_SERVICE_PORT": "6443"}
    daemon = node.daemon([*node.prefix, OUR_BIN / flanneld[0], *flanneld[1:]], daemon_env).ready()
    assert http_get(node, 9653, "/readyz", node.address)[0] == 200

    root = node.directory / "root"  # Nothing but the plugin directory, the state and /proc.
    for path in ("/opt/cni/bin", "/run", "/var/lib", "/proc"):
        (root / path[1:]).mkdir(parents=True)
    pods = [node.pod("served"), node.pod("alone")]
    for path in ("/opt/cni/bin", "/run", "/var/lib", "/proc"):
        node.run(f"mount --rbind {path} {root}{path}")
    conflist = json.loads(node.text(f"cat {CONFLIST}"))
    config = calls.encode(conflist | conflist["plugins"][0])
    for pod in pods:
        env = calls.environment("ADD", pod.name, pod.netns)
        node.run(["chroot", root, f"{node.bin}/flannel"], env=env, input=config)
        daemon.says("ADD served served").stop()
    assert pods[0].pings("10.244.1.3")


def test_the_api_server_accepts_the_smoke_test_and_config_check_the_manifest(node, cluster):
    assert {"from-linux", "from-windows"} < cluster.apply(DEPLOY / "smoke-test.yaml").keys()
    cluster.request("DELETE", "/api/v1/namespaces/pyflannel-smoke/pods?gracePeriodSeconds=0")
    node.pyflannel("config", "check", DEPLOY / "pyflannel.yaml")


def test_a_secret_is_written_only_where_root_alone_can_read_it(make_host, etcd):
    def holders():
        found = node.run(f"grep -rlsI -e pa55 {PLACES} /etc/flanneld-secrets", check=False)
        return found.stdout.decode().split()

    def install(*more, **env):
        done = node.run(
            [OUR_BIN / "pyflannel", "install", *more, "--", *flags], env=env | CLIENT_SIDE
        )
        assert b"pa55" not in done.stdout + done.stderr
        return done.stdout

    node, path = make_host("n1", 11, SystemdHost).boot(), "/etc/flanneld-secrets/flags.json"
    etcd.configure(MIXED_NET_CONF)
    for command in ("user add root:etcd-pa55", "user grant-role root root", "auth enable"):
        etcd.ctl(*command.split())
    flags = ["--kube-subnet-mgr=false", etcd.flag, "--etcd-username=root"]
    flags.append("--kube-api-url=https://me:url-pa55@192.0.2.1")
    install("--dry-run", FLANNELD_ETCD_PASSWORD="etcd-pa55")
    assert holders() == []
    install(FLANNELD_ETCD_PASSWORD="wrong-pa55")
    assert b"register and start" in install(FLANNELD_ETCD_PASSWORD="etcd-pa55")
    node.pyflannel("wait", "--timeout=60")
    assert holders() == [path]
    assert node.text(f"stat -c %a:%U {path}") == "600:root\n"
    assert b"nothing to do" in install()
    again = node.pyflannel("install")
    assert (b"nothing to do" in again.stdout, b"pa55" in again.stderr) == (True, False)
    assert b"pass --kube-subnet-mgr" in node.pyflannel("install", "--reset", check=False).stderr
    node.pyflannel("uninstall")
    assert node.run(f"test -e {Path(path).parent}", check=False).returncode


@pytest.mark.parametrize("kind", ["ours", "gos", "no files"])
def test_a_pod_is_known_whatever_its_network_and_bridge_are_called(node, kind):
    node.pyflannel("install", "--plugins-only")
    node.put(
        "/etc/nodes", f"nodes: [{{name: n1, podCIDR: 10.244.1.0/24, publicIP: {node.address}}}]"
    )
    node.flanneld("--nodes-file=/etc/nodes").ready().stop()
    stranger = node.pod("stranger")
    theirs = {"cniVersion": "1.0.0", "name": "podman", "type": "bridge", "bridge": "podman0"}
    theirs |= {"isGateway": True, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}
    node.plugin("ADD", theirs, stranger, GO_PLUGINS).ok()
    # With promiscMode the flannel plugin hands over to Go's bridge.
    delegate = {"bridge": "br-pods", "promiscMode": kind == "gos"}
    config = STOCK | {"name": "pods", "delegate": delegate, "ipam": {"dataDir": "/run/ipam"}}
    if kind != "gos":
        config["ipam"]["gateway"] = "10.244.1.254"
    pod = node.pod("pod")
    address = node.plugin("ADD", config, pod, Path(node.bin)).address()
    if kind == "no files":
        node.run("rm -r /run/ipam /var/lib/cni/flannel")

    assert b"pods are attached (veth" in node.pyflannel("uninstall", check=False).stderr
    assert node.pings(address)
    node.pyflannel("uninstall", "--force")

    assert ("eth0" in pod.links(), "br-pods" in node.links()) == (False, False)
    assert node.run("find /run/ipam /var/lib/cni/flannel -type f", check=False).stdout == b""
    assert "10.244." not in node.rules()
    assert node.pings("10.88.0.2")
    assert node.reservations("podman") == {"10.88.0.2": "stranger"}
