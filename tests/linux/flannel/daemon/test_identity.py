"""Which address a node publishes, and a host that comes back as another node."""

import pytest

from tests.support.calls import stock_conflist
from tests.support.etcd import value
from tests.support.hosts import MIXED_NET_CONF, entries
from tests.support.kubernetes import PREFIX, annotations
from tests.support.tools import OUR_BIN

MAC = "02:00:00:00:00:02"
LEASED = "valid_lft 9999 preferred_lft 9999"


@pytest.fixture
def start(cluster):
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    return lambda host, **options: host.flanneld(*store, **options).ready()


def set_status(cluster, name, **status):
    headers = {"Content-Type": "application/merge-patch+json"}
    cluster.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": status}, headers=headers)


def add_own_node(cluster, internal_ip, published=None):
    cluster.add_node("n1", "10.244.1.0/24", annotations(published, MAC) if published else {})
    if internal_ip:
        set_status(cluster, "n1", addresses=[{"type": "InternalIP", "address": internal_ip}])


def public_ip(cluster):
    return cluster.published("n1")[f"{PREFIX}public-ip"]


@pytest.mark.parametrize(
    ("floating", "internal_ip", "published"),
    [("/32", "192.0.2.11", None), ("/24", None, None), ("/32", "192.0.2.11", "192.0.2.200")],
    ids=["new", "secondary", "published by an earlier version"],
)
def test_a_floating_address_is_not_taken(cluster, node, start, floating, internal_ip, published):
    node.run(f"ip addr change 192.0.2.11/24 dev eth0 {LEASED}")
    node.run(f"ip addr add 192.0.2.200{floating} dev eth0")
    add_own_node(cluster, internal_ip, published)
    daemon = start(node)
    assert public_ip(cluster) == "192.0.2.11"
    node.run("ip addr del 192.0.2.11/24 dev eth0")
    if floating == "/32":
        daemon.says("waiting for eth0 to have an address")
        node.run(f"ip addr add 192.0.2.21/24 dev eth0 {LEASED}")
        daemon.until(lambda: public_ip(cluster) == "192.0.2.21")
        assert "(192.0.2.200)" not in daemon.log()


@pytest.mark.parametrize(
    ("kind", "published", "expected"),
    [
        ("bridge", None, "198.51.100.1"),
        ("bridge", "192.0.2.11", "192.0.2.11"),
        (None, None, "192.0.2.11"),
    ],
    ids=["new", "working", "on lo"],
)
def test_the_internal_ip_is_for_a_node_that_has_no_address_yet(
    cluster, node, start, kind, published, expected
):
    if kind:
        node.run(f"ip link add eth1 up type {kind}")
    node.run(f"ip addr add 198.51.100.1/24 dev {'eth1' if kind else 'lo'}")
    add_own_node(cluster, "198.51.100.1", published)
    start(node)
    assert public_ip(cluster) == expected


def test_a_secondary_address_is_taken_if_it_is_the_internal_ip(cluster, node, start):
    node.run("ip addr add 192.0.2.21/24 dev eth0")
    add_own_node(cluster, "192.0.2.21")
    start(node)
    assert public_ip(cluster) == "192.0.2.21"


def test_a_host_that_joins_again_under_a_new_name_is_reachable(cluster, node, make_host, start):
    other = make_host("n2", 12)
    for name, number in (("n1", 1), ("n2", 2)):
        cluster.add_node(name, f"10.244.{number}.0/24")
    daemon = start(node, timer=False)
    start(other).stop()
    cluster.add_node("renamed", "10.244.3.0/24")
    start(other, NODE_NAME="renamed")
    assert cluster.published("renamed") == cluster.published("n2")
    pods = [host.pod("pod") for host in (node, other)]
    node.cnitool("add", stock_conflist(), pods[0]).ok()
    address = other.cnitool("add", stock_conflist(), pods[1]).address()
    daemon.until(lambda: pods[0].pings(address), 5)
    shown = node.text([OUR_BIN / "pyflannel", "status"])
    assert "n2: it looks stale, since the newer renamed has its VtepMAC" in shown
    cluster.delete_node("n2")
    daemon.until(lambda: "10.244.2.0/24" not in node.routes())
    assert pods[0].pings(address)


def test_a_clone_takes_the_mac_only_once_the_older_node_is_not_ready(cluster, node, start):
    old, new = ("10.244.2.0/24", "192.0.2.12", MAC), ("10.244.3.0/24", "192.0.2.13", MAC)
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("old", *old)
    set_status(cluster, "old", conditions=[{"type": "Ready", "status": "True"}])
    daemon = start(node, timer=False)
    cluster.add_peer("new", *new)
    daemon.until(lambda: node.status()["peers"]["faultKinds"] == {"new": "shared-mac"})
    assert node.peers() == entries(old)
    set_status(cluster, "old", conditions=[{"type": "Ready", "status": "Unknown"}])
    daemon.until(lambda: node.status()["peers"]["faultKinds"] == {"old": "stale"})
    assert node.peers() == entries(new)


def test_in_etcd_a_host_that_comes_back_at_a_new_address_is_reachable(etcd, node, make_host):
    etcd.configure(MIXED_NET_CONF)
    other = make_host("n2", 12)
    daemon = node.flanneld(etcd.flag).ready()
    other.flanneld(etcd.flag).ready().stop()
    (stale,) = (name for name, lease in etcd.leases().items() if '"192.0.2.12"' in lease)
    other.move_to_another_lan("198.51.100.12")
    other.flanneld(etcd.flag).ready()
    address = other.cnitool("add", stock_conflist(), other.pod("pod")).address()
    daemon.until(lambda: node.pings(address), 5)
    assert node.status()["peers"]["faultKinds"] == {stale: "stale"}


def test_in_etcd_a_node_that_leaves_a_floating_address_keeps_its_subnet(etcd, node):
    node.run("ip addr add 192.0.2.200/32 dev eth0")
    etcd.configure(MIXED_NET_CONF)
    etcd.put("10.244.1.0-24", value("192.0.2.200", MAC), seconds=86400)
    node.write_previous_lease("10.244.1.0/24")
    node.flanneld(etcd.flag).ready()
    ((name, lease),) = etcd.leases().items()
    assert (name, '"192.0.2.11"' in lease) == ("10.244.1.0-24", True)
