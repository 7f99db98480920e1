"""flanneld on a real kube-apiserver, with upstream's RBAC."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import SUBNET_ENV, stock_conflist
from tests.support.hosts import LAN_ADDRESS, entries, source_seen
from tests.support.kubernetes import PREFIX, URL, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
OTHER = ("10.244.3.0/24", "192.0.2.13", "02:00:00:00:00:03")
BROKEN_EXEC = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "true"}
# Counts packets to UDP 4789 whose VXLAN header, after the 8 bytes of UDP's, holds VNI 4096.
WIRE_TAP = b"""table ip tap { chain arrivals {
    type filter hook prerouting priority -300;
    iifname eth0 udp dport 4789 @th,96,24 4096 meta length 1500 counter
}; }"""


@pytest.fixture
def start(cluster):
    def start(host, *flags, **options):
        kubeconfig = f"--kubeconfig-file={cluster.kubeconfig}"
        return host.flanneld("--kube-subnet-mgr", kubeconfig, *flags, **options)

    return start


@pytest.fixture
def daemon(cluster, node, start):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("n2", *PEER)
    return start(node, "--ip-masq").ready()


def mac_of(host):
    return host.links()["flannel.4096"]["address"]


def test_three_nodes(cluster, make_host, start):
    hosts, pods, daemons, leases = [], [], [], []

    def join(number):
        host = make_host(f"n{number}", 10 + number)
        cluster.add_node(host.name, f"10.244.{number}.0/24")
        daemons.append(start(host, "--iface=eth0", "--ip-masq").ready())
        hosts.append(host)
        leases.append((f"10.244.{number}.0/24", host.address, mac_of(host)))
        for name in "ab":
            pods.append(host.pod(name))
            pods[-1].address = host.cnitool("add", stock_conflist(), pods[-1]).address()

    def all_agree():
        wanted = (entries(*leases[:n], *leases[n + 1 :]) for n in range(len(hosts)))
        return [host.peers() for host in hosts] == list(wanted)

    for number in (1, 2, 3):
        join(number)
        daemons[0].until(all_agree)
    hosts[0].run("nft -f -", input=WIRE_TAP)
    for client, server in itertools.permutations(pods, 2):
        assert client.pings(server.address, 1450), (client.address, server.address)
    # Each of n1's two pods got a request and a reply from each of the four remote pods.
    assert "counter packets 16 " in hosts[0].text("nft list table ip tap")
    assert not pods[0].pings(pods[2].address, 1451)
    assert source_seen(pods[0], pods[2]) == pods[0].address
    assert source_seen(pods[0], make_host("outside", 100)) == hosts[0].address
    assert hosts[0].pings(pods[4].address)

    cluster.delete_node(hosts.pop().name)
    leases.pop()
    daemons[0].until(all_agree)
    assert pods[0].pings(pods[2].address)
    assert not pods[0].pings(pods[4].address)


def test_it_publishes_what_upstream_does(daemon, cluster, node):
    assert cluster.published("n1") == annotations(node.address, mac_of(node))
    (condition,) = cluster.node("n1")["status"]["conditions"]
    said = [condition[key] for key in ("type", "status", "reason")]
    assert said == ["NetworkUnavailable", "False", "FlannelIsUp"]
    assert node.subnet_file.read_text() == SUBNET_ENV
    link = node.links()["flannel.4096"]
    wanted = {"id": 4096, "port": 4789, "local": node.address, "link": "eth0", "learning": False}
    assert link["linkinfo"]["info_data"].items() >= wanted.items()
    assert (link["mtu"], node.addresses("flannel.4096")) == (1450, {"10.244.1.0/32"})


def test_linux_defaults_and_a_public_ip_behind_nat(cluster, node, start):
    cluster.add_node("n1", "10.244.1.0/24")
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
    flags = ["--public-ip=203.0.113.1", "--subnet-file=/run/elsewhere/env", "--ip-masq=false"]
    start(node, *flags, net_conf=net_conf).ready()
    vtep = node.links()["flannel.1"]["linkinfo"]["info_data"]
    assert (vtep["id"], vtep["port"], vtep["local"]) == (1, 8472, node.address)
    assert cluster.published("n1")[f"{PREFIX}public-ip"] == "203.0.113.1"
    assert "IPMASQ=false" in (node.directory / "run/elsewhere/env").read_text()
    assert "masquerade" not in node.rules()


def test_a_restart_adopts_everything_and_prunes_who_left(daemon, cluster, node, start):
    cluster.add_peer("n3", *OTHER)
    daemon.until(lambda: node.peers() == entries(PEER, OTHER))
    node.run(f"ip route add 10.9.0.0/16 via {LAN_ADDRESS}")

    def state():
        return node.links()["flannel.4096"], node.subnet_file.stat().st_ino, cluster.node("n1")

    before = state()
    assert daemon.stop() == 0
    assert node.peers() == entries(PEER, OTHER)
    cluster.delete_node("n3")
    assert "writes made: 3" in start(node, "--ip-masq").ready().log()
    assert (state(), node.peers()) == (before, entries(PEER))
    assert "10.9.0.0/16" in node.routes()


def test_after_a_reboot_the_vtep_has_its_published_mac(daemon, node, start):
    before = mac_of(node)
    daemon.stop()
    node.run("ip link del flannel.4096")
    start(node).ready()
    assert (mac_of(node), node.peers()) == (before, entries(PEER))
    assert "masquerade" not in node.rules()


def test_its_own_annotations_are_put_back(daemon, cluster, node):
    right = cluster.published("n1")
    cluster.annotate("n1", "backend-data", '{"VNI":4096,"VtepMAC":"02:00:00:00:00:01"}')
    daemon.until(lambda: cluster.published("n1") == right)


def test_two_hosts_with_one_name_are_reported_and_back_off(daemon, make_host, start):
    twin = start(make_host("twin", 99), NODE_NAME="n1")
    daemon.says("does another flanneld have this NODE_NAME?")
    assert daemon.log().count("published") == 3
    assert twin.log().count("published") <= 3


def test_a_peer_that_changes_breaks_and_leaves(daemon, cluster, node):
    moved = (PEER[0], "192.0.2.99", "02:00:00:00:00:99")
    cluster.patch_node("n2", {"metadata": {"annotations": annotations(*moved[1:])}})
    daemon.until(lambda: node.peers() == entries(moved))
    cluster.annotate("n2", "backend-data", "{not json \u0085")
    cluster.add_peer("linux-default", "10.244.4.0/24", "192.0.2.14", "02:00:00:00:00:04", vni=1)
    cluster.add_peer("n3", *OTHER)
    daemon.until(lambda: node.peers() == entries(moved, OTHER))
    daemon.says("peer n2 keeps its last good entries")
    daemon.says("peer linux-default is left out: its VNI is 1, and ours 4096")
    cluster.delete_node("n2")
    daemon.until(lambda: node.peers() == entries(OTHER))


def test_it_waits_for_its_node_and_then_for_a_pod_cidr(cluster, node, start):
    daemon = start(node).says("waiting for the node 'n1' to exist")
    cluster.add_node("n1")
    daemon.says("podCIDR")
    assert not node.subnet_file.exists()
    cluster.patch_node("n1", {"spec": {"podCIDR": "10.244.1.0/24"}})
    daemon.ready()
    assert "10.244.1.1/24" in node.subnet_file.read_text()


def test_a_pod_cidr_outside_the_network_is_refused(cluster, node, start):
    cluster.add_node("n1", "10.224.0.0/24")
    daemon = start(node).says("10.224.0.0/24 is outside the Network 10.244.0.0/16")
    assert daemon.exit_code() == 1
    assert (node.subnet_file.exists(), list(node.links())) == (False, ["lo", "eth0"])


def test_in_cluster_auth(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    assert node.flanneld("--kube-subnet-mgr").says("pass --kubeconfig-file").exit_code() == 1
    cluster.mount_service_account(node.directory / "run/secrets/kubernetes.io/serviceaccount")
    service = {"KUBERNETES_SERVICE_HOST": LAN_ADDRESS, "KUBERNETES_SERVICE_PORT": "6443"}
    node.flanneld("--kube-subnet-mgr", **service).ready()
    assert cluster.published("n1") == annotations(node.address, mac_of(node))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"users": [{"name": "flannel", "user": {"token": "s3cret\n"}}]}, "401 Unauthorized"),
        ({"users": [{"name": "flannel", "user": {"token": "s3cret\nx"}}]}, "is malformed"),
        ({"users": [{"name": "flannel", "user": {"exec": BROKEN_EXEC}}]}, "is malformed"),
        ({"clusters": [{"name": "test", "cluster": {"server": URL}}]}, "certificate verify failed"),
    ],
)
def test_a_refused_connection_says_why(cluster, node, changes, reason):
    path = node.directory / "kubeconfig"
    path.write_text(json.dumps(json.loads(cluster.kubeconfig.read_text()) | changes))
    daemon = node.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={path}").says(reason)
    assert "s3cret" not in daemon.log()


def test_more_nodes_than_one_page_holds(cluster, node, start):
    peers = [
        (
            f"10.244.{2 + n // 4}.{n % 4 * 64}/26",
            PEER[1],
            f"02:00:00:00:{n // 256:02x}:{n % 256:02x}",
        )
        for n in range(600)
    ]
    cluster.add_node("n1", "10.244.1.0/24")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: cluster.add_peer(f"peer{n}", *peers[n]), range(len(peers))))
    start(node).ready()
    assert node.peers() == entries(*peers)


def test_an_api_outage_prunes_nothing_and_the_watch_resumes(daemon, cluster, node):
    cluster.kill()
    try:
        daemon.says("cannot list Nodes")
        assert "Nodes at" in node.status()["error"]
        assert node.peers() == entries(PEER)
    finally:
        cluster.start()
    cluster.delete_node("n2")
    cluster.add_peer("n3", *OTHER)
    daemon.until(lambda: node.peers() == entries(OTHER))
