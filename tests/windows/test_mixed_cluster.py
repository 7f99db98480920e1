"""One Windows node and two Linux nodes, with real packets."""

import itertools

import pytest

from hns.testing import documents
from tests.support.calls import environment, policies, v2
from tests.support.hosts import MIXED_NET_CONF, source_seen

HOST_GW = {"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}
LINUX = {
    "cniVersion": "1.0.0",
    "name": "cbr0",
    "type": "flannel",
    "delegate": {"isDefaultGateway": True},
}
COUNTER = """table ip count { chain in { type filter hook input priority 0;
    ip saddr 192.0.2.10 udp dport 4789 @th,96,24 4096 counter; }; }"""


class Mixed:
    def __init__(self, windows, sim, cluster, make_host, start):
        self.windows, self.sim = windows, sim
        self._cluster, self._make_host, self._start = cluster, make_host, start

    def build(self, net_conf):
        self._net_conf = net_conf
        self.nodes = [self._make_host(f"n{number}", 10 + number) for number in (2, 3)]
        for number, name in enumerate(("win1", "n2", "n3"), 1):
            self._cluster.add_node(name, f"10.244.{number}.0/24")
        flags = ("--kube-subnet-mgr", f"--kubeconfig-file={self._cluster.kubeconfig}", "--ip-masq")
        daemons = [node.flanneld(*flags, net_conf=net_conf) for node in self.nodes]
        daemons.append(self._start("--ip-masq", backend=net_conf["Backend"]))
        for daemon in daemons:
            daemon.ready().says("peers programmed: 2")
        return [node.attach("pod", LINUX) for node in self.nodes]

    def windows_pod(self, *exceptions):
        is_overlay = self._net_conf is MIXED_NET_CONF
        nat = v2("OutBoundNAT", Exceptions=["10.96.0.0/12", *exceptions])
        delegate = {
            "type": "win-overlay" if is_overlay else "win-bridge",
            "policies": policies(nat),
        }
        config = {"name": "flannel.4096" if is_overlay else "cbr0", "type": "flannel"}
        pod = self.windows.host.pod(self.sim.add_namespace())  # As containerd would.
        env = environment("ADD", pod.name, pod.name)
        pod.address = self.windows.plugin(config | {"delegate": delegate}, env).address()
        return pod


@pytest.fixture
def mixed(windows, sim, cluster, make_host, start):
    yield Mixed(windows, sim, cluster, make_host, start)
    windows.host.run("ip -all netns delete")


def unreachable(pods):
    pairs = itertools.permutations(pods, 2)
    return {(a.address, b.address) for a, b in pairs if not a.pings(b.address, 1450)}


@pytest.mark.parametrize("net_conf", [MIXED_NET_CONF, HOST_GW], ids=["vxlan", "host-gw"])
def test_pods_reach_each_other_and_nat_spares_an_exception(mixed, make_host, net_conf):
    linux_pods, outside = mixed.build(net_conf), make_host("outside", 100)
    outside.run("ip route add 10.244.1.0/24 via 192.0.2.10")
    mixed.nodes[0].run(["nft", COUNTER])
    translated, spared = mixed.windows_pod(), mixed.windows_pod(outside.address)

    assert unreachable([*linux_pods, translated, spared]) == set()
    assert source_seen(translated, linux_pods[0]) == translated.address
    assert source_seen(linux_pods[1], translated) == linux_pods[1].address
    assert source_seen(translated, outside) == "192.0.2.10"
    assert source_seen(spared, outside) == spared.address
    is_tunnelled = "counter packets 0 " not in mixed.nodes[0].text("nft list table ip count")
    assert is_tunnelled == (net_conf is MIXED_NET_CONF)


@pytest.mark.parametrize(
    ("policy", "wrong"),
    [
        ("DrMacAddress", {"Address": "00-15-5D-00-00-99"}),
        ("RemoteSubnetRoute", {"DistributedRouterMacAddress": "02-00-00-00-00-99"}),
        ("RemoteSubnetRoute", {"IsolationId": 4097}),
    ],
    ids=["own MAC", "peer's MAC", "VNI"],
)
def test_a_wrong_mac_or_vni_stops_the_packets(mixed, kernel, policy, wrong):
    def tamper(network):
        for settings in documents.settings(network, policy):
            settings.update(wrong)

    kernel.tamper = tamper
    (linux, other), pod = mixed.build(MIXED_NET_CONF), mixed.windows_pod()
    assert (linux.pings(other.address), linux.pings(pod.address)) == (True, False)
    kernel.tamper = lambda network: None
    mixed.sim.follow()
    assert linux.pings(pod.address)
