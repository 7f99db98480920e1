"""Who may send into the tunnel, tried with real VXLAN packets."""

import json
import re
import socket
import struct
from contextlib import ExitStack, suppress

import pytest

from tests.support.calls import stock_conflist
from tests.support.doctor import Report
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF
from tests.support.kubernetes import PREFIX, annotations
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually

TABLE = "inet pyflannel-tunnel-flannel.4096"
FORGED = "10.244.9.9"


def udp_packet(source, destination, payload):
    """With no UDP checksum, which IPv4 allows."""
    udp = struct.pack("!4H", 4000, destination[1], 8 + len(payload), 0) + payload
    ends = socket.inet_aton(source) + socket.inet_aton(destination[0])
    header = struct.pack("!BxH4xBB", 0x45, 20 + len(udp), 64, socket.IPPROTO_UDP)
    checksum = 0xFFFF - sum(struct.unpack("!9H", header + ends)) % 0xFFFF
    return header + struct.pack("!H", checksum) + ends + udp


class Target:
    """A pod that listens, on a node whose tunnel others try to enter."""

    def __init__(self, host, stack):
        self.host, self.pod = host, host.pod("target")
        self.pod.address = host.cnitool("add", stock_conflist(), self.pod).address()
        host.run("sysctl -w net.ipv4.conf.all.rp_filter=0 net/ipv4/conf/flannel.4096/rp_filter=0")
        self._listener = stack.enter_context(self.pod.socket(socket.SOCK_DGRAM))
        self._listener.bind((self.pod.address, 0))
        self._listener.settimeout(0.3)

    def vxlan(self, vni=4096):
        mac = bytes.fromhex(self.host.links()["flannel.4096"]["address"].replace(":", ""))
        inner = udp_packet(FORGED, self._listener.getsockname(), b"hello")
        return struct.pack("!B3xI", 8, vni << 8) + mac + b"\2\0\0\0\0\x99\x08\0" + inner

    def hears(self, sender, *, source=None, at=None):
        """Whether the pod gets a packet that `sender` wraps in VXLAN."""
        where = (at or self.host.address, 4789)
        with sender.socket(socket.SOCK_DGRAM) as out:
            out.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            out.bind((source or "", 0))
            out.sendto(self.vxlan(), where)
        with suppress(TimeoutError):
            return self._listener.recvfrom(16) == (b"hello", (FORGED, 4000))
        return False


