"""Multicast, broadcast and link-local packets, whose addresses name no pod."""

import socket
from contextlib import closing, suppress
from ipaddress import ip_network

import pytest

from flannel.policy import addresses
from flannel.policy.linux import LinuxEnforcer
from flannel.policy.model import OPEN, Isolation, Wanted
from tests.support.tools import GO_PLUGINS, eventually

SUBNETS = [ip_network("10.244.1.0/24"), ip_network("fd00:0:0:1::/64")]
TO_MANY = ("255.255.255.255", "10.244.1.255", "224.0.0.1", "ff02::1")
EVERY_KIND = {*TO_MANY, "link-local"}
PODS = {"a": OPEN, "b": OPEN, "deaf": Isolation((), None), "mute": Isolation(None, ())}
OTHER_GATEWAYS = [
    [{"subnet": "10.244.1.0/24", "gateway": "10.244.1.254"}],
    [{"subnet": "fd00:0:0:1::/64", "gateway": "fd00:0:0:1::fe"}],
]


def link_local(namespace, link):
    (row,) = eventually(lambda: namespace.ip(f"-6 addr show dev {link} scope link -tentative"))
    return next(each["local"] for each in row["addr_info"] if each)


def heard(client, server, link="eth0"):
    """The kinds of packet that get from one to the other."""
    kinds, found = (
        {each: each for each in TO_MANY} | {"link-local": link_local(server, link)},
        set(),
    )
    scope = client.links()["eth0"]["ifindex"]
    for family in (socket.AF_INET, socket.AF_INET6):
        sent = {k: to for k, to in kinds.items() if (":" in to) == (family == socket.AF_INET6)}
        with (
            server.socket(socket.SOCK_DGRAM, family) as ear,
            client.socket(socket.SOCK_DGRAM, family) as mouth,
            suppress(TimeoutError),
        ):
            mouth.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            ear.bind(("", 0))
            port = ear.getsockname()[1]
            for kind, to in sent.items():
                mouth.sendto(kind.encode(), (to, port, 0, scope) if ":" in to else (to, port))
            ear.settimeout(0.1)
            while not found >= sent.keys():
                found.add(ear.recv(99).decode())
    return found


@pytest.mark.parametrize(
    ("bridge", "ranges"),
    [("cni0", [[{"subnet": str(each)}] for each in SUBNETS]), ("br-pods", OTHER_GATEWAYS)],
)
def test_they_pass_only_between_pods_that_are_not_isolated(node, bridge, ranges):
    node.add_ipv6()
    node.run("sysctl -w net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1")
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "bridge", "bridge": bridge}
    config |= {"isDefaultGateway": True, "ipam": {"type": "host-local", "ranges": ranges}}
    pods, held = {name: node.pod(name) for name in (*PODS, "unknown")}, {}
    for name, pod in pods.items():
        pod.run("sysctl -w net.ipv6.conf.default.accept_dad=0")
        ips = node.plugin("ADD", config, pod, GO_PLUGINS).ok()["ips"]
        held[name] = [addresses.parse(each["address"].split("/")[0]) for each in ips]
    a, b, deaf, mute, unknown = pods.values()
    with node.entered():
        enforcer = LinuxEnforcer()

    def enforce(isolations):
        wanted = {address: each for name, each in isolations.items() for address in held[name]}
        with node.entered():
            enforcer.audit()
            enforcer.apply(Wanted(SUBNETS, wanted, {}))

    with closing(enforcer):
        assert heard(a, deaf) == EVERY_KIND
        enforce(PODS)
        assert [heard(a, deaf), heard(a, unknown)] == [set()] * 2
        assert [heard(mute, a), heard(unknown, a), heard(mute, node, bridge)] == [set()] * 3
        assert [heard(a, b), heard(deaf, a), heard(a, mute)] == [EVERY_KIND] * 3
        assert heard(a, node, bridge) == EVERY_KIND

        changed = PODS | {"b": PODS["deaf"], "deaf": OPEN}
        enforce(changed)
        assert (heard(a, b), heard(a, deaf)) == (set(), EVERY_KIND)
        node.run("nft delete table bridge pyflannel-policy")
        assert heard(a, b) == set()
        eventually(lambda: enforce(changed) or heard(a, deaf) == EVERY_KIND)
        with node.entered():
            enforcer.remove()
    assert "pyflannel-policy" not in node.rules()
