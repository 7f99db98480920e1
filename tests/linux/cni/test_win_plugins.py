"""A Windows config's policies, as real packets on Linux."""

import json
import socket

import pytest

from tests.support.calls import first_plugin, plugin_type, policies, v2
from tests.support.hosts import source_seen
from tests.support.tools import corpus_files, eventually

pytestmark = pytest.mark.usefixtures("both_paths")


def overlay(*bodies, **keys):
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24"}
    base = {"cniVersion": "1.1.0", "name": "net", "type": "win-overlay", "ipam": ipam}
    return base | {"policies": policies(*bodies)} | keys


def mapped(**mapping):
    mappings = [{"hostPort": 8080, "containerPort": 80, **mapping}]
    return overlay(v2("OutBoundNAT"), runtimeConfig={"portMappings": mappings})


def test_outbound_nat_masquerades_that_pod_except_to_its_list(node, outside):
    plain = node.attach("plain", overlay())
    masked = node.attach("masked", overlay(v2("OutBoundNAT", Exceptions=["10.96.0.0/12"])))
    spared = node.attach(
        "spared", overlay({"Type": "OutBoundNAT", "ExceptionList": ["192.0.2.100"]})
    )
    assert source_seen(plain, outside) == plain.address
    assert source_seen(masked, outside) == node.address
    assert source_seen(spared, outside) == spared.address
    assert source_seen(masked, plain) == masked.address
    node.plugin("DEL", overlay(), masked).ok()
    assert masked.address not in node.rules()
    assert spared.address in node.rules()


def test_an_exception_wins_over_the_nodes_masquerade(node, outside):
    nodes = node.directory / "nodes.yaml"
    nodes.write_text(f"nodes: [{{name: n1, publicIP: {node.address}, podCIDR: 10.244.1.0/24}}]")
    node.flanneld(f"--nodes-file={nodes}", "--ip-masq").ready()
    plain = node.attach("plain", overlay())
    spared = node.attach("spared", overlay(v2("OutBoundNAT", Exceptions=["192.0.2.0/24"])))
    assert source_seen(plain, outside) == node.address
    assert source_seen(spared, outside) == spared.address
    assert source_seen(outside, plain) == outside.address


def test_route_policies_become_routes_and_the_rest_is_accepted(node):
    config = overlay(
        {"Type": "ROUTE", "DestinationPrefix": "10.96.0.0/12", "NeedEncap": True},
        v2("SDNRoute", DestinationPrefix="10.9.9.9", NextHop="10.244.1.77"),
        v2("ProviderAddress", ProviderAddress=node.address),
        loopbackDSR=True,
        endpointMacPrefix="02-11",
    )
    config["ipam"]["routes"] = [{"dst": "10.9.9.9/32"}]  # The policy wins.
    pod = node.attach("pod1", config)
    assert pod.routes() == {
        "default": "10.244.1.1",
        "10.9.9.9": "10.244.1.77",
        "10.96.0.0/12": "10.244.1.1",
        "10.244.1.0/24": None,
    }
    assert pod.links()["eth0"]["address"] == "02:11:0a:f4:01:02"


@pytest.mark.parametrize("br_netfilter", [0, 1])
@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_a_port_mapping_forwards_from_everywhere(node, outside, protocol, br_netfilter):
    node.run(
        f"sh -c 'echo {br_netfilter} >/proc/sys/net/bridge/bridge-nf-call-iptables'", check=False
    )
    pod, neighbour = node.attach("pod1", mapped(protocol=protocol)), node.attach("pod2", overlay())
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    seen = [
        source_seen(client, pod, via=(node.address, 8080), port=80, kind=kind)
        for client in (outside, node, neighbour, pod)
    ]
    assert seen == [outside.address, node.address, "10.244.1.1", "10.244.1.1"]
    node.plugin("DEL", overlay(), pod).ok()
    assert "8080" not in node.rules()


def test_a_steady_udp_client_follows_the_port_to_a_new_pod(node, outside):
    node.attach("bystander", overlay(v2("OutBoundNAT")))  # Its rules keep conntrack running.
    with outside.socket(socket.SOCK_DGRAM) as client:
        for name in ("old", "new"):
            pod = node.attach(name, mapped(protocol="udp"))
            with pod.socket(socket.SOCK_DGRAM) as server:
                server.bind((pod.address, 80))
                client.sendto(name.encode(), (node.address, 8080))
                assert server.recv(3) == name.encode()
            node.plugin("DEL", overlay(), pod).ok()


def test_host_ip_limits_a_mapping(node, outside):
    node.run("ip addr add 192.0.2.111/24 dev eth0")
    pod = node.attach("pod1", mapped(hostIP="192.0.2.111"))
    assert source_seen(outside, pod, via=("192.0.2.111", 8080), port=80) == outside.address
    with pytest.raises(ConnectionRefusedError):
        source_seen(outside, pod, via=(node.address, 8080), port=80)


def test_ipv6_is_masqueraded_and_forwarded_too(node, outside):
    for host, address in ((node, "2001:db8::11"), (outside, "2001:db8::100")):
        host.run(f"ip addr add {address}/64 dev eth0 nodad")
        host.address = address
    pod = node.attach("pod1", mapped() | {"ipam": {"type": "host-local", "subnet": "fd00::/64"}})
    eventually(lambda: pod.pings(outside.address))  # Link-local addresses take a second to settle.
    assert source_seen(pod, outside) == node.address
    assert source_seen(outside, pod, via=(node.address, 8080), port=80) == outside.address


@pytest.mark.parametrize(
    ("config", "code", "named"),
    [
        (overlay(v2("ACL", Action="Block")), 2, "the ACL policy"),
        (overlay(v2("OutBoundNAT", VirtualIP="10.0.0.1")), 2, "OutBoundNAT policy with VirtualIP"),
        (overlay(v2("OutBoundNAT", Exception=["10.0.0.0/8"])), 2, "with Exception"),
        (mapped(protocol="igmp"), 2, "protocol 2"),
        (mapped(hostIP="127.0.0.1"), 2, "hostIP 127.0.0.1"),
        (overlay(ipam=None), 7, "ipam.type is missing"),
    ],
)
def test_what_linux_cannot_honour_is_refused_by_name(node, config, code, named):
    assert named in node.plugin("ADD", config, node.pod("pod1")).error(code)
    assert (list(node.links()), node.reservations("net")) == (["lo", "eth0"], {})


def test_through_flannel_the_mtu_and_ip_masq_come_from_subnet_env(node, outside):
    node.write_subnet_env()
    pod = node.attach("pod1", {"name": "a", "type": "flannel", "delegate": {"type": "win-bridge"}})
    assert pod.links()["eth0"]["mtu"] == 1450
    assert source_seen(pod, outside) == node.address


def attaches_on_linux(path):
    has_addresses = first_plugin(path).keys() & {"ipam", "delegate"}
    return has_addresses and plugin_type(path) in (
        None,
        "win-bridge",
        "win-l2bridge",
        "win-overlay",
    )


@pytest.mark.parametrize("path", corpus_files("configs/*.conf*", attaches_on_linux))
def test_shipped_configs_attach_a_pod(node, path):
    node.write_subnet_env()
    config, pod = json.loads(path.read_text()), node.pod("pod1")
    assert node.pings(node.cnitool("add", config, pod).address())
    node.cnitool("del", {"cniVersion": "0.1.0"} | config, pod).ok()  # cnitool's DEL needs one.
    assert (list(pod.links()), node.reservations(config["name"])) == (["lo"], {})
