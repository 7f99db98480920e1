"""Metrics, the Node's condition and `status --cluster`, on real nodes and a real API server."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from flannel.build import VERSION
from tests.support.calls import stock_conflist
from tests.support.hosts import MIXED_NET_CONF, http_get
from tests.support.tools import OUR_BIN

CONFIG = stock_conflist("1.0.0") | stock_conflist()["plugins"][0]
QUICK = """
import sys
from flannel.cli import flanneld
from flannel.daemon import loop, peer_probe, reporter
loop.RESYNC_SECONDS = reporter.GRACE_SECONDS = 0.5
peer_probe.PAUSE_SECONDS, peer_probe.WAIT_SECONDS = 0.1, 0.4
sys.exit(flanneld.main())
"""
BLOCK = b"table ip wall { chain in { type filter hook input priority -50; udp dport 4789 drop; }; }"


@pytest.fixture
def start(cluster):
    def start(host, *flags, net_conf=MIXED_NET_CONF):
        (path := host.directory / "net-conf.json").write_text(json.dumps(net_conf))
        usual = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--report-status"]
        command = [*host.prefix, sys.executable, "-c", QUICK, f"--net-config-path={path}"]
        return host.daemon([*command, *usual, *flags], {"NODE_NAME": host.name})

    return start


def metric(host, name, **labels):
    families = text_string_to_metric_families(http_get(host, 8081, "/metrics")[1])
    samples = (each for family in families for each in family.samples if each.name == name)
    return next((each.value for each in samples if labels.items() <= each.labels.items()), None)


def condition(cluster, name):
    listed = cluster.node(name)["status"].get("conditions", [])
    return next((each for each in listed if each["type"] == "FlannelReady"), {})


def test_a_blocked_tunnel_shows_in_the_metrics_and_the_clusters_status(cluster, make_host, start):
    def status():
        command = [OUR_BIN / "pyflannel", "status", "--cluster"]
        done = one.run(command, check=False, env={"HOME": str(one.directory)})
        return done.returncode, done.stdout.decode()

    def wait_for(reason):
        daemon.until(
            lambda: {condition(cluster, n).get("reason") for n in ("n1", "n2")} == {reason}
        )

    one, two = make_host("n1", 11), make_host("n2", 12)
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_node("n2", "10.244.2.0/24")
    daemon, _ = (start(host, "--healthz-port=8081") for host in (one, two))
    wait_for("Ready")
    daemon.until(lambda: metric(one, "flannel_probed_peers", result="answered") == 1)
    code, text = status()
    assert (code, text.splitlines()[-1]) == (0, "2 healthy, 0 unhealthy, 0 unknown")

    two.run("nft -f -", input=BLOCK)
    wait_for("TunnelBlocked")
    assert metric(one, "flannel_silent_peer", peer="n2", result="blocked") == 1
    assert metric(one, "flannel_probed_peers", result="answered") == 0
    assert metric(one, "flannel_ready") == 1
    code, text = status()
    assert code == 1
    assert "n1, n2: peers answer at their own addresses, and none through the pod network" in text

    two.run("nft delete table ip wall")
    wait_for("Ready")
    assert metric(one, "flannel_silent_peer") is None
    two.run("ip link set eth0 down")  # A peer that is switched off is not this node's fault.
    daemon.until(lambda: metric(one, "flannel_silent_peer", peer="n2", result="unreachable"))
    assert condition(cluster, "n1")["reason"] == "Ready"


def test_the_condition_is_written_only_when_it_changes(cluster, node, start):
    def stays_unwritten(version):
        time.sleep(2)  # Several passes, and several looks by the reporter.
        return cluster.node("n1")["metadata"]["resourceVersion"] == version

    cluster.add_node("n1")
    daemon = start(node)
    daemon.until(lambda: "to get an IPv4 podCIDR" in condition(cluster, "n1").get("message", ""))
    assert condition(cluster, "n1")["status"] == "False"
    cluster.patch_node("n1", {"spec": {"podCIDR": "10.244.1.0/24"}})
    daemon.until(lambda: condition(cluster, "n1")["status"] == "True")
    version = cluster.node("n1")["metadata"]["resourceVersion"]
    daemon.process.kill()
    daemon.exit_code()
    daemon = start(node).ready()
    assert stays_unwritten(version)

    cluster.delete_node("n1")
    cluster.add_node("n1", "10.244.1.0/24")
    daemon.until(lambda: condition(cluster, "n1").get("status") == "True")
    assert daemon.stop() == 0
    assert [condition(cluster, "n1")[key] for key in ("status", "reason")] == ["False", "Stopped"]

    assert start(node, net_conf=MIXED_NET_CONF | {"Network": "10.9.0.0/16"}).exit_code() == 1
    assert "is outside the Network 10.9.0.0/16" in condition(cluster, "n1")["message"]


def test_calls_and_addresses_are_counted_with_and_without_the_server(
    cluster, node, start, launchers
):
    def calls(command, result):
        return metric(node, "flannel_cni_call_seconds_count", command=command, result=result)

    cluster.add_node("n1")
    daemon = start(node, "--healthz-port=8081", "--serve-cni", "--sweep-interval=2")
    daemon.says("podCIDR")
    node.run("mkdir -p /var/lib/cni/networks /var/lib/cni/flannel /run/ipam")  # As install does.
    early, *pods = (node.pod(f"pod{number}") for number in range(5))
    config = CONFIG | {"ipam": {"dataDir": "/run/ipam", "rangeStart": "10.244.1.101"}}
    node.plugin("ADD", config, early).error(11)
    cluster.patch_node("n1", {"spec": {"podCIDR": "10.244.1.0/24"}})
    daemon.ready()
    with ThreadPoolExecutor(4) as pool:
        directories = [launchers, OUR_BIN] * 2
        list(pool.map(lambda pod, at: node.plugin("ADD", config, pod, at).ok(), pods, directories))
    assert daemon.says("ADD pod1 served").says("ADD pod3 served")
    node.plugin("ADD", config | {"delegate": {"mtu": "large"}}, early).error(7)
    node.plugin("DEL", config, pods[0]).ok()

    assert [calls("ADD", each) for each in ("ok", "try-again", "error")] == [4, 1, 1]
    assert [calls("DEL", each) for each in ("ok", "error")] == [1, 0]
    assert 0 < metric(node, "flannel_cni_call_seconds_sum", command="ADD", result="ok") < 120
    assert metric(node, "flannel_addresses_in_use", network="cbr0") == 3
    assert metric(node, "flannel_addresses_available", family="ipv4") == 154 - 3
    assert metric(node, "flannel_build_info", version=VERSION) == 1

    cached = node.directory / "lib/cni/results/cbr0-pod2-eth0"
    cached.parent.mkdir()
    names = [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", "web"]]
    cached.write_text(json.dumps({"networkName": "cbr0", "containerId": "pod2", "cniArgs": names}))
    pods[1].run("ip link del eth0")
    daemon.until(lambda: metric(node, "flannel_addresses_leaked") == 1)
    daemon.until(lambda: metric(node, "flannel_addresses_freed_total") == 1)
    assert (metric(node, "flannel_addresses_leaked"), metric(node, "flannel_lost_pods")) == (0, 1)
    cached.unlink()  # As the runtime does after the pod's DEL.
    daemon.until(lambda: metric(node, "flannel_lost_pods") == 0)

    assert metric(node, "flannel_tunnel_refused_senders") == 0
    with socket.socket(type=socket.SOCK_DGRAM) as stranger:
        stranger.sendto(b"\x08\0\0\0" + (4096 << 8).to_bytes(4) + bytes(60), (node.address, 4789))
    daemon.until(lambda: metric(node, "flannel_tunnel_refused_senders") == 1)
