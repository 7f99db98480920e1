"""A healthy cluster of two nodes is broken in one way at a time, in a seeded order.

Each time, real connections decide whether anything is lost. If so, `doctor` must fail, and its
first finding must name the cause. If not, `doctor` must not fail.
"""

import fcntl
import json
import os
import random
import re
import signal
import socket
import string
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import pytest

from tests.support import calls
from tests.support.doctor import Report
from tests.support.hosts import LAN_ADDRESS, Host, run
from tests.support.tools import GO_PLUGINS, OUR_BIN, PATH, eventually, lacking

SEED = int(os.environ.get("PYFLANNEL_SEED", "1"))
PORT = 443
WRONG_MAC = "02:00:00:00:00:77"


class Break(NamedTuple):
    """Shell commands. `$IN` runs a command in the chosen pod, whose veth and address are `$VETH`
    and `$POD`. `$NET` and `$FAR` start this node's subnet and its peer's."""

    do: str
    undo: str
    code: str = ""  # Of the first finding. Empty if no harm is done.
    says: str = ""


def rule(table, text, says, code="firewall", program="iptables"):
    return Break(*(f"{program} -t {table} {verb} {text}" for verb in ("-I", "-D")), code, says)


def chain(family, hook, body, says, code="firewall"):
    text = f"table {family} wall {{ chain c {{ type filter hook {hook} priority 0; {body}; }}; }}"
    return Break(f'nft "{text}"', f"nft delete table {family} wall", code, says)


def ip(kind, text, code="", says=""):
    return Break(f"ip {kind} add {text}", f"ip {kind} del {text}", code, says)


def setting(name, value, usual, code="", says=""):
    return Break(f"sysctl -w {name}={value}", f"sysctl -w {name}={usual}", code, says)


