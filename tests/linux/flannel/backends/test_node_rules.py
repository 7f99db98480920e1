"""The node's masquerade and forward rules, beside an operator's and other networks'."""

import socket
import threading
from contextlib import contextmanager
from ipaddress import ip_network
from pathlib import Path

import pytest

from flannel.backends.linux import rules as linux_rules
from tests.support.calls import stock_conflist
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, source_seen
from tests.support.tools import PATH, program
from vxlan.firewall import nat

STOCK = {"cniVersion": "1.1.0", "name": "cbr0", **stock_conflist()["plugins"][0]}
NFTABLES = MIXED_NET_CONF | {"EnableNFTables": True}
SECOND = {"Network": "10.50.0.0/16", "Backend": {"Type": "vxlan", "VNI": 4097, "Port": 4789}}
SYSTEMS = ["iptables-nft", "iptables-legacy"]
MASQ, FORWARD = (f'-m comment --comment "flanneld {job}"' for job in ("masq", "forward"))
GOS_RULES = [
    f"-A FORWARD {FORWARD} -j FLANNEL-FWD",
    f"-A FLANNEL-FWD -s 10.244.0.0/16 {FORWARD} -j ACCEPT",
    f"-A FLANNEL-FWD -d 10.244.0.0/16 {FORWARD} -j ACCEPT",
    f"-A POSTROUTING {MASQ} -j FLANNEL-POSTRTG",
    f"-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 {MASQ} -j RETURN",
    f"-A FLANNEL-POSTRTG -s 10.244.1.0/24 -d 10.244.0.0/16 {MASQ} -j RETURN",
    f"-A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.1.0/24 {MASQ} -j RETURN",
    f"-A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.1.0/24 {MASQ} -j RETURN",
    f"-A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 {MASQ} -j MASQUERADE --random-fully",
    f"-A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.0.0/16 {MASQ} -j MASQUERADE --random-fully",
]
# What version 0.1.0 left.
EARLIER_TABLE = """
table inet pyflannel {
    chain masquerade-10.244.0.0-16 {
        type nat hook postrouting priority 100
        meta mark & 0x4000 == 0x4000 return
        ip saddr 10.244.1.0/24 ip daddr 10.244.0.0/16 return
        ip saddr 10.244.0.0/16 ip daddr 10.244.1.0/24 return
        ip saddr 10.244.0.0/16 ip daddr != 224.0.0.0/4 masquerade fully-random
        ip daddr 10.244.1.0/24 return
        ip daddr 10.244.0.0/16 masquerade fully-random
    }
    chain forward-10.244.0.0-16 {
        type filter hook forward priority 0
        ip saddr 10.244.0.0/16 accept
        ip daddr 10.244.0.0/16 accept
    }
}
"""


@pytest.fixture
def start(node, tmp_path):
    def start(*flags, subnet="10.244.1.0/24", masquerade=True, **options):
        path = tmp_path / f"{subnet.partition('/')[0]}.yaml"
        path.write_text(f"nodes:\n- {{name: n1, podCIDR: {subnet}, publicIP: {node.address}}}\n")
        flags = (f"--nodes-file={path}", "--iptables-resync=1", f"--ip-masq={masquerade}", *flags)
        return node.flanneld(*flags, timer=False, **options).ready()

    return start


def rules(node, iptables="iptables"):
    listings = (node.run(f"{iptables} -t {t} -S", check=False).stdout for t in ("filter", "nat"))
    return [line for line in b"".join(listings).decode().splitlines() if line.startswith("-A")]


def ours_in_nftables(node):
    return node.run("nft -s list table inet pyflannel", check=False).stdout.decode()


@contextmanager
def new_flows(pod, server):
    """Yields the sources that the server sees of a steady stream of new flows."""
    seen, stop = set(), threading.Event()

    def talk():
        for _ in range(20000):
            seen.add(source_seen(pod, server, kind=socket.SOCK_DGRAM))
            if stop.wait(0.002):
                return

    (talker := threading.Thread(target=talk)).start()
    try:
        yield seen
        assert talker.is_alive()
    finally:
        stop.set()
        talker.join()


def test_the_rules_are_spelled_as_gos_are(node, start):
    start()
    assert (rules(node), ours_in_nftables(node)) == (GOS_RULES, "")


