"""The agent's tests. Run `python -m unittest` in this folder, on any operating system."""

import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, ip_address, ip_network
from pathlib import Path

import agent

import flannel
import hns
from hns.testing import Simulator

NET_CONF = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan", "VNI": 4096, "Port": 4789}}
NODES = """
nodes:
  - {name: me, publicIP: 192.0.2.10, podCIDR: 10.244.1.0/24}
  - {name: peer, publicIP: 192.0.2.20, podCIDR: 10.244.2.0/24}
"""
PODS = {
    IPv4Address("10.244.1.5"): "0e:2a:0a:f4:01:05",
    IPv4Address("10.244.2.5"): "0e:2a:0a:f4:02:05",
}
REMOTE_POD = "myagent 10.244.2.5 0e:2a:0a:f4:02:05 192.0.2.20"


class AgentTest(unittest.TestCase):
    def setUp(self) -> None:
        self.simulator = Simulator()
        self.client = self.simulator.client()
        subnet = hns.Subnet(
            prefix=ip_network("10.244.1.0/24"),
            routes=[hns.Route.default(ip_address("10.244.1.1"))],
            policies=[hns.policy("VSID", IsolationId=4096)],
        )
        self.network = self.client.create_network(
            hns.Network(name=agent.NETWORK, type="Overlay", ipams=[hns.Ipam(subnets=[subnet])])
        )
        nodes = Path(self.enterContext(tempfile.TemporaryDirectory()), "nodes.yaml")
        nodes.write_text(NODES)
        self.store = flannel.FileStore(nodes, "me", NET_CONF)

    def names(self) -> list[str]:
        return [each.name for each in self.client.endpoint_summaries()]

    def test_only_a_remote_pod_gets_an_endpoint(self) -> None:
        for _ in range(2):
            agent.reconcile(self.client, "me", self.store.listing(), PODS)
        (endpoint,) = self.client.endpoints()
        assert endpoint.is_remote
        (provider,) = endpoint.policies_of("ProviderAddress")
        assert provider.settings == {"ProviderAddress": "192.0.2.20"}

    def test_a_node_that_leaves_takes_only_our_endpoints_with_it(self) -> None:
        address, node = ip_address("10.244.2.9"), ip_address("192.0.2.20")
        self.client.create_endpoint(
            hns.Endpoint.remote(self.network.id, address, "02:00:00:00:00:09", node, name="other")
        )
        agent.reconcile(self.client, "me", self.store.listing(), PODS)
        assert self.names() == ["other", REMOTE_POD]
        agent.reconcile(self.client, "me", {}, PODS)
        assert self.names() == ["other"]

    def test_it_outlives_a_failure_and_stops_cleanly(self) -> None:
        self.simulator.fail("HcnCreateEndpoint", times=2)
        threads, stop = threading.active_count(), threading.Event()
        with self.assertLogs("myagent") as logs, ThreadPoolExecutor() as pool:
            running = pool.submit(
                agent.run, self.client, self.store, "me", lambda: PODS, stop, 0.01
            )
            deadline = time.monotonic() + 10
            while not self.names() and time.monotonic() < deadline:
                time.sleep(0.01)
            stop.set()
        running.result()
        assert self.names() == [REMOTE_POD]
        assert sum("HcnCreateEndpoint failed" in line for line in logs.output) == 2
        assert threading.active_count() == threads
