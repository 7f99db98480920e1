"""install on a node that already runs flannel."""

import json
import shlex

import pytest

from tests.support import calls
from tests.support.systemd import SystemdHost, UnbootedHost
from tests.support.tools import eventually

CONFLIST, NET_CONF = "/etc/cni/net.d/10-flannel.conflist", "/etc/kube-flannel/net-conf.json"
ETH1 = "link add eth1 up type bridge\naddr add 203.0.113.5/24 dev eth1\n"
THEIRS = {
    "cniVersion": "0.3.1",
    "name": "pods",
    "plugins": [
        {"type": "flannel", "delegate": {"bridge": "br-pods", "isDefaultGateway": True}},
        {"type": "tuning", "sysctl": {"net.core.somaxconn": "512"}},
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ],
}


@pytest.fixture
def node(make_host):
    node = make_host("n1", 11, UnbootedHost)
    ip(node, ETH1)
    return node


def ip(node, commands):
    node.run("ip -batch -", input=commands.encode())


def vtep(vni, settings="dev eth0 dstport 8472"):
    return f"link add flannel.{vni} up type vxlan id {vni} nolearning {settings}\n"


def installed(node, *flags):
    """The net-conf.json, and the service's flags."""
    node.pyflannel("install", *flags)
    unit = node.text("grep ExecStart /etc/systemd/system/flanneld.service")
    return json.loads(node.text(f"cat {NET_CONF}")), shlex.split(unit)


def choosing_the_interface(flags):
    return sorted(each for each in flags if each.startswith(("--iface", "--public-ip")))


def like_gos_flanneld(node, *arguments, user=0, **env):
    """A process with that name, command line and environment."""
    script = "exec -a /opt/bin/flanneld sh -c 'echo up; while sleep 1; do :; done' \"$@\""
    shell = [*node.prefix, "setpriv", f"--reuid={user}", "bash"]
    return node.daemon([*shell, "-c", script, "-", *arguments], env).says("up")


@pytest.mark.parametrize(
    ("state", "backend", "chosen"),
    [
        (vtep(1) + "route add 10.32.77.0/24 via 192.0.2.1", {"VNI": 1, "Port": 8472}, []),
        (
            vtep(7, "dev eth1 dstport 4790 gbp") + "link set flannel.7 mtu 1350",
            {"VNI": 7, "Port": 4790, "GBP": True, "MTU": 1400},
            ["--iface=eth1"],
        ),
        (
            "addr add 192.0.2.77/24 dev eth0\n" + vtep(1, "dev eth0 local 192.0.2.77 dstport 8472"),
            {"VNI": 1, "Port": 8472},
            ["--iface=192.0.2.77"],
        ),
        (
            vtep(1) + vtep(2) + "route add 10.32.2.0/24 via 10.32.2.0 dev flannel.2 onlink",
            {"VNI": 2, "Port": 8472},
            [],
        ),
        (
            vtep(1) + "route add 10.32.2.0/24 via 192.0.2.12",
            {"VNI": 1, "Port": 8472, "DirectRouting": True},
            [],
        ),
        ("route add 10.32.2.0/24 via 203.0.113.6", {"Type": "host-gw"}, ["--iface=eth1"]),
    ],
)
def test_with_no_cluster_to_ask_the_datapath_is_kept(node, state, backend, chosen):
    ip(node, state)
    node.write_subnet_env(calls.SUBNET_ENV.replace("10.244.", "10.32."))
    node.put("/etc/kubernetes/kubelet.conf", "no use")
    net_conf, flags = installed(node)
    assert net_conf == {"Network": "10.32.0.0/16", "Backend": {"Type": "vxlan"} | backend}
    assert choosing_the_interface(flags) == chosen
    again = node.pyflannel("install", "--no-discovery").stdout
    assert again == b"remember the flags\n"  # And nothing else.


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (vtep(1) + vtep(2), "the device flannel.1 and the device flannel.2; pass --backend"),
        ("link add flannel-wg type bridge", "(from the device flannel-wg): 'wireguard' is not"),
    ],
)
def test_what_cannot_be_kept_is_refused_until_a_flag_settles_it(node, state, reason):
    ip(node, state)
    before = node.snapshot()
    assert reason in node.pyflannel("install", check=False).stderr.decode()
    assert node.snapshot() == before
    net_conf, _ = installed(node, "--backend=vxlan", "--vni=4096")
    assert net_conf["Backend"] == {"Type": "vxlan", "VNI": 4096, "Port": 4789}