@pytest.fixture
def start(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24", cidrs=["10.244.1.0/24", "fd00:10:244:1::/64"])

    def start(*flags, host=node, **keys):
        store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq")
        return host.flanneld(*store, *flags, net_conf=MIXED_NET_CONF | keys)

    return start


@pytest.fixture
def daemon(start):
    return start(TunnelSources=["192.0.2.200/30"]).ready()


@pytest.fixture
def target(daemon, node):
    with ExitStack() as stack:
        yield Target(node, stack)


@pytest.fixture
def stranger(make_host):
    return make_host("stranger", 100)


def dropped(node, table=TABLE):
    return int(re.search(r"counter packets (\d+)", node.text(f"nft list chain {table} refuse"))[1])


def list_addresses(cluster, name, *addresses):
    listed = [{"type": "InternalIP", "address": each} for each in addresses]
    status = {"status": {"addresses": [*listed, {"type": "Hostname", "address": name}]}}
    headers = {"Content-Type": "application/merge-patch+json"}
    cluster.request("PATCH", f"/api/v1/nodes/{name}/status", status, headers=headers)


def test_a_stranger_is_dropped_counted_logged_and_named(daemon, node, target, stranger):
    assert not any(target.hears(stranger) for _ in range(3))
    assert dropped(node) == 3
    daemon.says(f"dropped VXLAN packets from {stranger.address}; ")
    done = node.run([OUR_BIN / "pyflannel", "doctor", "--json"], check=False)
    said = Report(done.returncode, done.stdout).said("warn", "tunnel-senders")
    assert re.search(f"from {stranger.address}, .*TunnelSources", said)
    assert daemon.log().count("dropped VXLAN") == 1


def test_a_flood_of_senders_makes_one_short_line(daemon, node, target, stranger):
    node.run("sysctl -w net.ipv4.conf.eth0.rp_filter=0")
    packet = target.vxlan()
    for number in range(600):
        with stranger.socket(socket.SOCK_DGRAM) as out:
            out.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            out.bind((f"198.18.{number // 200}.{1 + number % 200}", 0))
            out.sendto(packet, (node.address, 4789))
    assert not target.hears(stranger)  # Also now that the list of senders is full.
    (line,) = re.findall("dropped VXLAN.*", daemon.says("dropped VXLAN").log())
    assert 1 <= line.count("198.18.") <= 10


def test_a_lease_a_nodes_addresses_and_tunnel_sources_admit(cluster, daemon, target, stranger):
    assert target.hears(stranger, source="192.0.2.201")
    # As behind NAT: it publishes one address, and nodes on its own LAN see another.
    cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
    daemon.until(lambda: target.hears(stranger, source="192.0.2.12"))
    assert not target.hears(stranger)
    list_addresses(cluster, "n2", stranger.address, "2001:db8::100")
    daemon.until(lambda: target.hears(stranger))
    cluster.annotate("n2", "public-ip", None)  # Its last good lease still counts.
    daemon.says("n2 keeps its last good entries")
    assert target.hears(stranger, source="192.0.2.12")
    cluster.delete_node("n2")
    daemon.until(lambda: not target.hears(stranger))
    assert not target.hears(stranger, source="192.0.2.12")


def test_another_vni_on_the_port_is_not_ours(node, target, stranger):
    for host, other in ((node, stranger), (stranger, node)):
        host.run(f"ip link add own up type vxlan id 7 dstport 4789 remote {other.address}")
        host.run(f"ip addr add 172.31.0.{host.address.rpartition('.')[2]}/24 dev own")
    assert stranger.pings("172.31.0.11")
    assert dropped(node) == 0


@pytest.mark.parametrize("bridge", ["cni0", "br-pods"])
def test_a_pod_cannot_send_into_any_nodes_tunnel(cluster, make_host, start, target, bridge):
    other, conflist = make_host("n2", 12), stock_conflist()
    conflist["plugins"][0]["delegate"]["bridge"] = bridge
    cluster.add_node("n2", "10.244.2.0/24")
    daemon, pod = start(host=other).ready(), other.pod("sender")
    other.cnitool("add", conflist, pod).ok()
    other.run(f"sysctl -w net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.{bridge}.rp_filter=0")
    daemon.until(lambda: target.hears(other) and bridge in other.text(f"nft list table {TABLE}"))
    assert pod.pings(target.pod.address)
    target.host.run("ip addr add 192.0.2.50/32 dev eth0")
    assert not target.hears(pod, at="192.0.2.50")
    for at in (target.host.address, "10.244.1.1", "10.244.1.0"):
        for source in (None, "192.0.2.201"):
            assert not target.hears(pod, at=at, source=source), (at, source)
    assert not target.hears(target.pod, source=other.address, at="10.244.1.1")
    assert (dropped(other), dropped(target.host)) == (2, 6)


def test_nor_can_a_pod_of_a_second_network(cluster, make_host, start, target):
    other = make_host("n2", 12)
    cluster.add_node("n2", "10.244.2.0/24")
    start(host=other, TunnelSources=["192.0.2.200/30"]).ready().until(lambda: target.hears(other))
    second = {"cniVersion": "1.0.0", "name": "two", "type": "bridge", "bridge": "br2"}
    second |= {"isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": "10.245.1.0/24"}}
    pod = other.pod("sender")
    other.plugin("ADD", second, pod, GO_PLUGINS).ok()
    other.run("iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE")
    other.run("sysctl -w net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.br2.rp_filter=0")
    assert pod.pings(target.host.address)
    assert not target.hears(pod)
    assert not target.hears(pod, source="192.0.2.201")
    assert dropped(other) == 2


