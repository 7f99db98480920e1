"""What `uninstall` removes from HNS."""

from flannel.tools.install.network_windows import WindowsNetwork
from flannel.tools.install.pods import Lease
from tests.support.windows_node import OVERLAY, SUBNET


def test_an_endpoint_of_the_same_name_on_another_network_stays(start, sim, client, tmp_path):
    start().reconcile()
    (ours,), other = sim.all("Network"), sim.add_network("other", "NAT")
    for name, last in (("pod1_flannel.4096", 7), ("", 8)):
        sim.add_endpoint(name, other, f"10.244.1.{last + 10}")
        sim.add_endpoint(name, ours, f"10.244.1.{last}")
    foreign = [each for each in sim.all("Endpoint") if each["HostComputeNetwork"] == other["ID"]]
    network = WindowsNetwork(
        client, str(tmp_path / "subnet.env"), [], Lease([OVERLAY.network], [SUBNET])
    )
    assert network.attached() == ["pod1_flannel.4096"]  # kube-proxy's endpoint is no pod.
    for _, action in network.steps([OVERLAY]):
        action()
    assert (len(foreign), sim.all("Endpoint")) == (2, foreign)
