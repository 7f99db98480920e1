from ipaddress import IPv4Address, IPv4Network

import pytest

import hns
from flannel.errors import FlannelError, SetupError
from hns.testing import documents
from tests.simulator import model
from tests.support.windows_node import peer, remote_subnets, routes
from vxlan.peers import Peer

THREE = [peer(2), peer(3), peer(4)]
ALL_THREE = {f"10.244.{n}.0/24": f"192.0.2.{n}0" for n in (2, 3, 4)}


def modifications(sim, action):
    before = sim.calls.count("HcnModifyNetwork")
    action()
    return sim.calls.count("HcnModifyNetwork") - before


def test_peers_are_added_changed_and_pruned_and_a_restart_writes_nothing(start, sim):
    assert start().reconcile(peer(2), peer(3)).hex() == "00155daabb01"
    writes = sim.writes()
    start().reconcile(peer(2), peer(3))
    assert sim.writes() == writes
    start().reconcile(peer(2, host=21), peer(4))
    assert routes(sim) == {"10.244.2.0/24": "192.0.2.21", "10.244.4.0/24": "192.0.2.40"}


def test_a_steady_pass_reads_the_network_once(start, sim):
    node = start()
    node.reconcile(*THREE)
    sim.calls.clear()
    node.reconcile(*THREE)
    assert [call.removeprefix("Hcn") for call in sim.calls] == [
        "EnumerateNetworks",
        "OpenNetwork",
        "QueryNetworkProperties",
        "CloseNetwork",
    ]


def test_five_thousand_peers_take_few_calls(start, sim):
    subnets = list(IPv4Network("10.244.0.0/16").subnets(new_prefix=29))[64:5064]
    peers = [Peer(s, IPv4Address("192.0.2.20"), b"\2\0" + s[0].packed) for s in subnets]
    start().reconcile(*peers)
    assert len(remote_subnets(sim)) == 5000
    assert len(sim.calls) < 100


@pytest.mark.parametrize("fault", ["refused", "partly applied", "replaces the others"])
def test_after_a_failed_batch_policies_go_singly(start, sim, caplog, fault):
    node = start()
    node.reconcile(peer(2))
    (network,) = sim.objects["Network"].values()
    if fault == "refused":
        sim.fail("HcnModifyNetwork")
    elif fault == "partly applied":
        sim.shorten_batch = lambda policies: policies[:1]
    else:
        sim.before("HcnModifyNetwork", network["Policies"].pop)
    node.reconcile(*THREE)
    assert routes(sim) == ALL_THREE
    assert "singly for 60 s" in caplog.text
    assert modifications(sim, node.reconcile) == 3


def test_a_partly_applied_removal_is_finished_singly(start, sim):
    start().reconcile(*THREE)
    sim.shorten_batch = lambda policies: policies[:1]
    start().reconcile(peer(5))
    assert list(routes(sim)) == ["10.244.5.0/24"]


def test_an_outage_during_a_batch_says_nothing_about_batches(start, sim):
    node = start()
    node.reconcile()
    sim.fail("HcnModifyNetwork", model.RPC_UNAVAILABLE)
    with pytest.raises(hns.UnavailableError):
        node.reconcile(*THREE)
    assert modifications(sim, lambda: node.reconcile(*THREE)) == 1


def test_single_policies_can_be_forced(start, sim):
    start().reconcile()
    assert modifications(sim, lambda: start(hns_single_policies=True).reconcile(*THREE)) == 3
    assert routes(sim) == ALL_THREE


def test_one_refused_peer_is_reported_and_stops_no_other(start, sim):
    start().reconcile()
    sim.fail("HcnModifyNetwork", times=2)
    with pytest.raises(FlannelError, match=r"1 of 2 writes failed.*10\.244\.2\.0/24"):
        start().reconcile(peer(2), peer(3))
    assert list(routes(sim)) == ["10.244.3.0/24"]


def test_a_refused_host_route_is_one_warning_and_is_tried_again(start, sim, caplog):
    node = start()
    sim.fail("HcnModifyNetwork", times=2)
    for _ in range(3):
        node.reconcile()
    assert caplog.text.count("HNS refused HostRoute") == 1
    assert documents.settings(sim.all("Network")[0], "HostRoute") == [{}]


def test_a_route_with_another_vni_is_replaced(start, sim):
    start().reconcile(peer(2))
    (network,) = sim.objects["Network"].values()
    network["Policies"][-1]["Settings"]["IsolationId"] = 4097
    start().reconcile(peer(2))
    assert [each["IsolationId"] for each in remote_subnets(sim)] == [4096]


def test_a_mac_that_comes_after_the_address_is_waited_for(start, sim):
    sim.add_network("flannel.4096", "Overlay")["Policies"].pop()
    with pytest.raises(FlannelError, match="its MAC"):
        start().reconcile()


@pytest.mark.parametrize("version", [(9, 2), (9, 5), (13, 3), (15, 4)])
def test_it_comes_up_on_server_2019_2022_and_2025(start, sim, version):
    sim.version = dict(zip(("Major", "Minor"), version, strict=True))
    start().reconcile(*THREE)
    assert routes(sim) == ALL_THREE


def test_an_old_hns_is_refused_by_version(start, sim):
    sim.version = {"Major": 9, "Minor": 1}
    with pytest.raises(SetupError, match=r"not 9\.1"):
        start().reconcile()
    assert sim.writes() == []


def test_other_programs_objects_are_left_alone(start, sim):
    sim.add_network("External", "Overlay", "192.168.255.0/30")
    node = start()
    node.reconcile(*THREE)
    external, ours = sim.all("Network")
    remote = sim.add_endpoint("", ours, "10.244.2.9", Flags=1)
    sim.add_endpoint("", ours, "10.244.1.2")
    sim.add("LoadBalancer", {"HostComputeEndpoints": [remote["ID"]]})
    kube_proxys = sim.all("Endpoint"), sim.all("LoadBalancer")
    start().reconcile()
    assert (sim.all("Endpoint"), sim.all("LoadBalancer")) == kube_proxys
    assert sim.all("Network")[0] == external


def test_a_route_to_a_range_outside_the_network_stays(start, sim, client):
    start().reconcile(peer(2))
    (network,), (ours,) = client.networks(), remote_subnets(sim)
    theirs = hns.Policy("RemoteSubnetRoute", ours | {"DestinationPrefix": "172.31.0.0/16"})
    client.modify_network(network.id, "Add", [theirs])
    start().reconcile()
    assert list(routes(sim)) == ["172.31.0.0/16"]
