"""Drift on a running node. The timer's pass is put off, so only the kernel's events can heal it."""

import re

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import DUAL_STACK, LAN_ADDRESS, MIXED_NET_CONF, entries, http_get
from tests.support.kubernetes import PREFIX, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
HOST_GW = {"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])

    def start(*flags, host=node, **options):
        store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
        return host.flanneld(*store, "--healthz-port=8081", *flags, timer=False, **options).ready()

    return start


def host_gw(public_ip):
    said = {f"{PREFIX}backend-type": "host-gw", f"{PREFIX}backend-data": "null"}
    return annotations(public_ip, "") | said


def metric(node, name):
    return float(
        re.search(rf"(?m)^{re.escape(name)} (\S+)", http_get(node, 8081, "/metrics")[1])[1]
    )


def vtep(node, name="flannel.4096"):
    link = node.links().get(name)
    return link and (link["address"], link["mtu"], "UP" in link["flags"], node.peers(name))


def holds(node, before, name="flannel.4096"):
    try:
        return vtep(node, name) == before
    except AssertionError:  # The link was made between two looks.
        return False


def test_every_part_of_the_tunnel_is_repaired(cluster, node, start):
    cluster.add_peer("n2", *PEER)
    daemon, before = start(), vtep(node)
    assert before[3] == entries(PEER)
    for drift in (
        "ip link del flannel.4096",
        "ip link set flannel.4096 down",
        "ip link set flannel.4096 mtu 1000",
        "ip addr flush dev flannel.4096",
        "ip route flush dev flannel.4096",
        f"ip route replace {PEER[0]} via {LAN_ADDRESS}",
        "ip neigh flush dev flannel.4096 nud permanent",
        "ip neigh replace 10.244.2.0 lladdr 02:00:00:00:00:99 dev flannel.4096",
        f"bridge fdb del {PEER[2]} dev flannel.4096",
        "bridge fdb add 02:00:00:00:00:99 dev flannel.4096 dst 192.0.2.99",
    ):
        repairs = metric(node, "flannel_repairs_total")
        node.run(drift)
        daemon.until(lambda repairs=repairs: metric(node, "flannel_repairs_total") > repairs)
        daemon.until(lambda: holds(node, before))
        assert node.addresses("flannel.4096") == {"10.244.1.0/32"}, drift


def test_an_ipv6_tunnel_is_repaired_and_keeps_its_ipv4_only_peers(cluster, node, start):
    node.add_ipv6()
    both = annotations("192.0.2.13", "02:00:00:00:00:03") | {
        f"{PREFIX}public-ipv6": "2001:db8::13",
        f"{PREFIX}backend-v6-data": '{"VNI":4096,"VtepMAC":"02:00:00:00:06:03"}',
    }
    cluster.add_node("n3", "10.244.3.0/24", both, ["10.244.3.0/24", "fd00:10:244:3::/64"])
    cluster.add_node("win", PEER[0], annotations(*PEER[1:]), [PEER[0], "fd00:10:244:2::/64"])
    daemon = start(net_conf=MIXED_NET_CONF | DUAL_STACK)
    assert list(node.peers()[0]) == ["10.244.2.0/24", "10.244.3.0/24"]
    assert (node.status()["peers"]["programmed"], node.status()["peers"]["faults"]) == (2, {})
    before = node.routes("-6"), vtep(node, "flannel-v6.4096")
    assert before[0]["fd00:10:244:3::/64"] == "fd00:10:244:3::"
    for drift in ("ip link del flannel-v6.4096", "ip route del fd00:10:244:3::/64"):
        node.run(drift)
        daemon.until(
            lambda: node.routes("-6") == before[0] and holds(node, before[1], "flannel-v6.4096")
        )


@pytest.mark.parametrize("change", ["mac", "address"])
def test_a_changed_mac_or_address_reaches_the_peers(cluster, node, make_host, start, change):
    cluster.add_node("n2", PEER[0])
    other = make_host("n2", 12)
    daemon, _ = start("--iface=192.0.2.11"), start(host=other)
    pods = []
    for host in (node, other):
        pods.append(host.pod("pod"))
        pods[-1].address = host.cnitool("add", stock_conflist(), pods[-1]).address()
    address, mac = node.address, node.links()["flannel.4096"]["address"]
    if change == "mac":
        node.run(f"ip link set flannel.4096 address {(mac := '02:00:00:00:00:77')}")
    else:
        node.run(f"ip addr del {node.address}/24 dev eth0")
        daemon.says("waiting for eth0 to have an address")
        node.run(f"ip addr add {(address := '192.0.2.21')}/24 dev eth0")
    daemon.until(lambda: other.peers() == entries(("10.244.1.0/24", address, mac)))
    daemon.until(lambda: pods[0].pings(pods[1].address))
    assert cluster.published("n1") == annotations(address, mac)


def test_host_gw_routes_return_and_only_ours_are_pruned(cluster, node, start):
    cluster.add_node("n2", PEER[0], host_gw(PEER[1]))
    for prefix in ("10.244.7.0/24", "10.244.0.0/16", "10.9.0.0/24"):
        node.run(f"ip route add {prefix} via 192.0.2.17")
    node.run("ip route add 10.244.8.0/24 via 192.0.2.18 proto 102")
    daemon, before = start(net_conf=HOST_GW), node.routes()
    assert (before[PEER[0]], "10.244.8.0/24" in before) == (PEER[1], False)
    assert {"10.244.7.0/24", "10.244.0.0/16", "10.9.0.0/24"} <= before.keys()
    for drift in (f"del {PEER[0]}", f"replace {PEER[0]} via {LAN_ADDRESS}"):
        node.run(f"ip route {drift}")
        daemon.until(lambda: node.routes() == before)


def test_flushed_rules_return(node, start):
    net_conf = MIXED_NET_CONF | {"EnableNFTables": True}
    daemon, before = start("--ip-masq", "--iptables-resync=1", net_conf=net_conf), node.rules()
    assert ("fully-random" in before, "hook forward" in before) == (True, True)
    for drift in ("flush ruleset", "flush chain inet pyflannel masquerade-10.244.0.0-16"):
        node.run(f"nft {drift}")
        daemon.until(lambda: node.rules() == before)


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_dockers_forward_policy_gets_upstreams_chain(node, make_host, start, iptables):
    if node.run(f"{iptables} -S", check=False).returncode:
        pytest.skip(f"this kernel has no {iptables}")
    daemon, outside = start("--ip-masq", "--iptables-resync=1"), make_host("outside", 100)
    pod = node.pod("pod")
    node.cnitool("add", stock_conflist(), pod).ok()
    node.run([iptables, "-A", "FORWARD", "-m", "comment", "--comment", "it's\n"])
    assert ("FLANNEL" in node.text(f"{iptables} -S")) == (iptables == "iptables-nft")
    for drift in ("-P FORWARD DROP", "-F"):
        node.run(f"{iptables} {drift}")
        daemon.until(lambda: node.text(f"{iptables} -S").count("flanneld forward") == 3)
        assert pod.pings(outside.address)
    daemon.stop()
    node.run(f"{iptables} -F")
    start("--iptables-forward-rules=false", "--ip-masq", "--ip-masq-fully-random-disable")
    assert not pod.pings(outside.address)
    assert "-j MASQUERADE\n" in node.text("iptables-save")
    assert not re.search("random|-A FLANNEL-FWD", node.text("iptables-save"))


def test_the_blackhole_route_gives_way_to_the_bridge(node, start):
    start("--ip-blackhole-route")
    assert node.run("ip route get 10.244.1.9", check=False).returncode
    pod = node.pod("pod")
    assert node.pings(node.cnitool("add", stock_conflist(), pod).address())


@pytest.mark.parametrize(
    "net_conf", [MIXED_NET_CONF | DUAL_STACK, HOST_GW], ids=["vxlan", "host-gw"]
)
def test_a_steady_state_writes_nothing(cluster, node, start, net_conf):
    node.add_ipv6()
    cluster.add_node(
        "n2", PEER[0], host_gw(PEER[1]) if net_conf is HOST_GW else annotations(*PEER[1:])
    )
    daemon = start("--ip-masq", "--ip-blackhole-route", net_conf=net_conf)
    assert PEER[0] in node.routes()

    def one_more_pass():
        """News of the node's address has the daemon look at everything."""
        before = metric(node, "flannel_reconcile_seconds_count")
        node.run(f"ip addr change {node.address}/24 dev eth0")
        daemon.until(lambda: metric(node, "flannel_reconcile_seconds_count") > before)

    def written():
        files = (node.subnet_file.stat().st_ino, node.text("nft --stateless --handle list ruleset"))
        return (
            *files,
            cluster.node("n1")["metadata"]["resourceVersion"],
            daemon.log().count("writes made"),
        )

    one_more_pass()
    before, monitor = written(), node.daemon([*node.prefix, "ip", "monitor", "link", "route"], {})
    for _ in range(3):
        one_more_pass()
    events = [line for line in monitor.log().splitlines() if "proto kernel" not in line]
    assert (written(), events) == (before, [])
    assert metric(node, "flannel_repairs_total") == 0


def test_a_peer_off_the_lan_is_named_and_leaves_the_node_ready(cluster, node, start):
    cluster.add_node("near", PEER[0], host_gw(PEER[1]))
    cluster.add_node("far", "10.244.3.0/24", host_gw("198.51.100.13"))
    start(net_conf=HOST_GW)
    peers = node.status()["peers"]
    assert (peers["programmed"], peers["faults"]) == (
        1,
        {"far": "its public IP is not on this node's LAN"},
    )


def test_a_route_that_leads_other_traffic_into_the_tunnel_stays(cluster, node, start):
    cluster.add_peer("n2", *PEER)
    daemon = start()
    for prefix in ("172.30.0.0/16", "10.244.9.0/24"):
        node.run(f"ip route add {prefix} via 10.244.2.0 dev flannel.4096 onlink")
    node.run("ip route add 10.244.8.0/24 via 10.244.8.0 dev flannel.4096 onlink")
    daemon.until(lambda: "10.244.8.0/24" not in node.routes())
    assert {"172.30.0.0/16", "10.244.9.0/24"} <= node.routes().keys()


def test_ipv4_is_still_repaired_while_ipv6_is_in_trouble(cluster, node, start):
    node.add_ipv6()
    daemon = start("--ip-masq", "--iptables-resync=1", net_conf=MIXED_NET_CONF | DUAL_STACK)
    assert http_get(node, 8081, "/healthz", "::1")[0] == 200
    node.run("ip addr del 2001:db8::11/64 dev eth0")
    daemon.says("waiting for eth0 to have an address")
    node.run("nft flush ruleset")
    node.run("ip link set flannel.4096 address 02:00:00:00:00:77")
    daemon.until(
        lambda: "FLANNEL-POSTRTG" in node.rules() and ":77" in str(cluster.published("n1"))
    )
    assert cluster.published("n1")[f"{PREFIX}public-ipv6"] == "2001:db8::11"