POD_ROUTES = "$IN ip route add default via $NET.1; $IN ip route add 10.244.0.0/16 via $NET.1"
REJOIN = "for v in $VETHS; do ip link set $v master cni0; done"
NEW_BRIDGE = "ip link del cni0; ip link add cni0 address $GATEWAY_MAC mtu 1450 up type bridge"
GATEWAY = "ip addr add $NET.1/24 dev cni0"
TO_PEER = "ip route replace $FAR.0/24 via $FAR.0 dev flannel.4096 onlink proto 102"
NEIGHBOUR = "ip neigh replace $FAR.0 dev flannel.4096 lladdr"
FDB = "bridge fdb replace $PEER_MAC dev flannel.4096 self permanent dst"
BREAKS = {
    # The pod.
    "pod's link down": Break(
        "$IN ip link set eth0 down",
        f"$IN ip link set eth0 up; {POD_ROUTES}",
        "veth",
        "down inside $WHO",
    ),
    "pod's address gone": Break(
        "$IN ip -4 addr flush dev eth0",
        f"$IN ip addr add $POD/24 dev eth0; {POD_ROUTES}",
        "pod",
        "lost its address inside $WHO",
    ),
    "pod's default route gone": Break(
        "$IN ip route del default",
        "$IN ip route add default via $NET.1",
        "pod",
        "outside inside $WHO",
    ),
    "pod has a wrong gateway MAC": Break(
        f"$IN ip neigh replace $NET.1 lladdr {WRONG_MAC} dev eth0",
        "$IN ip neigh del $NET.1 dev eth0",
        "pod",
        f"inside $WHO has the MAC {WRONG_MAC}",
    ),
    "node has a wrong pod MAC": Break(
        f"ip neigh replace $POD lladdr {WRONG_MAC} dev cni0",
        "ip neigh del $POD dev cni0",
        "pod",
        f"gives $WHO the MAC {WRONG_MAC}",
    ),
    "pod drops what comes in": Break(
        "$IN iptables -P INPUT DROP",
        "$IN iptables -P INPUT ACCEPT",
        "packet",
        "inside $WHO, iptables-nft INPUT",
    ),
    # The veth.
    "veth detached": Break(
        "ip link set $VETH nomaster", REJOIN, "veth", "$WHO is detached from cni0"
    ),
    "veth down": Break("ip link set $VETH down", "ip link set $VETH up", "veth", "$WHO is down"),
    "veth's MTU": Break(
        "ip link set $VETH mtu 1280", "ip link set $VETH mtu 1450", "veth", "MTU 1280"
    ),
    "port disabled": Break(
        "bridge link set dev $VETH state 0",
        "bridge link set dev $VETH state 3",
        "veth",
        "$WHO is disabled",
    ),
    "ports isolated": Break(
        *(f"for v in $VETHS; do bridge link set dev $v isolated {x}; done" for x in ("on", "off")),
        "packet",
        "is an isolated bridge port",
    ),
    # The bridge.
    "bridge down": Break("ip link set cni0 down", "ip link set cni0 up", "bridge", "cni0 is down"),
    "bridge's address gone": Break("ip -4 addr flush dev cni0", GATEWAY, "bridge", "$WHO"),
    "bridge deleted": Break(
        "ip link del cni0",
        f"ip link add cni0 type bridge; {NEW_BRIDGE}; {GATEWAY}; {REJOIN}",
        "bridge",
        "cni0 is missing",
    ),
    "bridge made again": Break(f"{NEW_BRIDGE}; {GATEWAY}", REJOIN, "veth", "detached from cni0"),
    "bridge without ARP": Break(
        "ip link set cni0 arp off; $IN ip neigh flush all",
        "ip link set cni0 arp on",
        "packet",
        "cni0 has ARP turned off",
    ),
    "docker0 has the range": Break(
        "ip link add docker0 up type bridge; ip addr add $NET.1/25 dev docker0",
        "ip link del docker0",
        "subnet-clash",
        "docker0 has $NET.1/25",
    ),
    "docker0 has the whole network": Break(
        "ip link add docker0 up type bridge; ip addr add $POD/16 dev docker0",
        "ip link del docker0",
        "subnet-clash",
        "docker0 has $POD/16",
    ),
    # Routes.
    "no forwarding": setting("net.ipv4.ip_forward", 0, 1, "forwarding", "ip_forward is 0"),
    "no forwarding from the tunnel": setting(
        "net/ipv4/conf/flannel.4096/forwarding", 0, 1, "forwarding", "flannel.4096/forwarding"
    ),
    "route to the peer gone": Break("ip route del $FAR.0/24", TO_PEER, "peer-entries", "$FAR.0/24"),
    "route to the pods gone": Break(
        "ip route del $NET.0/24",
        "ip route add $NET.0/24 dev cni0 proto kernel src $NET.1",
        "route",
        "are sent to eth0",
    ),
    "blackhole in the peer's subnet": ip(
        "route", "blackhole $FAR.0/25", "route", "blackhole $FAR.0/25"
    ),
    "one pod unreachable": ip("route", "unreachable $POD/32", "route", "unreachable $POD/32"),
    "a VPN's table comes first": Break(
        f"ip r add default via {LAN_ADDRESS} table 52; ip rule add to $FAR.0/24 lookup 52 pref 9",
        "ip rule del pref 9; ip route flush table 52",
        "route",
        "in table 52 (rule `9: from all to $FAR.0/24 lookup 52`)",
    ),
    "a rule prohibits a pod": ip(
        "rule", "from $POD prohibit pref 9", "route", "from $POD/32 prohibit"
    ),
    "the peer's host is unroutable": ip("route", "prohibit $PEER/32", "route", "prohibit $PEER/32"),
    "a peer's pod's address is local": ip("addr", "$FAR.2/32 dev lo", "route", "local $FAR.2/32"),
    # The firewall.
    "FORWARD rejects": rule("filter", "FORWARD -s 10.244.0.0/16 -j REJECT", "-j REJECT"),
    "FORWARD drops one pod": rule("filter", "FORWARD -d $POD -j DROP", "-d $POD/32 -j DROP"),
    "FORWARD drops only TCP": rule("filter", "FORWARD -p tcp -j DROP", "-p tcp -j DROP"),
    "FORWARD drops answers": rule("filter", "FORWARD -i eth0 -j DROP", "pods send to the outside"),
    "legacy FORWARD drops": rule(
        "filter", "FORWARD -j DROP", "iptables-legacy FORWARD", program="iptables-legacy"
    ),
    "raw drops": rule("raw", "PREROUTING -i cni0 -j DROP", "raw PREROUTING"),
    "mangle drops": rule("mangle", "POSTROUTING -o flannel.4096 -j DROP", "mangle POSTROUTING"),
    "OUTPUT drops the tunnel": rule(
        "filter", "OUTPUT -p udp --dport 4789 -j DROP", "(UDP 4789) going out"
    ),
    "INPUT drops by default": chain(
        "inet",
        "input",
        "policy drop; ct state established accept; udp dport 4789 accept; ip protocol icmp accept",
        "drops what pods send to their own node: no rule accepts it",
    ),
    "input drops the tunnel": chain("inet", "input", "udp dport 4789 drop", "(UDP 4789) coming in"),
    "the bridge family drops": chain("bridge", "forward", "policy drop", "nftables bridge wall c"),
    "a rule that cannot be followed": chain(
        "inet", "forward", "meta length gt 20 oifname flannel.4096 drop", "inet wall c", "packet"
    ),
    # NAT.
    "no masquerade": Break(
        "iptables-save -t nat > /run/nat; iptables -t nat -F",
        "iptables-restore < /run/nat",
        "masquerade",
        "gone or wrong",
    ),
    "masquerade skipped": rule(
        "nat", "POSTROUTING -o eth0 -j ACCEPT", "the pod's own address", "packet"
    ),
    "SNAT to a stranger": rule(
        "nat",
        "POSTROUTING -s $NET.0/24 -o eth0 -j SNAT --to 192.0.2.99",
        "(192.0.2.99 > ",
        "packet",
    ),
    "DNAT of the peer's pods": rule(
        "nat", "PREROUTING -d $FAR.0/24 -j DNAT --to 192.0.2.99", "a NAT rule has changed", "packet"
    ),
    # The tunnel.
    "VTEP's MAC": Break(
        f"ip link set flannel.4096 address {WRONG_MAC}",
        f"ip link set flannel.4096 address $OWN_MAC; {NEIGHBOUR} $PEER_MAC",
        "device",
        WRONG_MAC,
    ),
    "wrong neighbour": Break(
        f"{NEIGHBOUR} {WRONG_MAC}", f"{NEIGHBOUR} $PEER_MAC", "peer-entries", "$FAR.0/24"
    ),
    "wrong FDB entry": Break(f"{FDB} 192.0.2.99", f"{FDB} $PEER", "peer-entries", "$FAR.0/24"),
    "tc drops on the VTEP": Break(
        "tc qdisc add dev flannel.4096 root pfifo limit 0",
        "tc qdisc del dev flannel.4096 root",
        "packet",
        "flannel.4096 has the tc qdisc pfifo",
    ),
    "IPsec blocks the peer": Break(
        "ip xfrm policy add dst $FAR.0/24 dir out action block",
        "ip xfrm policy flush",
        "packet",
        "IPsec",
    ),
    "the peer's host has a wrong MAC": Break(
        f"ip neigh replace $PEER lladdr {WRONG_MAC} dev eth0",
        "ip neigh del $PEER dev eth0",
        "packet",
        WRONG_MAC,
    ),
    # These do no harm.
    "strict reverse paths": setting("net.ipv4.conf.all.rp_filter", 1, 0),
    "the node ignores pings": setting("net.ipv4.icmp_echo_ignore_all", 1, 0),
    "pings are filtered": rule("filter", "FORWARD -p icmp -j DROP", "", ""),
    "a wider blackhole": ip("route", "blackhole 10.0.0.0/8"),
    "another range is dropped": rule("filter", "FORWARD -s 172.17.0.0/16 -j DROP", "", ""),
}
ORDER = random.Random(SEED).sample(sorted(BREAKS), len(BREAKS))
SERVER = """
import io, json, sys
from contextlib import redirect_stdout
from flannel.cli import pyflannel
from flannel.tools.doctor.hops import packets
packets._SECONDS = 0.3
for line in sys.stdin:
    with redirect_stdout(io.StringIO()) as output:
        code = pyflannel.main(line.split())
    print(json.dumps([code, output.getvalue()]), flush=True)
"""


