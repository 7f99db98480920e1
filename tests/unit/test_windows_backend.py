from ipaddress import IPv4Address, IPv4Network

import pytest

import hns
from flannel.backends.windows import WindowsBackend
from flannel.errors import FlannelError, SetupError
from flannel.netconf import NetConf
from flannel.underlay import Underlay
from tests.simulator import model
from vxlan.peers import Peer

CONFIG = NetConf(IPv4Network("10.244.0.0/16"), 4096, 4789, 0, "flannel.4096")
ADDRESS = IPv4Address(model.MANAGEMENT_IP)
UNDERLAY = Underlay("Ethernet 2", 7, 1500, ADDRESS, ADDRESS)


def peer(number, host=None):
    public_ip = IPv4Address(f"192.0.2.{host or 10 * number}")
    return Peer(IPv4Network(f"10.244.{number}.0/24"), public_ip, bytes([10, 0, 0, 0, 0, number]))


@pytest.fixture
def reconcile(client, sim):
    """One pass of a daemon that has just started."""
    sim.queries_until_up = 0

    def run(*peers):
        backend = WindowsBackend(CONFIG, client)
        mac = backend.prepare(UNDERLAY, IPv4Network("10.244.1.0/24"), None, force_mac=False)
        backend.sync(list(peers))
        return mac

    return run


def routes(sim):
    (network,) = sim.all("Network")
    held = (p["Settings"] for p in network["Policies"] if p["Type"] == "RemoteSubnetRoute")
    return {settings["DestinationPrefix"]: settings["ProviderAddress"] for settings in held}


def test_peers_are_added_changed_and_pruned_and_a_restart_writes_nothing(reconcile, sim):
    assert reconcile(peer(2), peer(3)).hex() == "00155daabb01"
    writes = sim.writes()
    reconcile(peer(2), peer(3))
    assert sim.writes() == writes
    reconcile(peer(2, host=21), peer(4))
    assert routes(sim) == {"10.244.2.0/24": "192.0.2.21", "10.244.4.0/24": "192.0.2.40"}


def test_a_network_that_is_not_up_yet_is_waited_for_and_made_once(reconcile, sim):
    sim.queries_until_up = 1
    with pytest.raises(FlannelError, match="waiting for HNS"):
        reconcile()
    reconcile()
    assert sim.writes().count("HcnCreateNetwork") == 1


def test_one_refused_peer_is_reported_and_stops_no_other(reconcile, sim):
    reconcile()
    sim.fail("HcnModifyNetwork")
    with pytest.raises(FlannelError, match=r"1 of 2 writes failed.*10\.244\.2\.0/24"):
        reconcile(peer(2), peer(3))
    assert list(routes(sim)) == ["10.244.3.0/24"]


def test_a_refused_host_route_is_only_a_warning(reconcile, sim, caplog):
    sim.fail("HcnModifyNetwork")
    reconcile(peer(2))
    assert "HNS refused HostRoute" in caplog.text
    assert list(routes(sim)) == ["10.244.2.0/24"]


@pytest.mark.parametrize("step", ["HcnEnumerateNetworks", "HcnOpenNetwork", "HcnQueryNetwork"])
def test_nothing_is_created_on_the_strength_of_a_failed_look_up(reconcile, sim, step):
    sim.add_network("flannel.4096", "Overlay")
    sim.fail(step, model.RPC_UNAVAILABLE)
    with pytest.raises(hns.UnavailableError):
        reconcile()
    assert sim.writes() == []


def test_a_mismatched_network_is_replaced_only_once_it_has_no_pods(reconcile, sim):
    old = sim.add_network("flannel.4096", "Overlay", "10.244.9.0/24")
    sim.add_endpoint("", old, "10.244.2.2", Flags=1)
    sim.add_endpoint("pod", old, "10.244.9.2")
    with pytest.raises(SetupError, match=r"10\.244\.9\.0/24.*10\.244\.1\.0/24.*1 endpoints"):
        reconcile()
    assert sim.writes() == []
    sim.objects["Endpoint"].popitem()
    reconcile()
    (network,) = sim.all("Network")
    assert network["Ipams"][0]["Subnets"][0]["IpAddressPrefix"] == "10.244.1.0/24"


def test_an_old_hns_is_refused_by_version(reconcile, sim):
    sim.version = {"Major": 7, "Minor": 2}
    with pytest.raises(SetupError, match=r"not 7\.2"):
        reconcile()
