"""Settings and hosts with which Go's flanneld starts."""

import pytest

from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, entries

VXLAN = MIXED_NET_CONF["Backend"]


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    return lambda **keys: node.flanneld(*store, net_conf=MIXED_NET_CONF | keys, timer=False)


def test_host_bits_and_an_mtu_above_the_links_are_warned_of(node, start):
    log = start(Network="10.244.7.0/16", Backend=VXLAN | {"MTU": 9000}).ready().log()
    assert "WARNING Network: 10.244.7.0/16 has host bits set; using 10.244.0.0/16" in log
    assert log.count("WARNING Backend.MTU is 9000, above eth0's 1500") == 1
    lease = node.subnet_file.read_text().split()
    assert {"FLANNEL_NETWORK=10.244.0.0/16", "FLANNEL_MTU=1450"} <= set(lease)
    assert node.links()["flannel.4096"]["mtu"] == 1450


def test_dual_stack_over_a_small_mtu_names_the_least_that_works(node, start):
    node.add_ipv6()
    node.run("ip link set eth0 mtu 1280")
    refused = start(**DUAL_STACK).says(
        "eth0 has the MTU 1280, and IPv6 by vxlan needs at least 1350"
    )
    assert refused.exit_code() == 1
    node.run("ip link set eth0 mtu 1350")
    start(**DUAL_STACK).ready()
    assert "FLANNEL_MTU=1280" in node.subnet_file.read_text()


def test_direct_routing_asks_the_routing_table(cluster, node, start):
    peers = {
        "by-route": ("10.244.2.0/24", "198.51.100.12", "02:00:00:00:00:02"),
        "other-link": ("10.244.3.0/24", "203.0.113.13", "02:00:00:00:00:03"),
        "by-gateway": ("10.244.4.0/24", "192.0.2.14", "02:00:00:00:00:04"),
        "unreachable": ("10.244.5.0/24", "192.0.2.15", "02:00:00:00:00:05"),
    }
    routes = """
        route add 198.51.100.0/24 dev eth0
        link add eth1 up type bridge
        addr add 203.0.113.1/24 dev eth1
        route add 192.0.2.14 via 192.0.2.1
        route add unreachable 192.0.2.15
    """
    node.run("ip -batch -", input=routes.encode())
    for name, peer in peers.items():
        cluster.add_peer(name, *peer)
    daemon = start(Backend=VXLAN | {"DirectRouting": True}).ready()
    assert node.peers() == entries(peers["by-gateway"], peers["unreachable"])
    before = node.routes()
    assert [before[f"10.244.{n}.0/24"] for n in (2, 3)] == ["198.51.100.12", "203.0.113.13"]
    node.run("ip route del 10.244.3.0/24")
    daemon.until(lambda: node.routes() == before)


@pytest.mark.parametrize("null", ["null", "~", ""])
def test_a_null_mac_in_a_node_list_is_no_mac(node, tmp_path, null):
    entry = f"- name: n1\n  podCIDR: 10.244.1.0/24\n  publicIP: 192.0.2.11\n  vtepMAC: {null}\n"
    (path := tmp_path / "nodes.yaml").write_text(f"nodes:\n{entry}")
    node.flanneld(f"--nodes-file={path}").ready()
    assert node.links()["flannel.4096"]["address"] == "0a:76:0a:f4:01:00"
