"""flanneld as an operator meets it: flags, annotations, probes, status, logs and the lock."""

import json
import socket

import pytest

from tests.support.calls import environment, stock_conflist
from tests.support.hosts import entries, http_get
from tests.support.kubernetes import PREFIX, annotations
from tests.support.tools import OUR_BIN

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")


@pytest.fixture
def start(cluster, node):
    def start(*flags, **options):
        store = ("-kube-subnet-mgr", "-kubeconfig-file", cluster.kubeconfig)
        return node.flanneld(*store, *flags, **options)

    return start


def status(node, *flags):
    done = node.run([OUR_BIN / "pyflannel", "status", *flags], check=False)
    return done.returncode, (done.stdout or done.stderr).decode()


def test_without_a_pod_cidr_everything_says_why(cluster, node, start):
    assert "has not run" in status(node)[1]
    cluster.add_node("n1")
    daemon = start(FLANNELD_HEALTHZ_PORT="8081").says("podCIDR")
    daemon.until(lambda: "podCIDR" in node.status()["error"])
    (alive, _), (ready, reason) = (http_get(node, 8081, path) for path in ("/healthz", "/readyz"))
    assert (alive, ready, "get an IPv4 podCIDR" in reason) == (200, 503, True)
    assert status(node)[0] == 1
    assert "not ready: waiting for the node n1 to get an IPv4 podCIDR" in status(node)[1]
    config = {"cniVersion": "1.1.0", "name": "cbr0", "type": "flannel"}
    assert "podCIDR" in node.plugin("ADD", config, node.pod("pod")).error(11)
    assert "podCIDR" in node.plugin("STATUS", config, **environment("STATUS")).error(50)
    cluster.patch_node("n1", {"spec": {"podCIDR": "10.244.1.0/24"}})
    daemon.ready()
    assert (http_get(node, 8081, "/readyz"), status(node)[0]) == ((200, "ok\n"), 0)
    daemon.process.kill()
    daemon.exit_code()
    assert (
        json.loads(status(node, "--json")[1]).items() >= {"running": False, "ready": False}.items()
    )


def test_each_bad_lease_is_named_and_harms_no_other(cluster, node, start):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("n2", *PEER)
    daemon = start("--healthz-port=8081").ready()
    node.cnitool("add", stock_conflist(), node.pod("pod")).ok()
    bad = {
        "garbled": ("10.244.3.0/24", annotations("192.0.2.13", "zz"), "not a unicast MAC"),
        "outside": ("10.9.0.0/24", annotations("192.0.2.14", "02:00:00:00:00:04"), "outside the"),
        "overlaps": ("10.244.2.0/25", annotations("192.0.2.15", "02:00:00:00:00:05"), "that of n2"),
        "twin": ("10.244.6.0/24", annotations(node.address, "02:00:00:00:00:06"), "of this node"),
        "vni": (
            "10.244.7.0/24",
            annotations("192.0.2.17", "02:00:00:00:00:07", 1),
            "1, and ours 4096",
        ),
        "wireguard": (
            "10.244.8.0/24",
            annotations("192.0.2.18", "") | {f"{PREFIX}backend-type": "wireguard"},
            "'wireguard'",
        ),
    }
    for name, (subnet, published, _) in bad.items():
        cluster.add_node(name, subnet, published)
    successor = ("10.244.9.0/24", PEER[1], "02:00:00:00:00:09")
    cluster.add_peer("successor", *successor)
    daemon.until(lambda: node.status()["peers"]["faulty"] == 7)
    code, shown = status(node)
    for name, (*_, reason) in bad.items():
        assert any(f"faulty    {name}: " in line and reason in line for line in shown.splitlines())
    assert "successor: its public IP 192.0.2.12 is also that of n2" in shown
    assert (code, node.peers()) == (0, entries(PEER, successor))
    metrics = http_get(node, 8081, "/metrics")[1].splitlines()
    assert {
        'flannel_peers{state="programmed"} 2.0',
        'flannel_peers{state="faulty"} 7.0',
        'flannel_addresses_in_use{network="cbr0"} 1.0',
        'flannel_errors_total{source="store"} 0.0',
        "flannel_ready 1.0",
    } <= set(metrics)
    assert "flannel_reconcile_seconds_count 0.0" not in metrics


