"""A node's own addresses, devices and advertised routes, which are not ours to change."""

import socket
import struct
from ipaddress import ip_network

import pytest

from tests.support.calls import SUBNET_ENV, stock_conflist
from tests.support.doctor import Report
from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF, source_seen
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually
from vxlan import bridge
from vxlan.netlink import Socket

STOCK = {"cniVersion": "1.1.0", "name": "cbr0", **stock_conflist()["plugins"][0]}
ON_BR0 = STOCK | {"delegate": STOCK["delegate"] | {"bridge": "br0", "forceAddress": True}}
DUAL_STACK_ENV = (
    f"{SUBNET_ENV}FLANNEL_IPV6_NETWORK=fd00::/48\nFLANNEL_IPV6_SUBNET=fd00:0:0:1::1/64\n"
)
VTEP, FOREIGN = "flannel.4096", "172.31.9.9/32"


@pytest.fixture
def start(tmp_path):
    def start(host, subnet="10.244.1.0/24", **options):
        (path := tmp_path / "nodes.yaml").write_text(
            f"nodes:\n- {{name: n1, podCIDR: {subnet}, publicIP: 192.0.2.11}}\n"
            f"- {{name: n2, podCIDR: {subnet.rsplit('.', 2)[0]}.2.0/24, publicIP: 192.0.2.12}}\n"
        )
        return host.flanneld(f"--nodes-file={path}", **options)

    return start


def test_another_address_on_the_vtep_stays(node, make_host, start):
    daemon, other = start(node).ready(), make_host("n2", 12)
    start(other).ready()
    far, foreign = other.attach("far", STOCK), {FOREIGN, "10.244.200.9/32"}
    for address in (*foreign, "10.244.9.0/32"):
        node.run(f"ip addr add {address} dev {VTEP}")
    daemon.until(lambda: node.addresses(VTEP) == {"10.244.1.0/32", *foreign})
    assert source_seen(node, far) == "10.244.1.0"

    # Ours comes back behind the others, and the kernel would send from the first.
    node.run(f"ip addr del 10.244.1.0/32 dev {VTEP}")
    daemon.says("made to send from 10.244.1.0")
    assert source_seen(node, far) == "10.244.1.0"
    done = node.run([OUR_BIN / "pyflannel", "doctor", "--json"], check=False)
    assert {"device", "subnet-env"} <= set(Report(done.returncode, done.stdout).codes("ok"))
    daemon.stop()
    daemon = start(node).ready()
    assert f"{VTEP}:" not in daemon.log()
    daemon.stop()

    backend = MIXED_NET_CONF["Backend"] | {"Port": 4790}
    start(node, "10.244.7.0/24", net_conf=MIXED_NET_CONF | {"Backend": backend}).says("created")
    eventually(lambda: node.addresses(VTEP) == {"10.244.7.0/32", *foreign})


def test_gos_vtep_address_goes_when_the_network_changes(node, start):
    node.run(f"ip link add {VTEP} type vxlan id 4096 local {node.address} dev eth0 dstport 4789")
    node.run(f"ip addr add 10.244.1.0/32 dev {VTEP}")
    node.write_previous_lease("10.244.1.0/24")
    start(node, "10.50.1.0/24", net_conf=MIXED_NET_CONF | {"Network": "10.50.0.0/16"}).ready()
    assert node.addresses(VTEP) == {"10.50.1.0/32"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [("id 77", "has the VNI 77"), ("id 4096 remote 192.0.2.77", "is a tunnel to 192.0.2.77")],
)
def test_another_programs_vxlan_device_is_left_alone(node, start, settings, reason):
    node.run(f"ip link add {VTEP} type vxlan {settings} dstport 4789")
    before = node.links()[VTEP]
    start(node).says(f"{VTEP} exists and {reason}")
    assert node.links()[VTEP] == before


def bridge_the_lan(node, address):
    batch = f"""
        link add br0 up type bridge
        addr flush dev eth0 scope global
        link set eth0 master br0
        addr add {node.address}/24 dev br0
        addr add {address} dev br0
        route add default via {LAN_ADDRESS}
    """
    node.run("ip -batch -", input=batch.encode())


def test_a_bridge_keeps_the_hosts_addresses(node):
    node.write_subnet_env()
    node.run(f"ip link set eth0 address {(mac := 'fc:00:00:00:00:01')}")
    bridge_the_lan(node, "10.244.9.1/24")  # It only looks like an earlier gateway.
    before = node.addresses("br0"), node.routes()["default"]
    pod = node.attach("pod", ON_BR0)
    assert (node.addresses("br0") - {"10.244.1.1/24"}, node.routes()["default"]) == before
    assert pod.pings("10.244.1.1")
    assert node.pings(LAN_ADDRESS)
    assert node.links()["br0"]["address"] == mac
    assert node.text("sysctl -n net.ipv6.conf.br0.accept_ra") == "1\n"
    with node.entered(), Socket() as netlink:
        bridge.give_up(netlink, "br0", [ip_network("10.244.0.0/16")])
    assert (node.addresses("br0"), node.routes()["default"]) == before


def test_no_pod_gets_an_address_that_the_bridge_has(node):
    node.write_subnet_env()
    bridge_the_lan(node, "10.244.1.2/32")
    assert node.attach("pod", ON_BR0).address == "10.244.1.3"
    assert "10.244.1.2/32" in node.addresses("br0")


