"""An operator's routes and tunnel entries, inside the cluster's network and beside ours."""

import pytest

from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF, entries
from tests.support.kubernetes import PREFIX, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
BACKENDS = {
    "host-gw": {"Type": "host-gw"},
    "direct": MIXED_NET_CONF["Backend"] | {"DirectRouting": True},
}
THEIRS = [
    f"10.77.0.0/24 via {LAN_ADDRESS} proto static",
    f"10.78.0.0/24 via {LAN_ADDRESS}",
    f"10.244.2.128/25 via {LAN_ADDRESS}",
    f"{PEER[0]} via {PEER[1]} proto static metric 500",
    f"{PEER[0]} via {LAN_ADDRESS} table 7",
]


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")

    def start(backend):
        net_conf = {"Network": "10.0.0.0/8", "Backend": backend}
        store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
        return node.flanneld(*store, net_conf=net_conf).ready()

    return start


def add_peer(cluster, backend):
    cluster.add_node("n2", PEER[0], annotations(*PEER[1:]) | {f"{PREFIX}backend-type": backend})


def routes_by_eth0(node):
    return node.ip("-4 route show table all dev eth0")


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_they_stay_while_a_peer_comes_and_goes(cluster, node, start, backend):
    for route in THEIRS:
        node.run(f"ip route add {route}")
    before, daemon = routes_by_eth0(node), start(backend)
    add_peer(cluster, backend["Type"])
    daemon.until(lambda: len(routes_by_eth0(node)) == len(before) + 1)
    assert node.ip("route get 10.244.2.9")[0]["gateway"] == PEER[1]
    daemon.stop()
    daemon = start(backend)
    cluster.delete_node("n2")
    daemon.until(lambda: len(routes_by_eth0(node)) <= len(before))
    assert routes_by_eth0(node) == before


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_gos_route_becomes_ours_and_goes_with_its_lease(cluster, node, start, backend):
    node.run(f"ip route add {PEER[0]} via {PEER[1]}")
    add_peer(cluster, backend["Type"])
    start(backend).stop()
    assert [each["protocol"] for each in node.ip(f"route show {PEER[0]}")] == ["102"]
    cluster.delete_node("n2")
    start(backend)
    assert PEER[0] not in node.routes()


def test_another_tunnel_end_on_our_device_stays(cluster, node, start):
    start(MIXED_NET_CONF["Backend"]).stop()
    theirs = [
        ("172.31.0.0/16", "172.31.0.0", "02:00:00:00:aa:01"),
        ("10.77.0.0/24", "10.77.0.8", "02:00:00:00:aa:02"),
    ]
    for prefix, hop, mac in theirs:
        node.run(f"ip route add {prefix} via {hop} dev flannel.4096 onlink")
        node.run(f"ip neigh add {hop} lladdr {mac} dev flannel.4096")
        node.run(f"bridge fdb add {mac} dev flannel.4096 dst 192.0.2.99")
    node.run("bridge fdb append 00:00:00:00:00:00 dev flannel.4096 dst 192.0.2.98")
    node.run("bridge fdb add 02:00:00:00:aa:03 dev flannel.4096 dst 192.0.2.97 vni 7")
    before = node.peers()
    add_peer(cluster, "vxlan")
    start(MIXED_NET_CONF["Backend"]).stop()
    assert node.peers() == tuple(a | b for a, b in zip(before, entries(PEER), strict=True))
    cluster.delete_node("n2")
    start(MIXED_NET_CONF["Backend"])
    assert node.peers() == before
