"""What the daemon made under earlier settings goes, once no peer needs it."""

import pytest

from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF
from tests.support.kubernetes import PREFIX, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
VNI_1 = MIXED_NET_CONF | {"Backend": {"Type": "vxlan"}}
HOST_GW = MIXED_NET_CONF | {"Backend": {"Type": "host-gw"}}
AS_HOST_GW = annotations(*PEER[1:]) | {f"{PREFIX}backend-type": "host-gw"}


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    return lambda net_conf, *flags: node.flanneld(*store, *flags, net_conf=net_conf).ready()


@pytest.mark.parametrize("new", [MIXED_NET_CONF, HOST_GW], ids=["vni", "backend"])
def test_the_old_vtep_goes_with_its_last_peer(cluster, node, start, new):
    cluster.add_peer("n2", *PEER, vni=1)
    start(VNI_1).stop()
    node.run("ip link add flannel.7 up type vxlan id 7 dstport 8472")  # Another network's.
    node.run("ip addr add 10.7.1.0/32 dev flannel.7")
    daemon = start(new)
    assert node.ip("route get 10.244.2.9")[0]["dev"] == "flannel.1"
    cluster.delete_node("n2")
    daemon.until(lambda: "flannel.1" not in node.links() and "flannel.1 " not in node.rules())
    assert "flannel.7" in node.links()


def test_all_of_a_family_goes_when_it_is_turned_off(node, start):
    node.add_ipv6()
    start(MIXED_NET_CONF | DUAL_STACK | {"NATExceptions": ["fd00:7::/64"]}, "--ip-masq").stop()
    assert ("flannel-v6.4096" in node.links(), "fd00:7::/64" in node.rules()) == (True, True)
    start(MIXED_NET_CONF, "--ip-masq")
    assert "flannel-v6.4096" not in node.links()
    assert ("fd00" in node.rules(), "flannel-v6" in node.rules()) == (False, False)


def test_plain_routes_go_after_a_change_to_vxlan(cluster, node, start):
    cluster.add_node("n2", PEER[0], AS_HOST_GW)
    start(HOST_GW).stop()
    node.run("ip route add 10.244.77.0/24 via 192.0.2.77")
    daemon = start(MIXED_NET_CONF)
    assert node.routes()[PEER[0]] == PEER[1]
    cluster.delete_node("n2")
    daemon.until(lambda: PEER[0] not in node.routes())
    assert "10.244.77.0/24" in node.routes()


@pytest.mark.parametrize("net_conf", [MIXED_NET_CONF, HOST_GW], ids=["vxlan", "host-gw"])
def test_the_routes_of_an_earlier_network_go(cluster, node, start, net_conf):
    cluster.add_node("n2", PEER[0], AS_HOST_GW if net_conf is HOST_GW else annotations(*PEER[1:]))
    start(net_conf, "--ip-blackhole-route").stop()
    assert len(node.ip("route show root 10.244.0.0/16")) == 2
    for name in ("n1", "n2"):
        cluster.delete_node(name)
    cluster.add_node("n1", "10.7.1.0/24")
    start(net_conf | {"Network": "10.7.0.0/16"})
    assert node.ip("route show root 10.244.0.0/16") == []