@pytest.mark.parametrize("address", ["10.244.1.77/24", "10.244.0.77/22"])
def test_a_bridge_whose_address_is_in_the_way_is_refused(node, address):
    node.write_subnet_env()
    bridge_the_lan(node, address)
    before = node.addresses("br0"), node.routes(), set(node.links())
    message = node.plugin("ADD", ON_BR0, node.pod("pod")).error(7)
    assert "br0" in message
    assert address.partition("/")[0] in message
    assert (node.addresses("br0"), node.routes(), set(node.links())) == before
    assert "pod" not in node.reservations().values()


@pytest.mark.parametrize("maker", [OUR_BIN, GO_PLUGINS], ids=["ours", "gos"])
def test_an_earlier_gateway_goes_alone(node, maker):
    node.write_subnet_env()
    ipam = {"type": "host-local", "subnet": "10.244.9.0/24"}
    old = {"cniVersion": "1.0.0", "name": "old", "type": "bridge", "isGateway": True, "ipam": ipam}
    if maker == GO_PLUGINS:
        node.plugin("ADD", old, node.pod("old"), maker).ok()
    else:
        node.write_subnet_env(SUBNET_ENV.replace("10.244.1.", "10.244.9."))
        node.attach("old", STOCK)
        node.write_subnet_env()
    node.run("sysctl -w net.ipv4.conf.all.promote_secondaries=0")
    node.run("sysctl -w net.ipv4.conf.cni0.promote_secondaries=0")
    foreign = {FOREIGN, "10.244.9.200/24"}
    for address in foreign:
        node.run(f"ip addr add {address} dev cni0")
    node.attach("new", STOCK)
    assert node.addresses("cni0") == {"10.244.1.1/24", *foreign}
    assert node.text("sysctl -n net.ipv4.conf.cni0.promote_secondaries") == "0\n"


def test_another_networks_gateway_goes_only_after_its_pods(node):
    node.write_subnet_env(SUBNET_ENV.replace("10.244.", "10.50."))
    old = node.attach("old", STOCK)
    node.write_subnet_env()
    node.attach("first", STOCK)
    assert old.pings("10.50.1.1")
    node.plugin("DEL", STOCK, old).ok()
    node.attach("second", STOCK)
    assert node.addresses("cni0") == {"10.244.1.1/24"}


def advertise(router, link, prefix):
    """Send one router advertisement, for a default route and this prefix."""
    eventually(lambda: "fe80" in router.text(f"ip -6 addr show dev {link} -tentative"))
    header = struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 1800, 0, 0)
    option = struct.pack("!BBBBIII", 3, 4, 64, 0x80, 1800, 1800, 0)
    packet = header + option + ip_network(prefix).network_address.packed
    with router.entered():
        index = socket.if_nametoindex(link)
        sender = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    with sender:
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sender.sendto(packet, ("ff02::1", 0, 0, index))


def is_heard(node, router, link, prefix):
    advertise(router, link, prefix)
    return prefix in node.routes("-6")


@pytest.mark.parametrize("config", [STOCK, ON_BR0], ids=["cni0", "the hosts bridge"])
def test_forwarding_costs_no_advertised_route(node, make_host, config):
    router = make_host("router", 100)
    if config is ON_BR0:
        bridge_the_lan(node, FOREIGN)
    node.run("ip link add deaf type bridge")
    node.run("sysctl -w net.ipv6.conf.deaf.accept_ra=0")
    eventually(lambda: is_heard(node, router, "eth0", "2001:db8:1::/64"))
    gateway = node.routes("-6")["default"]
    node.write_subnet_env(DUAL_STACK_ENV)
    pod = node.attach("pod", config)
    assert node.text("sysctl -n net.ipv6.conf.all.forwarding") == "1\n"
    assert node.routes("-6")["default"] == gateway
    eventually(lambda: is_heard(node, router, "eth0", "2001:db8:2::/64"))
    assert node.text("sysctl -n net.ipv6.conf.deaf.accept_ra") == "0\n"

    if config is STOCK:
        node.attach("later", config)
        advertise(pod, "eth0", "2001:db8:4::/64")
        assert pod.pings("fd00:0:0:1::1")  # It follows the advertisement over the same link.
        assert "2001:db8:4::/64" not in node.routes("-6")
        for name in (name for name in node.links() if name.startswith(("veth", "cni"))):
            assert node.text(f"sysctl -n net.ipv6.conf.{name}.accept_ra") == "0\n"


def test_no_container_becomes_the_nodes_router(node):
    node.run("ip link add cni0 type bridge")
    node.run("ip addr add 169.254.20.10/32 dev cni0")
    node.run("ip link add docker0 up type bridge")
    node.write_subnet_env(DUAL_STACK_ENV)
    pod = node.attach("pod", STOCK)
    advertise(pod, "eth0", "2001:db8:4::/64")
    assert pod.pings("fd00:0:0:1::1")  # It follows the advertisement over the same link.
    assert not {"default", "2001:db8:4::/64"} & node.routes("-6").keys()
    node.run("ip link add later type bridge")
    for name in ("docker0", "later"):  # With forwarding on, 1 hears no router.
        assert node.text(f"sysctl -n net.ipv6.conf.{name}.accept_ra") == "1\n"