class Node:
    """A host with two pods, and a doctor that stays loaded between its visits."""

    def __init__(self, number, directory, cleanup):
        self.host = host = Host(f"n{number}", f"192.0.2.{10 + number}", directory / f"n{number}")
        cleanup.enter_context(host.cleanup)
        self.net = f"10.244.{number}"
        host.run("sysctl -w net.bridge.bridge-nf-call-iptables=1 net.ipv4.icmp_ratelimit=0")
        self.daemon = host.flanneld(f"--nodes-file={directory}/nodes.yaml", "--ip-masq").ready()
        self.pods = [host.pod(name) for name in ("web", "db")]
        for pod in self.pods:
            result = host.cnitool("add", calls.stock_conflist("1.0.0"), pod).ok()
            pod.address = result["ips"][0]["address"].partition("/")[0]
            (pod.veth,) = (e["name"] for e in result["interfaces"] if e["name"].startswith("veth"))
        self.macs = {name: link.get("address") for name, link in host.links().items()}
        self._bin = directory / "bin"
        self._doctor = cleanup.enter_context(
            subprocess.Popen(
                [*host.prefix, OUR_BIN / "python", "-c", SERVER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"PATH": PATH},
                text=True,
            )
        )

    def doctor(self, flags=""):
        where = f"--conf-dir={self.host.directory}/net.d --bin-dir={self._bin}"
        print(f"doctor --json {where} {flags}", file=self._doctor.stdin, flush=True)
        return Report(*json.loads(self._doctor.stdout.readline()))


