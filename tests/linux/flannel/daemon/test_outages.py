"""Local repair, whatever the store is doing."""

import json
import signal
import socketserver
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.calls import stock_conflist
from tests.support.etcd import value
from tests.support.hosts import DUAL_STACK, LAN_ADDRESS, MIXED_NET_CONF, entries, source_seen
from tests.support.kubernetes import PREFIX, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
FLAGS = ("--ip-masq", "--iptables-resync=1")
SECONDS = 8  # Less than the timer's 10 s and a request's 30 s, with room for a busy machine.


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])
    cluster.add_peer("n2", *PEER)
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    return lambda **options: node.flanneld(*store, *FLAGS, timer=False, **options)


@pytest.fixture
def outside(make_host):
    return make_host("outside", 100)


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def running_pod(node, **delegate):
    pod, conflist = node.pod("pod"), stock_conflist()
    conflist["plugins"][0]["delegate"] |= delegate
    pod.address = node.cnitool("add", conflist, pod).address()
    return pod


def assert_everything_is_repaired(daemon, node, pod, outside):
    def tunnel():
        link = node.links().get("flannel.4096")
        return link and (link["address"], node.peers())

    daemon.until(lambda: node.peers() == entries(PEER), SECONDS)
    before = tunnel()
    for damage in ("ip route flush dev flannel.4096", "ip link del flannel.4096"):
        node.run(damage)
        daemon.until(lambda: tunnel() == before, SECONDS)
    node.run("sh -c 'nft flush ruleset; ip link set cni0 down; ip addr flush dev cni0'")
    daemon.until(lambda: "FLANNEL-POSTRTG" in node.rules() and pod.pings(outside.address), SECONDS)
    assert source_seen(pod, outside) == node.address
    daemon.until(lambda: PEER[1] in node.rules(), SECONDS)  # The tunnel's filter.


def test_with_etcd_frozen_it_lists_from_the_api_servers_cache(cluster, node, start, outside):
    start().ready().stop()
    pod = running_pod(node)
    with frozen(cluster.etcd.process):
        daemon = start().ready()
        assert_everything_is_repaired(daemon, node, pod, outside)
        # Now it has something to publish, and that request hangs.
        node.run("ip link set flannel.4096 address 02:00:00:00:00:77")
        daemon.until(lambda: node.peers() == entries(PEER), SECONDS)
        node.run("sh -c 'ip route flush dev flannel.4096; nft flush ruleset'")
        daemon.until(lambda: node.peers() == entries(PEER) and "POSTRTG" in node.rules(), SECONDS)
    daemon.until(lambda: cluster.published("n1") == annotations(node.address, "02:00:00:00:00:77"))


def test_a_restart_while_the_api_server_is_frozen(cluster, node, start, outside):
    start().ready().stop()
    pod = running_pod(node)
    with frozen(cluster.server.process):
        daemon = start().says("keeping the network as it is")
        assert_everything_is_repaired(daemon, node, pod, outside)
        assert not node.status()["ready"]
    daemon.ready()
    cluster.delete_node("n2")
    daemon.until(lambda: node.peers() == entries())


def test_two_restarts_while_the_etcd_store_is_down(etcd, node, outside):
    etcd.configure(MIXED_NET_CONF | {"SubnetMin": "10.244.1.0", "SubnetMax": "10.244.1.0"})
    etcd.put("10.244.2.0-24", value(*PEER[1:]))
    node.flanneld(etcd.flag, *FLAGS).ready().stop()
    pod = running_pod(node)
    etcd.kill()
    node.flanneld(etcd.flag, *FLAGS).says("etcd at").stop()
    daemon = node.flanneld(etcd.flag, *FLAGS).says("keeping the network as it is")
    assert_everything_is_repaired(daemon, node, pod, outside)
    etcd.start()
    daemon.ready()


