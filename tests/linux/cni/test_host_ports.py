"""Host ports from the built-in bridge, with flannel alone in the conflist."""

import socket

import pytest

from tests.support import calls
from tests.support.hosts import source_seen
from tests.support.tools import GO_PLUGINS, program

GATEWAY, LOCALHOST = "10.244.1.1", "127.0.0.1"
ALONE = calls.generated_conflist()


@pytest.fixture
def outside(make_host, node):
    node.write_subnet_env()
    return make_host("outside", 100)


def ports(**keys):
    return {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp", **keys}]}


def add(node, name, wanted=None, conflist=ALONE):
    pod = node.pod(name)
    answer = node.cnitool("add", conflist, pod, wanted)
    pod.address = answer.address()
    return pod


def seen(client, pod, host, **options):
    return source_seen(client, pod, via=(host, 8080), port=80, **options)


def localnet(node):
    return node.text("sysctl -n net.ipv4.conf.cni0.route_localnet").strip()


@pytest.mark.parametrize(
    ("name", "kind"), [("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)]
)
def test_every_kind_of_client_reaches_the_pod(node, outside, name, kind):
    wanted = ports(protocol=name)
    web, near = add(node, "web", wanted), add(node, "near")
    assert seen(outside, web, node.address, kind=kind) == outside.address
    assert seen(node, web, node.address, kind=kind) == node.address
    assert seen(node, web, LOCALHOST, kind=kind) == GATEWAY
    for client in (web, near):
        assert seen(client, web, node.address, kind=kind) == GATEWAY
    node.cnitool("check", ALONE, web, wanted).ok()
    node.cnitool("del", ALONE, web, wanted).ok()
    assert ("pyflannel-pods" in node.rules(), localnet(node)) == (False, "0")


def test_host_ip_opens_the_port_on_that_address_alone(node, outside):
    inner = add(node, "inner", ports(hostIP=LOCALHOST))
    with pytest.raises(ConnectionRefusedError):
        seen(outside, inner, node.address)
    outer = add(node, "outer", ports(hostIP=node.address))
    assert seen(outside, outer, node.address) == outside.address
    assert seen(node, inner, LOCALHOST) == GATEWAY


def test_localhost_beside_kube_proxy_in_ipvs_mode(node, outside):
    node.run("ip link add kube-ipvs0 type bridge")
    assert seen(node, add(node, "web", ports()), LOCALHOST) == GATEWAY


def test_a_steady_udp_client_on_localhost_reaches_a_new_pod(node, outside):
    add(node, "other", ports(hostPort=9090))  # With rules in place, flows are tracked.
    with node.socket(socket.SOCK_DGRAM) as caller:
        caller.sendto(b"early", (LOCALHOST, 8080))
        web = add(node, "web", ports(protocol="udp"))
        with web.socket(socket.SOCK_DGRAM) as listener:
            listener.bind((web.address, 80))
            caller.sendto(b"hello", (LOCALHOST, 8080))
            assert listener.recv(5) == b"hello"


def test_both_families(node, outside):
    for host in (node, outside):
        host.add_ipv6()
    node.write_previous_lease("10.244.1.0/24", "fd00:244:1::/64")
    web = node.pod("web")
    result = node.cnitool("add", ALONE, web, ports()).ok()
    for version, ip in zip((4, 6), result["ips"], strict=True):
        web.address = ip["address"].partition("/")[0]
        client, host = (each.addresses_by_family[version] for each in (outside, node))
        assert seen(outside, web, host) == client


def send_to_localhost(client, gateway, port):
    """As a client does that routes 127.0.0.1 to the node."""
    client.run("sysctl -w net.ipv4.conf.eth0.route_localnet=1")
    client.run("ip route flush table local dev lo", check=False)
    client.run(f"ip route replace {LOCALHOST} via {gateway} dev eth0")
    with client.socket(socket.SOCK_DGRAM) as caller:
        caller.sendto(b"hello", (LOCALHOST, port))


def test_the_nodes_loopback_stays_its_own(node, outside):
    web = add(node, "web", ports(protocol="udp", hostIP=LOCALHOST))
    assert localnet(node) == "1"
    with node.socket(socket.SOCK_DGRAM) as private, web.socket(socket.SOCK_DGRAM) as mapped:
        private.bind((LOCALHOST, 9000))
        mapped.bind((web.address, 80))
        send_to_localhost(web, GATEWAY, 9000)
        send_to_localhost(outside, node.address, 8080)
        for listener in (private, mapped):
            listener.settimeout(0.3)
            with pytest.raises(TimeoutError):
                listener.recv(5)
        node.run("nft flush chain inet pyflannel-pods loopback-guard")
        send_to_localhost(web, GATEWAY, 9000)
        private.settimeout(5)
        assert private.recv(5) == b"hello"


def test_a_pod_from_a_conflist_with_portmap_leaves_no_rule(node, outside):
    web = add(node, "web", ports(), calls.stock_conflist("1.0.0"))
    assert "CNI-DN-" in node.text("iptables-save")
    node.cnitool("del", ALONE, web, ports()).ok()
    assert "CNI-DN-" not in node.text("iptables-save")


def test_gos_bridge_gets_gos_portmap_or_an_error(node, outside, tmp_path):
    config = {"cniVersion": "1.0.0", "name": "cbr0", **ALONE["plugins"][0]}
    config |= {
        "delegate": {"isDefaultGateway": True, "promiscMode": True},
        "runtimeConfig": ports(),
    }
    (directory := tmp_path / "plugins").mkdir()
    for name in ("bridge", "host-local"):
        (directory / name).symlink_to(program(GO_PLUGINS / name))
    refused = node.plugin("ADD", config, node.pod("refused"), CNI_PATH=str(directory))
    assert "host ports need portmap" in refused.error(7)
    assert node.leftovers() == []
    web = node.attach("web", config)
    assert seen(outside, web, node.address) == outside.address
    node.plugin("DEL", config, web).ok()
    assert "CNI-DN-" not in node.text("iptables-save")