def test_ipv6_has_the_same_rules(node, cluster):
    node.add_ipv6()
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    node.flanneld(*store, "--ip-masq", net_conf=MIXED_NET_CONF | DUAL_STACK).ready()
    text = "\n".join(GOS_RULES).replace("10.244.0.0/16", "fd00:10:244::/48")
    text = text.replace("10.244.1.0/24", "fd00:10:244:1::/64").replace("224.0.0.0/4", "ff00::/8")
    assert (rules(node), rules(node, "ip6tables")) == (GOS_RULES, text.splitlines())


@pytest.mark.parametrize("iptables", SYSTEMS)
def test_gos_rules_are_adopted_where_they_are(node, start, iptables):
    node.run(f"{iptables} -N FLANNEL-FWD")
    node.run(f"{iptables} -t nat -N FLANNEL-POSTRTG")
    for rule in GOS_RULES:
        node.run(f"{iptables} -t {'nat' if 'POSTRTG' in rule else 'filter'} {rule}")
    assert "FLANNEL" not in start().log()
    assert [rule for each in SYSTEMS for rule in rules(node, each)] == GOS_RULES


@pytest.mark.parametrize("iptables", SYSTEMS)
@pytest.mark.parametrize("target", ["ACCEPT", "SNAT --to 192.0.2.21"])
@pytest.mark.parametrize("comes_first", [True, False], ids=["before", "after"])
def test_an_operators_rule_wins(node, start, outside, make_host, iptables, target, comes_first):
    node.run("ip addr add 192.0.2.21/24 dev eth0")
    rule = f"{iptables} -t nat -I POSTROUTING -s 10.244.0.0/16 -d {outside.address} -j {target}"
    if comes_first:
        node.run(rule)
    daemon, pod = start(), node.attach("pod", STOCK)
    if not comes_first:
        node.run(rule)
    expected = pod.address if target == "ACCEPT" else "192.0.2.21"
    daemon.until(lambda: source_seen(pod, outside) == expected, 5)
    assert source_seen(pod, make_host("other", 101)) == node.address
    daemon.until(lambda: "".join(rules(node, *set(SYSTEMS) - {iptables})) == "")


@pytest.mark.parametrize("iptables", SYSTEMS)
def test_drift_is_repaired_and_the_jump_stays_put(node, start, iptables):
    node.run(f"{iptables} -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE")
    daemon = start()
    node.run(f"{iptables} -t nat -A POSTROUTING -s 172.18.0.0/16 -j MASQUERADE")
    before, saved = rules(node, iptables), node.text(f"{iptables}-save")
    for drift in (
        "-t nat -F FLANNEL-POSTRTG",
        "-t nat -D FLANNEL-POSTRTG 1",
        "-t nat -I FLANNEL-POSTRTG -j RETURN",
        "-t nat -R FLANNEL-POSTRTG 5 -s 10.99.0.0/16 -j MASQUERADE",
        "-R FLANNEL-FWD 1 -s 10.244.0.0/16 -j DROP",
        "-F",
    ):
        node.run(f"{iptables} {drift}")
        daemon.until(lambda: rules(node, iptables) == before, 5)
    first, last = (f"{GOS_RULES[index]}\n" for index in (5, -1))
    reordered = saved.replace(first, "").replace(last, last + first)
    for ruleset in (saved.replace("10.244.1.", "10.244.7."), reordered):
        assert ruleset != saved
        node.run(f"{iptables}-restore", input=ruleset.encode())
        daemon.until(lambda: rules(node, iptables) == before, 5)
    assert daemon.log().count("writing FLANNEL") == 10


@pytest.mark.parametrize("net_conf", [MIXED_NET_CONF, NFTABLES], ids=["iptables", "nftables"])
def test_nft_cannot_spoil_the_rules_for_long(node, start, outside, net_conf):
    daemon, pod = start(net_conf=net_conf), node.attach("pod", STOCK)
    table = "inet pyflannel" if net_conf is NFTABLES else "ip nat"
    saved = node.text("nft list ruleset").replace("10.244.1.0/24", "10.244.7.0/24")
    assert "10.244.7.0/24" in saved
    for drift in (
        f"flush ruleset\n{saved}",
        "flush ruleset",
        f"add table {table} {{ flags dormant; }}",
    ):
        node.run("nft -f -", input=drift.encode())
        daemon.until(lambda: "10.244.7." not in node.text("nft list ruleset"), 5)
        daemon.until(lambda: source_seen(pod, outside) == node.address, 5)
        assert source_seen(outside, pod) == outside.address
    # iptables' table has others' rules too, so it is not ours to wake.
    assert ("dormant" in node.text(f"nft list table {table}")) == (net_conf is not NFTABLES)