def test_without_a_lease_only_marked_routes_are_kept_in_repair(node):
    node.write_previous_lease("10.244.1.0/24")
    node.run("ip route add 10.244.2.0/24 via 192.0.2.12 proto 102")
    node.run("ip route add 10.244.7.0/24 via 192.0.2.17")
    before, net_conf = node.ip("route"), MIXED_NET_CONF | {"Backend": {"Type": "host-gw"}}
    store = ("--kube-subnet-mgr", f"--kube-api-url=http://{LAN_ADDRESS}:1")
    daemon = node.flanneld(*store, net_conf=net_conf).says("keeping the network as it is")
    node.run("ip route del 10.244.2.0/24")
    daemon.until(lambda: node.ip("route") == before, SECONDS)


def test_pods_keep_their_network_when_the_node_is_deleted(cluster, node, start, outside):
    daemon, pod = start().ready(), running_pod(node)
    cluster.delete_node("n1")
    daemon.until(lambda: "'n1' has been deleted" in node.status()["error"])
    assert_everything_is_repaired(daemon, node, pod, outside)
    daemon.stop()
    daemon = start().says("keeping the network as it is")
    assert_everything_is_repaired(daemon, node, pod, outside)
    cluster.add_node("n1", "10.244.1.0/24")
    daemon.ready()


def test_a_throttled_publication_holds_up_no_repair(node, outside):
    own = {"metadata": {"name": "n1"}, "spec": {"podCIDR": "10.244.1.0/24"}}
    peer = {"metadata": {"name": "n2", "annotations": annotations(*PEER[1:])}}
    listing = {"metadata": {"resourceVersion": "5"}}
    listing["items"] = [own, peer | {"spec": {"podCIDR": PEER[0]}}]
    patches = []

    class Throttling(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(500 if "watch=" in self.path else 200)
            self.end_headers()
            self.wfile.write(json.dumps(listing).encode())

        def do_PATCH(self):
            patches.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(429)
            self.send_header("Retry-After", "10")
            self.end_headers()

        def log_message(self, *_):
            pass

    node.write_previous_lease("10.244.1.0/24")
    with socketserver.TCPServer((LAN_ADDRESS, 0), Throttling) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"--kube-api-url=http://{LAN_ADDRESS}:{server.server_address[1]}"
        daemon, began = node.flanneld("--kube-subnet-mgr", url, *FLAGS), time.monotonic()
        daemon.until(lambda: patches)
        assert_everything_is_repaired(daemon, node, running_pod(node), outside)
        assert len(patches) <= 1 + (time.monotonic() - began) / 10
        assert "INFO ready" not in daemon.log()
        server.shutdown()


def test_a_bridge_of_any_name_is_repaired_even_if_it_broke_while_no_daemon_ran(node, start):
    node.add_ipv6()
    daemon = start(net_conf=MIXED_NET_CONF | DUAL_STACK).ready()
    pod, gateways = running_pod(node, bridge="br-pods"), {"10.244.1.1/24", "fd00:10:244:1::1/64"}
    for damage in ("link set br-pods down", "addr flush dev br-pods scope global"):
        node.run(f"ip {damage}")
        daemon.until(lambda: node.addresses("br-pods") == gateways, SECONDS)
        daemon.until(lambda: node.pings(pod.address), SECONDS)
    daemon.stop()
    node.run("sh -c 'ip addr flush dev br-pods; ip link set br-pods down'")
    node.run("ip link add other type bridge")
    start(net_conf=MIXED_NET_CONF | DUAL_STACK).ready()
    assert (node.addresses("br-pods"), node.pings(pod.address)) == (gateways, True)
    assert (node.addresses("other"), "UP" in node.links()["other"]["flags"]) == (set(), False)


def test_the_first_publication_waits_for_both_families(cluster, node, start):
    daemon = start(net_conf=MIXED_NET_CONF | DUAL_STACK)
    daemon.says("waiting for eth0 to have an IPv6 address")
    assert node.peers() == entries(PEER)
    assert (cluster.published("n1"), node.subnet_file.exists()) == ({}, False)
    node.add_ipv6()
    daemon.ready()
    assert cluster.published("n1")[f"{PREFIX}public-ipv6"] == "2001:db8::11"
    assert daemon.log().count("published") == 1
