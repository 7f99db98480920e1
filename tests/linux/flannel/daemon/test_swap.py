"""Swapping Go's flanneld for ours on a live node, and back, under a running ping."""

import json
import os
import re

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import MIXED_NET_CONF, losing_nothing, source_seen
from tests.support.tools import eventually

FLAGS = ["-iface", "eth0", "--ip-masq=true"]
# What Go's flanneld leaves on node {own}, whose one peer is {peer}.
GO_STATE = """
ip link add flannel.4096 address 02:00:00:00:01:0{own} mtu 1450 type vxlan id 4096 \
    local 192.0.2.1{own} dev eth0 dstport 4789 nolearning
ip addr add 10.244.{own}.0/32 dev flannel.4096
ip link set flannel.4096 up
ip neigh add 10.244.{peer}.0 lladdr 02:00:00:00:01:0{peer} dev flannel.4096 nud permanent
bridge fdb add 02:00:00:00:01:0{peer} dev flannel.4096 dst 192.0.2.1{peer} self permanent
ip route add 10.244.{peer}.0/24 via 10.244.{peer}.0 dev flannel.4096 onlink
iptables -t nat -N FLANNEL-POSTRTG
iptables -t nat -A POSTROUTING -j FLANNEL-POSTRTG
iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.0.0/16 -j RETURN
iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE
"""


@pytest.fixture
def hosts(make_host):
    return [make_host(f"n{number}", 10 + number) for number in (1, 2)]


def attach_pods(hosts):
    pods = [host.pod("pod") for host in hosts]
    for host, pod in zip(hosts, pods, strict=True):
        pod.address = host.cnitool("add", stock_conflist(), pod).address()
    eventually(lambda: pods[0].pings(pods[1].address))
    return pods


def test_it_adopts_what_go_leaves(cluster, hosts):
    for own, host in enumerate(hosts, 1):
        host.run(["sh", "-ec", GO_STATE.format(own=own, peer=3 - own)])
        host.write_previous_lease(f"10.244.{own}.0/24")
        cluster.add_peer(host.name, f"10.244.{own}.0/24", host.address, f"02:00:00:00:01:0{own}")
    pods, node = attach_pods(hosts), hosts[0]
    before = node.links()["flannel.4096"], node.peers(), cluster.published("n1")
    with losing_nothing(node, *pods):
        store = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
        daemon = node.flanneld(*store, *FLAGS).ready()
        assert daemon.stop() == 0
    assert (node.links()["flannel.4096"], node.peers(), cluster.published("n1")) == before
    assert not re.search("writes made|published|flannel.4096:|wrote /run", daemon.log())


needs_go = pytest.mark.skipif(
    not os.environ.get("PYFLANNEL_PEER_BIN"), reason="PYFLANNEL_PEER_BIN is not set"
)


def start_go(host, flags, net_conf):
    (path := host.directory / "net-conf.json").write_text(json.dumps(net_conf))
    program = os.path.join(os.environ["PYFLANNEL_PEER_BIN"], "flanneld")
    command = [*host.prefix, program, f"--net-config-path={path}", *flags]
    daemon = host.daemon(command, {"NODE_NAME": host.name})
    daemon.until(lambda: re.search("(?i)watching for new subnet leases", daemon.log()))
    return daemon.says("bootstrap done")


@needs_go
@pytest.mark.parametrize(
    "backend", [MIXED_NET_CONF["Backend"], {"Type": "host-gw"}], ids=lambda b: b["Type"]
)
@pytest.mark.parametrize("store_name", ["cluster", "etcd"])
def test_side_by_side_with_go(hosts, make_host, request, store_name, backend):
    store, net_conf = request.getfixturevalue(store_name), MIXED_NET_CONF | {"Backend": backend}
    if store_name == "etcd":
        store.configure(net_conf)
        flags = [store.flag, *FLAGS]
    else:
        for number, host in enumerate(hosts, 1):  # Go's v0.20 needs some annotation to be there.
            store.add_node(host.name, f"10.244.{number}.0/24", {"any": "thing"})
        flags = ["--kube-subnet-mgr", f"--kubeconfig-file={store.kubeconfig}", *FLAGS]

    def go(host):
        return start_go(host, flags, net_conf)

    # Ours publishes first, so Go's takes its peer from our lease and not from one of its own.
    ours, theirs = hosts[1].flanneld(*flags, net_conf=net_conf).ready(), go(hosts[0])
    pods, outside = attach_pods(hosts), make_host("outside", 100)
    leases = [host.subnet_file.read_text() for host in hosts]
    with losing_nothing(hosts[0], *pods):
        ours.stop()
        back = go(hosts[1])
        theirs.stop()
        hosts[0].flanneld(*flags, net_conf=net_conf).ready().stop()
        go(hosts[0])
        back.stop()
        hosts[1].flanneld(*flags, net_conf=net_conf).ready()
    assert [host.subnet_file.read_text() for host in hosts] == leases
    assert [source_seen(pod, outside) for pod in pods] == [host.address for host in hosts]


@needs_go
def test_go_starts_on_our_keys_and_a_node_that_joins_later_is_reachable(cluster, hosts):
    net_conf = MIXED_NET_CONF | {"NATExceptions": ["10.9.0.0/16"], "TunnelSources": ["10.8.0.0/16"]}
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", *FLAGS]
    cluster.add_node("n1", "10.244.1.0/24")
    hosts[0].flanneld(*flags, net_conf=net_conf).ready().stop()
    start_go(hosts[0], flags, net_conf)
    cluster.add_node("n2", "10.244.2.0/24")
    hosts[1].flanneld(*flags, net_conf=net_conf).ready()
    pods = attach_pods(hosts)  # It waits for the filter that our daemon left to expire.
    assert source_seen(pods[1], pods[0]) == pods[1].address


def test_gos_device_is_adopted_when_it_sends_from_the_public_ip(cluster, node):
    node.run("ip addr add 203.0.113.1/32 dev lo")
    node.run(["sh", "-ec", GO_STATE.format(own=1, peer=2).replace(node.address, "203.0.113.1")])
    cluster.add_node("n1", "10.244.1.0/24")
    store = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    assert "created" not in node.flanneld(*store, *FLAGS, "--public-ip=203.0.113.1").ready().log()
