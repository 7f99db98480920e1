"""flanneld.exe, on a real kube-apiserver and the simulator."""

import json

import pytest

from tests.simulator import model
from tests.support.calls import SUBNET_ENV, environment, v2
from tests.support.hosts import Daemon, end, entries
from tests.support.kubernetes import annotations
from tests.support.wine import SCRIPTS

ROUTER_MAC = "00:15:5d:aa:bb:01"


@pytest.fixture
def start(windows, sim):
    daemons = []
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
    windows.write("C:/etc/kube-flannel/net-conf.json", json.dumps(net_conf))

    def start(*flags):
        command = windows.command(rf"{SCRIPTS}\flanneld.exe", *flags)
        daemons.append(Daemon(command, windows.env | {"NODE_NAME": "win1"}))
        return daemons[-1]

    yield start
    for daemon in daemons:
        with sim.at_rest():
            end(daemon.process)
            daemon.until(daemon.has_closed_its_output)


def remote_subnets(sim):
    held = (policy for network in sim.all("Network") for policy in network["Policies"])
    return [policy["Settings"] for policy in held if policy["Type"] == "RemoteSubnetRoute"]


def test_a_windows_node_and_a_linux_node_program_each_other(windows, sim, cluster, node, start):
    cluster.add_node("win1", "10.244.1.0/24")
    cluster.add_node("n1", "10.244.2.0/24")
    linux = node.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}").ready()
    windows.write("C:/etc/kubeconfig", cluster.kubeconfig.read_text())
    sim.fail("HcnEnumerateNetworks", model.RPC_UNAVAILABLE)

    daemon = start("--kube-subnet-mgr", r"--kubeconfig-file=C:\etc\kubeconfig", "--ip-masq").ready()

    (network,) = sim.all("Network")
    assert (network["Name"], network["Type"], network["Flags"]) == ("flannel.4096", "Overlay", 8)
    assert network["Policies"][0] == v2("NetAdapterName", NetworkAdapterName="eth0")
    assert v2("HostRoute") in network["Policies"]
    assert network["Ipams"][0]["Subnets"] == [
        {
            "IpAddressPrefix": "10.244.1.0/24",
            "Routes": [{"NextHop": "10.244.1.1", "DestinationPrefix": "0.0.0.0/0"}],
            "Policies": [v2("VSID", IsolationId=4096)],
        }
    ]
    linux_mac = node.links()["flannel.4096"]["address"]
    assert remote_subnets(sim) == [
        {
            "DestinationPrefix": "10.244.2.0/24",
            "IsolationId": 4096,
            "ProviderAddress": node.address,
            "DistributedRouterMacAddress": linux_mac.upper().replace(":", "-"),
        }
    ]
    assert cluster.published("win1") == annotations(windows.host.address, ROUTER_MAC)
    assert windows.state_files() == {"C:/run/flannel/subnet.env": SUBNET_ENV}
    linux.until(lambda: node.peers() == entries(("10.244.1.0/24", "192.0.2.10", ROUTER_MAC)))

    config = {"name": "flannel.4096", "type": "flannel", "delegate": {"type": "win-overlay"}}
    added = windows.plugin(config, environment("ADD", netns=sim.add_namespace()))
    assert added.address() == "10.244.1.2"
    cluster.delete_node("n1")
    daemon.until(lambda: remote_subnets(sim) == [])


def test_on_a_node_list_it_says_which_mac_to_add(windows, start):
    entry = "nodes:\r\n- name: win1\r\n  publicIP: 192.0.2.10\r\n  podCIDR: 10.244.1.0/24\r\n"
    windows.write("C:/etc/nodes.yaml", entry)
    daemon = start(r"--nodes-file=C:\etc\nodes.yaml", "--iface=eth0").says(f"vtepMAC: {ROUTER_MAC}")
    assert windows.state_files() == {}
    windows.write("C:/etc/nodes.yaml", f"{entry}  vtepMAC: {ROUTER_MAC}\r\n")
    daemon.ready()
    assert list(windows.state_files()) == ["C:/run/flannel/subnet.env"]
