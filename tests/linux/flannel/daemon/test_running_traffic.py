"""Traffic between pods, when a lease goes bad or a packet is as large as a pod may send."""

import socket

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF
from tests.support.kubernetes import PREFIX

BACKENDS = {
    "vxlan": MIXED_NET_CONF["Backend"],
    "direct": MIXED_NET_CONF["Backend"] | {"DirectRouting": True},
    "host-gw": {"Type": "host-gw"},
}


@pytest.fixture
def hosts(cluster, make_host):
    for n in (1, 2):
        subnets = [f"10.244.{n}.0/24", f"fd00:10:244:{n}::/64"]
        cluster.add_node(f"n{n}", subnets[0], cidrs=subnets)
    return [make_host(f"n{n}", 10 + n) for n in (1, 2)]


def start(cluster, host, net_conf):
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    return host.flanneld(*store, net_conf=net_conf).ready()


def attach(host):
    pod = host.pod("pod")
    result = host.cnitool("add", stock_conflist(), pod).ok()
    pod.address = result["ips"][-1]["address"].partition("/")[0]
    return pod


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("damage", ["lost", "malformed"])
def test_a_restart_keeps_a_peer_whose_annotations_went_bad(cluster, hosts, backend, damage):
    net_conf = MIXED_NET_CONF | {"Backend": backend}
    ours, theirs = (start(cluster, host, net_conf) for host in hosts)
    near, far = map(attach, hosts)
    ours.until(lambda: near.pings(far.address))
    theirs.stop()
    ours.stop()
    if damage == "lost":
        cluster.patch_node("n2", {"metadata": {"annotations": None}})
    else:
        bad = {f"{PREFIX}backend-data": "{", f"{PREFIX}public-ip": "nowhere"}
        cluster.patch_node("n2", {"metadata": {"annotations": bad}})
    ours = start(cluster, hosts[0], net_conf).says("n2 keeps the entries")
    assert near.pings(far.address)
    peers = hosts[0].status()["peers"]
    assert [*peers["pendingNodes"], *peers["faults"]] == ["n2"]
    cluster.delete_node("n2")
    ours.until(lambda: "10.244.2.0/24" not in hosts[0].routes())


@pytest.mark.parametrize("has_ipv4", [True, False])
def test_the_first_full_sized_datagram_crosses_an_ipv6_tunnel(cluster, hosts, has_ipv4):
    for host in hosts:
        host.add_ipv6()
    net_conf = MIXED_NET_CONF | DUAL_STACK | {"EnableIPv4": has_ipv4}
    daemons = [start(cluster, host, net_conf) for host in hosts]
    near, far = map(attach, hosts)
    daemons[0].until(lambda: near.pings(far.address))
    mtu = near.links()["eth0"]["mtu"]
    assert mtu == 1500 - 70
    with (
        near.socket(socket.SOCK_DGRAM, socket.AF_INET6) as sender,
        far.socket(socket.SOCK_DGRAM, socket.AF_INET6) as receiver,
    ):
        receiver.bind((far.address, 0))
        sender.sendto(bytes(mtu - 48), receiver.getsockname())
        assert len(receiver.recv(2000)) == mtu - 48
