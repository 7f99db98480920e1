"""Attaching a pod and programming peers, each beside its alternative. Needs root."""

import itertools
import subprocess
from ipaddress import IPv4Address, IPv4Network

import pytest
from pyroute2 import IPRoute

from tests.support.calls import encode, environment, stock_conflist
from tests.support.tools import GO_PLUGINS, OUR_BIN
from vxlan import peers

PEER_COUNT = 1000
NTF_SELF = 2


@pytest.mark.benchmark(group="ADD, whole process")
@pytest.mark.parametrize("plugin", ["our flannel", "Debian's bridge and host-local"])
def test_add(benchmark, node, plugin):
    state, numbers = node.directory, itertools.count()
    ipam = {"type": "host-local", "dataDir": str(state / "networks")}
    config = {"cniVersion": "1.0.0", "name": "cbr0", "ipam": ipam}
    stock = stock_conflist()["plugins"][0]
    if plugin == "our flannel":
        node.write_subnet_env()
        executable = OUR_BIN / "flannel"
        config |= stock | {"subnetFile": str(node.subnet_file), "dataDir": str(state / "flannel")}
    else:
        executable = GO_PLUGINS / "bridge"
        config |= stock["delegate"] | {"mtu": 1450}
        ipam |= {"subnet": "10.244.1.0/24", "routes": [{"dst": "10.244.0.0/16"}]}

    def new_pod():
        pod = node.pod(f"pod{next(numbers)}")
        netns = f"/proc/{node.pid}/root{pod.netns}"
        return [environment("ADD", pod.name, netns, CNI_PATH=str(GO_PLUGINS))], {}

    def add(env):
        subprocess.run([executable], env=env, input=encode(config), capture_output=True, check=True)

    with node.entered():
        benchmark.pedantic(add, setup=new_pod, rounds=40, warmup_rounds=2)
    assert len(node.links()) == len(["lo", "eth0", "cni0"]) + next(numbers)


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
