"""Running `install` again: remembered flags, going back, a cluster that changes, a full disk."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from flannel import build
from tests.support.calls import stock_conflist
from tests.support.hosts import MIXED_NET_CONF
from tests.support.manifest import Manifest, helm_template
from tests.support.systemd import SystemdHost, UnbootedHost
from tests.support.tools import OUR_BIN, eventually

CONFLIST, NET_CONF = "/etc/cni/net.d/10-flannel.conflist", "/etc/kube-flannel/net-conf.json"
HOME = "/opt/cni/bin/.pyflannel"
NODES = "nodes: [{name: n1, podCIDR: 10.244.1.0/24, publicIP: 192.0.2.11}]\n"
CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"
BANDWIDTH = {"type": "bandwidth", "capabilities": {"bandwidth": True}}
CLIENT_SIDE = {"SYSTEMCTL_INSTALL_CLIENT_SIDE": "1"}


@pytest.fixture
def node(make_host):
    return make_host("n1", 11, UnbootedHost)


@pytest.fixture
def booted(make_host):
    return make_host("n1", 11, SystemdHost).boot()


def read(node, path):
    return json.loads(node.text(f"cat {path}"))


def unit(node):
    return node.text("cat /etc/systemd/system/flanneld.service")


def chained(node):
    return [each["type"] for each in read(node, CONFLIST)["plugins"][1:]]


def add_pod(node, name):
    conflist = read(node, CONFLIST)
    pod = node.pod(name)
    pod.address = node.plugin(
        "ADD", conflist | conflist["plugins"][0], pod, Path(node.bin)
    ).address()
    return pod


def test_flags_are_remembered_until_they_are_replaced_or_reset(node):
    own = ["--vni=1", "--cni-version=0.4.0", "--mtu=1400", "--nat-exception=192.168.0.0/16"]
    more = ["--", "-healthz-port", "8081", "--log-file=flanneld.log", "--ip-blackhole-route"]
    node.run(["env", "-C", "/etc", OUR_BIN / "pyflannel", "install", *own, *more], env=CLIENT_SIDE)
    first = node.snapshot()
    assert "--log-file=/etc/flanneld.log" in unit(node)
    node.run(f"rm {CONFLIST} {NET_CONF}")  # So that only the flags can tell.

    assert b"from earlier installs: " in node.pyflannel("install").stderr
    assert node.snapshot() == first
    assert b"nothing to do" in node.pyflannel("install").stdout

    node.pyflannel("install", "--nat-exception=172.16.0.0/12", "--mtu=", "--", "--healthz-port=9")
    backend = {"Type": "vxlan", "VNI": 1, "Port": 8472}
    assert read(node, NET_CONF)["Backend"] == backend
    assert read(node, NET_CONF)["NATExceptions"] == ["172.16.0.0/12"]
    assert all(f"--{each}" in unit(node) for each in ("healthz-port=9", "ip-blackhole-route"))

    node.pyflannel("install", "--reset")
    assert (read(node, NET_CONF), read(node, CONFLIST)["cniVersion"]) == (MIXED_NET_CONF, "1.0.0")
    assert not any(each in unit(node) for each in ("healthz", "blackhole", "log-file"))
    assert "--report-status" in unit(node)
    assert b"nothing to do" in node.pyflannel("install").stdout


def test_a_distributions_preset_is_remembered_and_adds_no_second_daemon(node):
    node.pyflannel("install", "--preset=k3s")
    assert b"nothing to do in /var/lib/rancher/k3s" in node.pyflannel("install").stdout


def test_an_edge_box_uses_ctrs_directories_whatever_containerd_has_for_kubelet(node):
    cri = '[plugins."io.containerd.grpc.v1.cri".cni]\nbin_dir = "/opt/for-kubelet"'
    node.put("/etc/containerd/config.toml", f"version = 2\n{cri}\n")
    node.put("/etc/nodes", NODES)
    assert (
        b"write /opt/cni/bin/flannel" in node.pyflannel("install", "--nodes-file=/etc/nodes").stdout
    )
    node.run("rm /opt/cni/bin/loopback")  # So that the doctor says where it looked.
    examined = node.pyflannel("doctor", check=False).stdout
    assert (b"/opt/cni/bin" in examined, b"for-kubelet" in examined) == (True, False)


def first_release(directory):
    """This program, less one flag. The test removes the records that the first release lacks."""
    for package in build.PACKAGES:
        shutil.copytree(build.ROOT / package, directory / package)
    flags = directory / "flannel/daemon/flags.py"
    flags.write_text(flags.read_text().replace('"vmodule", ', ""))
    main = "import sys; from flannel.cli.pyflannel import main; sys.exit(main())"
    return ["env", "-C", directory, OUR_BIN / "python", "-c", main]


def test_a_rollback_brings_back_that_versions_flags_and_configs(booted, tmp_path):
    node = booted
    node.put("/etc/nodes", NODES)
    node.put(CONFLIST, json.dumps(stock_conflist("1.0.0")))  # As the first release wrote it.
    flags = ["--", "--nodes-file", "/etc/nodes", "--healthz-port=8081"]
    node.run([*first_release(tmp_path), "install", *flags], env=CLIENT_SIDE)
    node.pyflannel("wait", "--timeout=30")
    ledger = read(node, f"{HOME}/installed.json")
    del ledger["given"], ledger["cluster_plugins"]
    node.put(f"{HOME}/installed.json", json.dumps(ledger))
    mark = f"{HOME}/versions/{ledger['versions'][0]}/version.json"
    node.put(mark, json.dumps({key: read(node, mark)[key] for key in ("build", "python")}))

    def settings():
        return unit(node), read(node, NET_CONF), read(node, CONFLIST)

    old, pod = settings(), add_pod(node, "pod1")
    node.pyflannel("install", "--cni-version=1.1.0", "--mtu=1400", "--", "--vmodule=new")
    new = settings()
    assert all(flag in new[0] for flag in ("/etc/nodes", "8081", "--vmodule=new"))
    assert all(before != after for before, after in zip(old, new, strict=True))

    node.pyflannel("install", "--rollback")
    assert settings() == old
    node.pyflannel("wait", "--timeout=30")
    assert add_pod(node, "pod2").pings(pod.address)
    node.pyflannel("install", "--rollback")
    assert settings() == new
    assert b"nothing to do" in node.pyflannel("install").stdout

    node.run(f"rm -r {HOME}/versions/{ledger['versions'][0]}/left")
    assert b"--vmodule is not a flag" in node.pyflannel("install", "--rollback", check=False).stderr
    assert settings() == new


def test_the_daemon_starts_after_the_internal_ip_has_changed(booted, cluster):
    def move_to(address):
        node.run("ip addr flush dev eth1")
        node.run(f"ip addr add {address}/24 dev eth1")
        document = cluster.node("n1")
        document["status"] = {"addresses": [{"type": "InternalIP", "address": address}]}
        cluster.request("PUT", "/api/v1/nodes/n1/status", document)

    def is_published(address):
        return address in cluster.published("n1").values()

    node = booted
    node.run("ip link add eth1 up type bridge")
    cluster.add_node("n1", "10.244.1.0/24")
    move_to("203.0.113.5")
    node.pyflannel("install", f"--kubeconfig={cluster.kubeconfig}")
    eventually(lambda: is_published("203.0.113.5"), 30)
    node.run("systemctl stop flanneld")
    move_to("203.0.113.6")
    node.run("systemctl start flanneld")
    eventually(lambda: is_published("203.0.113.6"), 30)


def test_the_clusters_chained_plugins_are_kept_beside_the_nodes_own(node, cluster, request):
    def share(*plugins):
        conflist = stock_conflist()
        conflist["plugins"] += plugins
        data = {"net-conf.json": json.dumps(MIXED_NET_CONF), "cni-conf.json": json.dumps(conflist)}
        return {"metadata": {"name": "kube-flannel-cfg"}, "data": data}

    path = f"{CONFIG_MAPS}/kube-flannel-cfg"
    cluster.request("POST", CONFIG_MAPS, share(BANDWIDTH))
    request.addfinalizer(lambda: cluster.request("DELETE", path))
    node.pyflannel("install", "--no-service", f"--kubeconfig={cluster.admin_kubeconfig}")
    conflist = read(node, CONFLIST)
    assert conflist["plugins"][1:] == [stock_conflist()["plugins"][1], BANDWIDTH]

    conflist["plugins"].insert(2, {"type": "tuning"})
    node.put(CONFLIST, json.dumps(conflist))
    node.pyflannel("install", "--no-discovery")
    assert chained(node) == ["portmap", "tuning", "bandwidth"]
    cluster.request("PUT", path, share({"type": "sbr"}))
    node.pyflannel("install", f"--kubeconfig={cluster.admin_kubeconfig}")
    assert chained(node) == ["portmap", "tuning", "sbr"]


def test_the_charts_chained_plugins_reach_the_conflist(node, cluster, tmp_path):
    for plugins in ([BANDWIDTH], []):
        values = {"chainedPlugins": plugins, "networkPolicy": {"enabled": True}}
        (path := tmp_path / "rendered.yaml").write_bytes(helm_template(values).stdout)
        manifest = Manifest(cluster, path)
        for name, content in manifest.files.items():
            node.put(f"/etc/kube-flannel/{name}", content)
        (install, _), _ = manifest.containers("pyflannel-linux", "n1")
        node.pyflannel(*(word for word in install[1:] if word != "--with-python"))
        assert read(node, CONFLIST)["plugins"][1:] == plugins
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    cluster.request("DELETE", f"{rbac}/clusterrolebindings/pyflannel-network-policy")


def test_a_disk_that_is_nearly_full_does_no_lasting_harm(node):
    def leave_free(kilobytes):
        node.run("mount -o remount,size=200m /opt/cni")
        used = int(node.text("df --output=used /opt/cni").split()[1])
        node.run(f"mount -o remount,size={used + kilobytes}k /opt/cni")

    def start():
        command = shlex.split(unit(node).partition("ExecStart=")[2].splitlines()[0])
        assert node.daemon([*node.prefix, *command], {}).ready().stop() == 0

    node.put("/etc/nodes", NODES)
    node.run("mkdir /opt/cni")
    node.run("mount -t tmpfs -o mode=755 tmpfs /opt/cni")
    install = ("install", "--nodes-file=/etc/nodes")
    node.pyflannel(*install)
    listing = f"find {HOME}/versions -type f -printf '%k %p\\n'"
    sizes = [line.split() for line in node.text(listing).splitlines()]
    sources = sum(int(size) for size, path in sizes if not path.endswith(".pyc"))

    leave_free(8)
    start()
    assert [line.split() for line in node.text(listing).splitlines()] == sizes
    leave_free(100_000)
    start()

    node.pyflannel("uninstall")
    for kilobytes in (sources // 2, sources + 300):  # While it copies, and while it compiles.
        leave_free(kilobytes)
        said = node.pyflannel(*install, check=False).stderr.decode().splitlines()[-1]
        assert "No space left" in said or "the disk is full" in said
    leave_free(100_000)
    node.pyflannel(*install)
    start()