class Cluster:
    def __init__(self, directory, cleanup):
        listed = [
            {"name": f"n{n}", "publicIP": f"192.0.2.{10 + n}", "podCIDR": f"10.244.{n}.0/24"}
            for n in (1, 2)
        ]
        (directory / "nodes.yaml").write_text(json.dumps({"nodes": listed}))
        (directory / "bin").mkdir()
        for plugin in (OUR_BIN / "flannel", GO_PLUGINS / "portmap", GO_PLUGINS / "loopback"):
            (directory / "bin" / plugin.name).symlink_to(plugin)
        self.nodes = [Node(number, directory, cleanup) for number in (1, 2)]
        self._servers = {LAN_ADDRESS: cleanup.enter_context(socket.socket(type=socket.SOCK_STREAM))}
        for node in self.nodes:
            for each in (node.host, *node.pods):
                self._servers[each.address] = cleanup.enter_context(each.socket(socket.SOCK_STREAM))
        for address, server in self._servers.items():
            server.bind((address, PORT))
            server.listen(4096)
        eventually(lambda: not self.losses())
        for node in self.nodes:  # Or the daemon would repair a fault before the doctor came.
            node.daemon.process.send_signal(signal.SIGSTOP)

    def losses(self):
        """The connections that fail, from each pod to every other, its node and the outside."""
        pods = [pod for node in self.nodes for pod in node.pods]
        wanted = [
            (pod, address)
            for node in self.nodes
            for pod in node.pods
            for address in (*(p.address for p in pods if p != pod), node.host.address, LAN_ADDRESS)
        ]
        with ThreadPoolExecutor(len(wanted)) as pool:
            outcomes = pool.map(delivers, *zip(*wanted, strict=True))
            return [(p.address, to) for (p, to), ok in zip(wanted, outcomes, strict=True) if not ok]


def delivers(pod, address):
    """Whether a connection opens, and a full-sized segment on it is acknowledged."""
    with suppress(OSError), pod.socket(socket.SOCK_STREAM) as client:
        client.settimeout(0.15)
        client.connect((address, PORT))
        client.sendall(bytes(1390))
        for _ in range(30):
            if not any(fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4))):
                return True
            time.sleep(0.01)
    return False


@pytest.fixture(scope="module")
def cluster(lan, tmp_path_factory):
    if not os.path.exists("/proc/sys/net/bridge"):
        lacking("br_netfilter")
    with ExitStack() as cleanup:
        yield Cluster(tmp_path_factory.mktemp("breakage"), cleanup)


def test_the_healthy_cluster_passes_on_what_was_seen(cluster):
    report = cluster.nodes[0].doctor("--probe")
    assert report.exit_code == 0
    assert {"bridge", "veth", "pod", "route", "firewall", "packet"} <= set(report.codes("ok"))
    for goal in ("this node", "the next pod", "n2 (10.244.2.0)", f"the router {LAN_ADDRESS}"):
        assert f"to {goal} was answered" in report.said("ok", "packet")