@pytest.mark.parametrize(
    ("arguments", "env", "chosen"),
    [
        (["-iface", "eth1", "--newer-flag"], {}, ["--iface=eth1"]),
        ([], {"FLANNELD_IFACE_REGEX": "^203"}, ["--iface-regex=^203"]),
        (
            ["--iface-can-reach=203.0.113.9", "--public-ip", "198.51.100.7"],
            {},
            ["--iface-can-reach=203.0.113.9", "--public-ip=198.51.100.7"],
        ),
    ],
)
def test_the_running_daemons_interface_is_kept_by_every_install(node, arguments, env, chosen):
    theirs = like_gos_flanneld(node, "--ip-masq", "--kube-subnet-mgr", *arguments, **env)
    assert choosing_the_interface(installed(node)[1]) == chosen
    theirs.stop()
    assert choosing_the_interface(installed(node)[1]) == chosen
    moved = installed(node, "--", "--iface=eth0", "--public-ip=")[1]
    assert choosing_the_interface(moved) == ["--iface=eth0"]


@pytest.mark.parametrize(
    ("local", "chosen"), [("192.0.2.11", ["--public-ip=198.51.100.7"]), ("198.51.100.7", [])]
)
def test_a_stopped_daemons_public_ip_is_kept_unless_it_is_stale(node, cluster, local, chosen):
    cluster.add_peer("n1", "10.244.1.0/24", "198.51.100.7", "02:00:00:00:00:01", vni=1)
    ip(node, vtep(1, f"dev eth0 local {local} dstport 8472"))
    for _ in range(2):
        _, flags = installed(node, f"--kubeconfig={cluster.kubeconfig}", "--node-name=n1")
        assert choosing_the_interface(flags) == chosen


def test_anothers_daemon_is_not_read_and_one_on_etcd_is_not_moved(node, make_host):
    like_gos_flanneld(node, "--kube-subnet-mgr", "--public-ip=198.51.100.9", user=65534)
    like_gos_flanneld(make_host("n2", 12), "--iface=eth1")
    assert choosing_the_interface(installed(node)[1]) == []
    like_gos_flanneld(node, "--etcd-endpoints=http://192.0.2.1:2379")
    assert b"takes no leases from Kubernetes" in node.pyflannel("install", check=False).stderr


def test_policy_is_refused_where_it_would_keep_flanneld_from_starting(node):
    node.run("sysctl -w net.bridge.bridge-nf-call-iptables=0")
    before = node.snapshot()
    refused = node.pyflannel("install", "--network-policy", "--no-discovery", check=False)
    assert b"bridge-nf-call-iptables=1" in refused.stderr
    assert (refused.returncode, node.snapshot()) == (1, before)


@pytest.mark.parametrize("flags", [[], ["--reset"]])
def test_policy_goes_off_only_when_asked(node, flags):
    if flags:
        installed(node, "--network-policy", "--no-discovery")
    node.put("/run/flannel/subnet.policy/on", "flanneld")  # As a DaemonSet's daemon leaves it too.
    before = node.snapshot()
    refused = node.pyflannel("install", *flags, check=False)
    assert b"--no-network-policy" in refused.stderr
    assert (refused.returncode, node.snapshot()) == (1, before)
    assert "network-policy" not in " ".join(installed(node, *flags, "--no-network-policy")[1])


def test_a_drop_in_that_would_run_another_command_is_refused(node):
    path = "/etc/systemd/system/flanneld.service.d/override.conf"
    node.put(path, "[Service]\r\nExecStart=\r\n ExecStart = /opt/bin/flanneld\r\n")
    before = node.snapshot()
    refused = node.pyflannel("install", check=False)
    assert f"{path} sets ExecStart" in refused.stderr.decode()
    assert (refused.returncode, node.snapshot()) == (1, before)
    node.put(path, "[Service]\n#ExecStart=\nExecStartPre=/bin/true\nNice=-5\n")
    node.pyflannel("install")


def test_a_working_node_keeps_its_pods_peers_and_chained_plugins(make_host, cluster):
    node, other = make_host("n1", 11, SystemdHost).boot(), make_host("n2", 12)
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq"]
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan", "Port": 4790}}
    ip(node, ETH1 + "route replace default via 203.0.113.1")
    for number, host in enumerate((node, other), 1):
        cluster.add_node(host.name, f"10.244.{number}.0/24")
    other.flanneld(*flags, net_conf=net_conf).ready()
    node.flanneld(*flags, "--iface=eth0", net_conf=net_conf).ready().stop()
    node.put(CONFLIST, json.dumps(THEIRS))
    far = other.attach("far", {"cniVersion": "1.0.0", "name": "pods", **THEIRS["plugins"][0]})
    device = node.links()["flannel.1"]["ifindex"]

    install = ["install", f"--kubeconfig={cluster.kubeconfig}", "--no-discovery"]
    node.pyflannel(*install)
    node.pyflannel("wait", "--timeout=60")

    assert json.loads(node.text(f"cat {CONFLIST}")) == THEIRS
    assert node.links()["flannel.1"]["ifindex"] == device
    pod = node.pod("pod")
    node.cnitool("add", THEIRS, pod).ok()
    assert pod.text("sysctl -n net.core.somaxconn") == "512\n"
    eventually(lambda: pod.pings(far.address))
    assert b"nothing to do" in node.pyflannel(*install).stdout
