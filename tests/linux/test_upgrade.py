"""Upgrading a node on which the first release's daemon and plugins have left running pods.

The state below, and first_release/ruleset.nft, were listed on a node where that release had run.
"""

import socket
from pathlib import Path

import pytest

from tests.support.calls import keeping, stock_conflist
from tests.support.hosts import MIXED_NET_CONF, losing_nothing, source_seen
from tests.support.tools import eventually

NET_CONF = MIXED_NET_CONF | {"Backend": MIXED_NET_CONF["Backend"] | {"DirectRouting": True}}
NODES = """nodes:
- {name: n1, publicIP: 192.0.2.11, podCIDR: 10.244.1.0/24, vtepMAC: "02:00:00:00:01:01"}
- {name: n2, publicIP: 192.0.2.12, podCIDR: 10.244.2.0/24, vtepMAC: "02:00:00:00:01:02"}
- {name: n3, publicIP: 198.51.100.13, podCIDR: 10.244.3.0/24, vtepMAC: "02:00:00:00:01:03"}
"""
NODE_STATE = f"""
ip link add flannel.4096 address 02:00:00:00:01:01 mtu 1450 up type vxlan id 4096 \
    local 192.0.2.11 dev eth0 dstport 4789 nolearning udpcsum
ip addr add 10.244.1.0/32 dev flannel.4096
ip neigh add 10.244.3.0 lladdr 02:00:00:00:01:03 dev flannel.4096 nud permanent
bridge fdb add 02:00:00:00:01:03 dev flannel.4096 dst 198.51.100.13 self permanent
ip route add 10.244.3.0/24 via 10.244.3.0 dev flannel.4096 onlink proto boot
ip route add 10.244.2.0/24 via 192.0.2.12 dev eth0 proto boot
ip link add cni0 address 02:c0:23:e1:01:df mtu 1450 up type bridge
ip addr add 10.244.1.1/24 brd + dev cni0
sysctl -w net.ipv4.ip_forward=1
nft -f {Path(__file__).with_name("first_release") / "ruleset.nft"}
mkdir -p /var/lib/cni/flannel /var/lib/cni/networks/cbr0
printf 10.244.1.5 >/var/lib/cni/networks/cbr0/last_reserved_ip.0
"""
POD_STATE = """
ip link add {veth} mtu 1450 master cni0 up type veth \
    peer eth0 address {mac}:0a:f4:01:0{number} mtu 1450 netns {name}
ip link set {veth} alias net54f8385aba3
bridge link set dev {veth} hairpin on
ip -n {name} link set eth0 up
ip -n {name} addr add 10.244.1.{number}/24 brd + dev eth0
ip -n {name} route add default via 10.244.1.1
printf '{name}\\r\\neth0' >/var/lib/cni/networks/cbr0/10.244.1.{number}
cat >/var/lib/cni/flannel/{name}
"""
SAVED_STOCK = (
    '{"cniVersion":"1.0.0","hairpinMode":true,"ipMasq":false,"ipam":{"ranges":[[{"subnet":'
    '"10.244.1.0/24"}]],"routes":[{"dst":"10.244.0.0/16"}],"type":"host-local"},'
    '"isDefaultGateway":true,"isGateway":true,"mtu":1450,"name":"cbr0","type":"bridge"}'
)
SAVED_OVERLAY = (
    '{"cniVersion":"1.0.0","forceAddress":true,"ipMasq":true,"ipMasqNetwork":"10.244.0.0/16",'
    '"ipam":{"subnet":"10.244.1.0/24","type":"host-local"},"mtu":1450,"name":"cbr0",'
    '"policies":[%s],"runtimeConfig":{"portMappings":[%s]},"type":"win-overlay"}'
)
SAVED_WEB = SAVED_OVERLAY % (
    '{"name":"EndpointPolicy","value":{"Settings":{"Exceptions":["192.0.2.100/32"]},'
    '"Type":"OutBoundNAT"}}',
    '{"containerPort":80,"hostPort":8080},'
    '{"containerPort":80,"hostIP":"192.0.2.11","hostPort":5353,"protocol":"udp"}',
)
SAVED_API = SAVED_OVERLAY % ("", '{"containerPort":80,"hostPort":9090}')
PODS = {
    "web": ("vethd5be3122675", "0e:2a", SAVED_WEB),
    "stock": ("veth1253511e91d", "0a:58", SAVED_STOCK),
    "shadowed": ("veth1b1aaac4aa9", "0e:2a", SAVED_API),
    "api": ("veth707e4f2693d", "0e:2a", SAVED_API),  # It took the host port from the pod before.
}
STOCK = {"cniVersion": "1.1.0", "name": "cbr0", **stock_conflist()["plugins"][0]}