@pytest.mark.parametrize("name", ORDER)
def test_a_break_is_harmless_or_is_named_first(cluster, name):
    choose, fault = random.Random(f"{SEED} {name}"), BREAKS[name]
    node, peer = choose.sample(cluster.nodes, 2)
    pod = choose.choice(node.pods)
    env = {
        "IN": f"nsenter --net={pod.netns}",
        "POD": pod.address,
        "WHO": f"({pod.address})",
        "VETH": pod.veth,
        "VETHS": " ".join(each.veth for each in node.pods),
        "NET": node.net,
        "FAR": peer.net,
        "PEER": peer.host.address,
        "GATEWAY_MAC": node.macs["cni0"],
        "OWN_MAC": node.macs["flannel.4096"],
        "PEER_MAC": peer.macs["flannel.4096"],
    }
    node.host.run(["sh", "-ec", fault.do], env=env)
    try:
        if fault.code:
            assert cluster.losses(), "this break does no harm"
        else:
            eventually(lambda: not cluster.losses(), 10)
        report = node.doctor()
    finally:
        node.host.run(["sh", "-ec", fault.undo], env=env)
        for each in (node.host, *node.pods):
            each.run("ip neigh flush all")
        eventually(lambda: not cluster.losses(), 10)
    first = report.findings[0]
    assert report.exit_code == bool(fault.code), first
    if fault.code:
        says = string.Template(fault.says).substitute(env)
        assert (first["code"], says in re.sub(r"cnitool-\w+ ", "", first["cause"])) == (
            fault.code,
            True,
        ), first


def test_the_probe_says_how_far_its_packet_got(cluster):
    node, peer = cluster.nodes
    with ExitStack() as undo:
        peer.host.run("iptables -I INPUT -p udp -j REJECT")
        undo.callback(peer.host.run, "iptables -D INPUT -p udp -j REJECT")
        assert "no answer came back" in node.doctor().said("warn", "packet")
        said = node.doctor("--probe").only_failure("probe-blocked")
    assert "last seen leaving by eth0 (192.0.2.11 > 192.0.2.12)" in said
    assert "192.0.2.12 sent the ICMP error type 3, code 3" in said
    with ExitStack() as undo:
        node.host.run("iptables -I INPUT -i flannel.4096 -j DROP")
        undo.callback(node.host.run, "iptables -D INPUT -i flannel.4096 -j DROP")
        said = node.doctor("--probe").only_failure("probe-local")
    assert ("the answer was last seen arriving on flannel.4096" in said, "UDP" in said) == (
        True,
        False,
    )
    with ExitStack() as undo:
        run("ip link set n2 down")
        undo.callback(run, "ip link set n2 up")
        node.host.run("ip neigh flush dev eth0")
        said = node.doctor("--probe").only_failure("probe-unreachable")
    assert ("192.0.2.12 does not answer ARP" in said, "open UDP" in said) == (True, False)


def test_a_router_that_does_not_exist_is_named(cluster):
    node = cluster.nodes[0]
    node.host.run("ip route replace default via 192.0.2.99")
    try:
        said = node.doctor().only_failure("packet")
    finally:
        node.host.run(f"ip route replace default via {LAN_ADDRESS}")
    assert "192.0.2.99 does not answer ARP" in said


def test_a_pod_whose_veth_was_deleted_is_named(cluster):
    node, conflist = cluster.nodes[0], calls.stock_conflist("1.0.0")
    pod = node.host.pod("cut-off")
    node.host.cnitool("add", conflist, pod).ok()
    pod.run("ip link del eth0")
    try:
        assert "(10.244.1.4) is gone" in node.doctor().only_failure("veth")
    finally:
        node.host.cnitool("del", conflist, pod).ok()


def test_a_gateway_inside_the_pods_subnet_is_named(cluster):
    node = cluster.nodes[0]
    route = "default via 10.244.1.254 dev eth0 onlink table 7"
    node.host.run(f"ip route add {route}")
    try:
        said = node.doctor().only_failure("subnet-clash")
    finally:
        node.host.run(f"ip route del {route}")
    assert "10.244.1.0/24 holds this host's gateway 10.244.1.254, on eth0" in said
