"""Programming peers in batches, beside pyroute2's calls."""

import itertools
from ipaddress import IPv4Address, IPv4Network

import pytest
from pyroute2 import IPRoute

from vxlan import peers

PEER_COUNT = 1000
NTF_SELF = 2


def batched(ifindex, wanted):
    peers.sync(ifindex, IPv4Network("10.0.0.0/8"), wanted)


def with_pyroute2(ifindex, wanted):
    with IPRoute(groups=0) as ip:
        for subnet, public_ip, mac in wanted:
            hop, entry = str(subnet.network_address), {"ifindex": ifindex, "lladdr": mac.hex(":")}
            ip.neigh("replace", dst=hop, state=0x80, **entry)
            ip.fdb("replace", dst=str(public_ip), flags=NTF_SELF, **entry)
            ip.route("replace", dst=str(subnet), gateway=hop, oif=ifindex, flags=["onlink"])


@pytest.mark.benchmark(group=f"{PEER_COUNT} peers onto an empty VTEP")
@pytest.mark.parametrize("program", [batched, with_pyroute2], ids=["batched", "pyroute2"])
def test_peers(benchmark, node, program):
    subnets = itertools.islice(IPv4Network("10.0.0.0/8").subnets(new_prefix=24), PEER_COUNT)
    wanted = [peers.Peer(s, IPv4Address("192.0.2.12"), b"\2\0" + s[0].packed) for s in subnets]

    def new_vtep():
        node.run("ip link del vtep", check=False)
        node.run("ip link add vtep up type vxlan id 4096 dstport 4789 dev eth0 nolearning")
        return [node.links()["vtep"]["ifindex"], wanted], {}

    with node.entered():
        benchmark.pedantic(program, setup=new_vtep, rounds=5)
    assert list(map(len, node.peers("vtep"))) == [PEER_COUNT] * 3