def test_a_node_may_route_between_other_nodes(cluster, make_host, start, target):
    router = make_host("n2", 12)
    far = router.pod("far")
    router.run("ip link add lan2 up type veth peer eth0 netns far")
    router.run("ip addr add 198.51.100.1/24 dev lan2")
    router.run("sysctl -w net.ipv4.ip_forward=1")
    far.run("ip link set eth0 up")
    far.run("ip addr add 198.51.100.3/24 dev eth0")
    far.run("ip route add default via 198.51.100.1")
    target.host.run(f"ip route add 198.51.100.0/24 via {router.address}")
    cluster.add_node("n2", "10.244.2.0/24")
    cluster.add_peer("n3", "10.244.3.0/24", "198.51.100.3", "02:00:00:00:00:03")
    daemon = start(host=router).ready().says("only from nodes")
    daemon.until(lambda: target.hears(far))


def test_the_filter_is_repaired(daemon, node, target, stranger):
    for drift in (
        "flush ruleset",
        f"add element {TABLE} nodes {{ {stranger.address} }}",
        f"insert rule {TABLE} arriving accept",
        f"add table {TABLE} {{ flags dormant; }}",
    ):
        written = daemon.log().count("only from nodes")
        node.run(["nft", drift])
        daemon.until(lambda: daemon.log().count("only from nodes") > written, 10)  # noqa: B023
        assert not target.hears(stranger), drift


def test_it_outlasts_a_restart_without_the_store_and_ends_with_the_daemon(
    cluster, daemon, node, target, stranger, tmp_path
):
    cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
    daemon.until(lambda: target.hears(stranger, source="192.0.2.12"))
    daemon.stop()

    def seconds_left():
        listed = json.loads(node.text(f"nft --json list set {TABLE} port"))["nftables"][-1]
        return sum(each["elem"]["expires"] for each in listed["set"].get("elem", []))

    eventually(lambda: seconds_left() < 12)
    closed_port = ("--kube-api-url=https://127.0.0.1:1", f"--kubeconfig-file={cluster.kubeconfig}")
    daemon = node.flanneld("--kube-subnet-mgr", *closed_port)
    daemon.until(lambda: seconds_left() > 12)
    assert (target.hears(stranger, source="192.0.2.12"), target.hears(stranger)) == (True, False)
    # As in a swap to Go's daemon, whose new peers we never hear of.
    daemon.process.kill()
    eventually(lambda: target.hears(stranger), 20)


def test_an_ipv6_tunnel_is_filtered_too(cluster, node, start, stranger):
    for host in (node, stranger):
        host.add_ipv6()
    daemon, table = start(**DUAL_STACK).ready(), TABLE.replace("flannel.", "flannel-v6.")

    def arrives():
        before = node.ip("-s link show flannel-v6.4096")[0]["stats64"]["rx"]["packets"]
        with stranger.socket(socket.SOCK_DGRAM, socket.AF_INET6) as out:
            frame = b"\xff" * 6 + b"\2\0\0\0\0\x99\x88\xb5" + bytes(46)
            out.sendto(struct.pack("!B3xI", 8, 4096 << 8) + frame, ("2001:db8::11", 4789))
        return node.ip("-s link show flannel-v6.4096")[0]["stats64"]["rx"]["packets"] > before

    daemon.until(lambda: not arrives() and dropped(node, table))
    lease = annotations("192.0.2.12", "02:00:00:00:00:02") | {
        f"{PREFIX}public-ipv6": "2001:db8::100",
        f"{PREFIX}backend-v6-data": '{"VNI":4096,"VtepMAC":"02:00:00:00:06:02"}',
    }
    cluster.add_node("n2", "10.244.2.0/24", lease, ["10.244.2.0/24", "fd00:10:244:2::/64"])
    daemon.until(arrives)


def test_a_node_sends_from_its_public_ip_if_it_has_it(cluster, make_host, start, target):
    other = make_host("n2", 12)
    other.run("ip addr add 192.0.2.112/32 dev lo")
    cluster.add_node("n2", "10.244.2.0/24")
    daemon = start("--iface=eth0", "--public-ip=192.0.2.112", host=other).ready()
    daemon.until(lambda: other.pings(target.pod.address))