def test_the_override_annotations_and_the_prefix(cluster, node, start):
    node.run("ip link add eth1 up type bridge")
    node.run("ip addr add 198.51.100.1/24 dev eth1")
    stem = "example.com/net-"
    cluster.add_node("n1", "10.244.1.0/24", {f"{stem}node-public-ip": "198.51.100.1"})
    cluster.add_peer("of-another-network", *PEER)
    flags = ["--kube-annotation-prefix=example.com/net", "--set-node-network-unavailable=false"]
    daemon = start("--public-ip=192.0.2.11", *flags).ready()
    assert cluster.published("n1")[f"{stem}public-ip"] == "198.51.100.1"
    cluster.patch_node(
        "n1", {"metadata": {"annotations": {f"{stem}public-ip-overwrite": "203.0.113.1"}}}
    )
    daemon.until(lambda: cluster.published("n1")[f"{stem}public-ip"] == "203.0.113.1")
    vtep = node.links()["flannel.4096"]["linkinfo"]["info_data"]
    assert (vtep["link"], vtep["local"], node.peers()) == ("eth1", "198.51.100.1", entries())
    assert "conditions" not in cluster.node("n1")["status"]


def test_the_interface_that_can_reach_an_address(cluster, node, start):
    node.run("ip link add eth1 up type bridge")
    node.run("ip addr add 198.51.100.1/24 dev eth1")
    cluster.add_node("n1", "10.244.1.0/24")
    start("--iface=absent", "--iface-regex=^bond", "--iface-can-reach=198.51.100.9").ready()
    assert cluster.published("n1")[f"{PREFIX}public-ip"] == "198.51.100.1"


def test_systemd_hears_of_readiness_and_logs_can_be_json(cluster, node, start):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(node.directory / "run/notify"))
        daemon = start("--log-format=json", NOTIFY_SOCKET="/run/notify").says("to exist")
        with pytest.raises(BlockingIOError):
            systemd.recv(99, socket.MSG_DONTWAIT)
        cluster.add_node("n1", "10.244.1.0/24")
        systemd.settimeout(30)
        assert (systemd.recv(99), node.subnet_file.exists()) == (b"READY=1", True)
    assert daemon.stop() == 0
    daemon.until(daemon.has_closed_its_output)
    lines = [json.loads(line) for line in daemon.log().splitlines()]
    assert ("info", "ready") in [(line["level"], line["msg"]) for line in lines]


def test_a_second_daemon_is_refused_and_disturbs_nothing(cluster, node, start):
    cluster.add_node("n1", "10.244.1.0/24")
    start().ready()
    assert start().says("another flanneld is running on this node").exit_code() == 1
    assert status(node)[0] == 0
    assert start("--subnet-file=/run/other.env").says("it has 10.244.0.0/16").exit_code() == 1


def test_a_daemon_for_another_network_leaves_the_firsts_rules(cluster, etcd, node, start):
    cluster.add_node("n1", "10.244.1.0/24")
    start("--ip-masq").ready()
    etcd.configure({"Network": "10.9.0.0/16", "Backend": {"Type": "vxlan"}})
    node.flanneld(etcd.flag, "--ip-masq", "--subnet-file=/run/other.env").ready()
    assert node.text("iptables -t nat -S FLANNEL-POSTRTG").count("! -d 224.0.0.0/4") == 2


def test_another_user_cannot_keep_it_from_starting(cluster, node, start):
    squat = "import os, socket, time; os.setuid(65534); s = socket.socket(socket.AF_UNIX); "
    squat += (
        "s.bind('\\0pyflannel/flannel.4096'); s.listen(); print('held', flush=True); time.sleep(60)"
    )
    node.daemon([*node.prefix, OUR_BIN / "python", "-c", squat], {}).says("held\n")
    cluster.add_node("n1", "10.244.1.0/24")
    assert start().ready().stop() == 0


def test_a_static_address_comes_before_a_leased_one_and_a_deprecated_one_last(cluster, node, start):
    node.run("ip link add eth1 up type bridge")
    for address in (
        "10.1.0.1/24 preferred_lft 0",
        "10.2.0.1/24 valid_lft 99 preferred_lft 99",
        "10.3.0.1/24",
    ):
        node.run(f"ip addr add {address} dev eth1")
    cluster.add_node("n1", "10.244.1.0/24")
    start("--iface=eth1").ready()
    assert cluster.published("n1")[f"{PREFIX}public-ip"] == "10.3.0.1"
