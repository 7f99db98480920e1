from dataclasses import replace

import pytest

from flannel.errors import FlannelError
from hns.testing import documents
from hns.testing.host import ADDRESS, Route
from tests.support.windows_node import BRIDGE, peer


def peer_routes(sim):
    return {r for r in sim.host.routes if r.destination != "0.0.0.0/0"}


def test_the_host_becomes_the_gateway_and_a_restart_writes_nothing(start, sim):
    assert start(replace(BRIDGE, dns_servers=("10.96.0.10",))).reconcile(peer(2)) == b""
    (network,), (gateway,) = sim.all("Network"), sim.all("Endpoint")
    assert (network["Type"], network["Dns"]) == ("L2Bridge", {"ServerList": ["10.96.0.10"]})
    assert (gateway["Name"], gateway["_attached"]) == ("cbr0_ep", ["host"])
    management = sim.host.index_of(ADDRESS)
    assert sim.host.forwarding == {management, sim.host.index_of("10.244.1.2")}
    assert peer_routes(sim) == {Route(management, "10.244.2.0/24", "192.0.2.20")}
    writes = sim.writes()
    node = start(BRIDGE)
    node.reconcile(peer(2))
    assert (sim.writes(), node.store.exists(), node.redials) == (writes, False, 0)


def test_only_routes_to_leased_subnets_are_pruned(start, sim):
    start(BRIDGE).reconcile(peer(2), peer(3))
    index = sim.host.index_of(ADDRESS)
    others = {
        Route(index, "198.51.100.0/24", "192.0.2.254"),
        Route(index, "10.244.0.0/16", "192.0.2.254"),
        Route(index, "10.244.8.0/24", "0.0.0.0"),
        Route(index, "10.244.77.0/24", "192.0.2.254"),
        Route(index, "10.244.3.128/25", "192.0.2.254"),
    }
    sim.host.routes += [*others, Route(99, "10.244.4.0/24", "192.0.2.40", 5)]
    start(BRIDGE).reconcile(peer(2, host=21), peer(4))
    assert peer_routes(sim) - others == {
        Route(index, "10.244.2.0/24", "192.0.2.21"),
        Route(index, "10.244.4.0/24", "192.0.2.40"),
    }
    assert others <= peer_routes(sim)


def test_an_operators_route_inside_the_network_outlasts_the_making_of_the_switch(start, sim):
    sim.host.routes.append(Route(sim.host.index_of(ADDRESS), "10.244.77.0/24", "192.0.2.254"))
    start(BRIDGE).reconcile()
    assert peer_routes(sim) == {Route(sim.host.index_of(ADDRESS), "10.244.77.0/24", "192.0.2.254")}


def test_a_subnet_whose_lease_has_ended_is_the_operators_again(start, sim):
    start(BRIDGE).reconcile(peer(2))
    start(BRIDGE).reconcile()
    assert peer_routes(sim) == set()
    sim.host.routes.append(
        theirs := Route(sim.host.index_of(ADDRESS), "10.244.2.0/24", "192.0.2.9")
    )
    start(BRIDGE).reconcile()
    assert peer_routes(sim) == {theirs}


def test_one_refused_route_is_reported_and_stops_no_other(start, sim):
    sim.fail("CreateIpForwardEntry2", 87)
    with pytest.raises(FlannelError, match=r"1 of 2 writes failed.*10\.244.*Windows error 87"):
        start(BRIDGE).reconcile(peer(2), peer(3))
    assert len(peer_routes(sim)) == 1


def test_after_a_reboot_the_gateway_is_attached_again(start, sim):
    gateway = sim.add_endpoint("cbr0_ep", sim.add_network("cbr0", "L2Bridge"), "10.244.1.2")
    sim.follow()
    start(BRIDGE).reconcile()
    assert [(e["ID"], e["_attached"]) for e in sim.all("Endpoint")] == [(gateway["ID"], ["host"])]


def test_a_gateway_with_the_wrong_address_is_replaced(start, sim):
    sim.add_endpoint("cbr0_ep", sim.add_network("cbr0", "L2Bridge"), "10.244.1.9")
    start(BRIDGE).reconcile()
    assert list(map(documents.addresses, sim.all("Endpoint"))) == [["10.244.1.2"]]


def test_a_gateway_that_never_shows_as_an_adapter_is_made_anew(start, sim, clock):
    node = start(BRIDGE)
    node.reconcile()
    (stuck,) = sim.all("Endpoint")
    sim.host.adapters[sim.host.index_of("10.244.1.2")].addresses.clear()
    with pytest.raises(FlannelError, match="waiting for the host's adapter"):
        node.reconcile()
    clock(31)
    with pytest.raises(FlannelError, match="making it anew"):
        node.reconcile()
    node.reconcile()
    assert sim.all("Endpoint")[0]["ID"] != stuck["ID"]
    assert sim.host.index_of("10.244.1.2") in sim.host.forwarding