@pytest.fixture
def pods(node):
    node.run(["sh", "-ec", NODE_STATE])
    node.write_subnet_env()
    made = {name: node.pod(name) for name in PODS}
    for number, (name, (veth, mac, saved)) in enumerate(PODS.items(), 2):
        script = POD_STATE.format(name=name, veth=veth, mac=mac, number=number)
        node.run(["sh", "-ec", script], input=saved.encode())
        made[name].address = f"10.244.1.{number}"
    return made


def start_daemon(host):
    (nodes := host.directory / "nodes.yaml").write_text(NODES)
    return host.flanneld(f"--nodes-file={nodes}", "--ip-masq", net_conf=NET_CONF).ready()


def with_host_port(port):
    mappings = {"portMappings": [{"hostPort": port, "containerPort": 80}]}
    return STOCK | {"delegate": {"type": "win-overlay"}, "runtimeConfig": mappings}


def check(node, pod):
    previous = {"cniVersion": "1.1.0", "ips": [{"address": f"{pod.address}/24"}]}
    return node.plugin("CHECK", STOCK | {"prevResult": previous}, pod)


def test_running_pods_lose_no_packet_and_keep_their_rules(node, pods, outside, make_host):
    near, far, web = make_host("n2", 12), make_host("n3", 13), pods["web"]
    far.move_to_another_lan("198.51.100.13")
    for peer in (near, far):
        start_daemon(peer)
    direct, tunnelled = (peer.attach("pod", STOCK) for peer in (near, far))
    eventually(lambda: web.pings(direct.address) and web.pings(tunnelled.address))

    def assert_the_rules_work():
        for pod, port, kind in (
            (web, 8080, socket.SOCK_STREAM),
            (web, 5353, socket.SOCK_DGRAM),
            (pods["api"], 9090, socket.SOCK_STREAM),
        ):
            assert source_seen(outside, pod, via=(node.address, port), port=80, kind=kind)
        assert source_seen(pods["stock"], web, via=(node.address, 8080), port=80) == "10.244.1.1"
        assert source_seen(web, outside) == source_seen(web, tunnelled) == web.address
        assert source_seen(pods["api"], outside) == node.address
        assert source_seen(pods["stock"], outside) == node.address

    assert_the_rules_work()
    with (
        losing_nothing(node, web, direct),
        losing_nothing(node, web, tunnelled),
        losing_nothing(node, pods["api"], outside),  # Through the masquerade.
    ):
        daemon = start_daemon(node)
        daemon.until(lambda: "-prerouting" not in node.rules(), 5)
    assert_the_rules_work()

    node.plugin("DEL", STOCK, pods.pop("shadowed")).ok()
    node.run("nft flush ruleset")
    daemon.until(lambda: "8080" in node.rules(), 5)
    assert_the_rules_work()
    for pod in pods.values():
        check(node, pod).ok()
        node.plugin("DEL", STOCK, pod).ok()
    assert node.leftovers() == []
    assert "pyflannel-pods" not in node.rules()


def test_two_pods_with_one_host_port_do_not_keep_the_daemon_writing(node, pods, outside):
    daemon = start_daemon(node)
    daemon.until(lambda: "-prerouting" not in node.rules(), 5)
    node.plugin("DEL", STOCK, pods["api"]).ok()
    daemon.until(lambda: "tcp . 9090" in node.rules(), 5)
    assert source_seen(outside, pods["shadowed"], via=(node.address, 9090), port=80)
    daemon.until(lambda: "rewrote those of 1," in daemon.log())
    assert daemon.log().count("pods' nftables rules") == 2


def test_without_the_daemon_a_live_pods_host_port_is_refused(node, pods):
    check(node, pods["web"]).ok()
    refusal = node.plugin("ADD", with_host_port(8080), node.pod("rival")).error(11)
    assert "host port 8080/tcp is held by the pod at 10.244.1.2" in refusal


@pytest.mark.parametrize("ending", ["DEL", "GC", "its port is wanted", "its address is wanted"])
def test_without_the_daemon_a_pod_is_removed_whole(node, pods, ending):
    if ending == "DEL":
        node.plugin("DEL", STOCK, pods["web"]).ok()
    elif ending == "GC":
        node.plugin("GC", STOCK | keeping("stock", "shadowed", "api")).ok()
    else:
        node.run("ip netns del web")
        eventually(lambda: PODS["web"][0] not in node.links())
        node.run("rm /var/lib/cni/networks/cbr0/10.244.1.2")
        at_its_address = STOCK | {"runtimeConfig": {"ips": ["10.244.1.2"]}}
        node.attach("next", with_host_port(8080) if "port" in ending else at_its_address)
    assert "10.244.1.2" not in node.rules()
    assert "10.244.1.5:80" in node.rules()