def test_each_move_of_the_rules_leaves_one_set_and_no_gap(node, start, outside):
    node.write_previous_lease("10.244.1.0/24")
    node.run("nft -f -", input=EARLIER_TABLE.encode())
    earlier, pod = ours_in_nftables(node), node.attach("pod", STOCK)
    with new_flows(pod, outside) as seen:
        start().stop()
        assert (rules(node), ours_in_nftables(node)) == (GOS_RULES, "")
        start(net_conf=NFTABLES).stop()
        assert (rules(node), ours_in_nftables(node)) == ([], earlier)
        start().stop()
    assert seen == {node.address}
    start(masquerade=False).stop()
    assert (rules(node), source_seen(pod, outside)) == (GOS_RULES[:3], pod.address)
    assert "FLANNEL" not in node.text("iptables -t nat -S")


def test_an_earlier_networks_rules_go(node, start):
    start(subnet="10.50.1.0/24", net_conf=MIXED_NET_CONF | {"Network": "10.50.0.0/16"}).stop()
    start()
    assert rules(node) == GOS_RULES


def test_two_networks_share_the_chains(node, start):
    first = start()
    second = start("--subnet-file=/run/second/subnet.env", subnet="10.50.1.0/24", net_conf=SECOND)
    theirs = [rule.replace("10.244.", "10.50.") for rule in GOS_RULES]
    both = sorted({*GOS_RULES, *theirs})
    assert sorted(rules(node)) == both
    node.run("nft flush ruleset")
    first.until(lambda: sorted(rules(node)) == both, 5)
    first.stop()
    node.run("iptables -t nat -A POSTROUTING -o eth9 -j MASQUERADE")
    with node.entered():
        linux_rules.remove(ip_network("10.244.0.0/16"))
    assert [rule for rule in rules(node) if "eth9" not in rule] == theirs
    second.stop()
    assert [each.log().count("writing FLANNEL") for each in (first, second)] == [4, 4]
    with node.entered():
        linux_rules.remove(ip_network("10.50.0.0/16"))
    assert rules(node) == ["-A POSTROUTING -o eth9 -j MASQUERADE"]
    assert "FLANNEL" not in node.text("iptables-save")
    assert "table ip filter" not in node.text("nft list tables")


@pytest.mark.parametrize("obstacle", ["no program", "no extension", "a native rule"])
def test_nftables_serves_where_iptables_cannot(node, start, outside, tmp_path, obstacle):
    (shims := tmp_path / "shims").mkdir()
    if obstacle == "no program":
        # In this host's own mount namespace.
        (shims / "nft").write_bytes(Path(program("nft")).read_bytes())
        (shims / "nft").chmod(0o755)
        node.run(f"mount --bind {shims} /usr/sbin")
    elif obstacle == "no extension":
        (shims / "iptables").symlink_to(program("iptables"))
        (shims / "iptables-restore").symlink_to(program("false"))
    else:
        node.run("iptables -t nat -A POSTROUTING -o eth9 -j MASQUERADE")
        node.run(["nft", "add rule ip nat POSTROUTING ip saddr { 1.1.1.1, 2.2.2.2 } masquerade"])
    daemon = start(PATH=f"{shims}:{PATH}")
    assert "masquerade" in ours_in_nftables(node)
    assert source_seen(node.attach("pod", STOCK), outside) == node.address
    assert daemon.log().count("writing the nftables") == 1


@pytest.mark.parametrize("network", ["10.244.0.0/16", "fd00:10:244::/56"])
@pytest.mark.parametrize("is_random", [True, False])
@pytest.mark.parametrize("edit", ["s/return/drop/", "s/priority srcnat/priority 7/"])
def test_doctors_check_reads_the_rules_in_nftables(node, network, is_random, edit):
    network = ip_network(network)
    subnet, other, *_ = network.subnets(8)
    name, *_ = nat.node_chain_names(network)

    def masquerades(subnet):
        with node.entered():
            return linux_rules.masquerades(network, subnet)

    assert not masquerades(subnet)
    with node.entered():
        nat.NODE_TABLE.write({name: nat.masquerading(network, subnet, is_random)})
    assert (masquerades(subnet), masquerades(other)) == (True, False)
    node.run(["sh", "-ec", f"(echo flush ruleset; nft list ruleset | sed '{edit}') | nft -f -"])
    assert not masquerades(subnet)
