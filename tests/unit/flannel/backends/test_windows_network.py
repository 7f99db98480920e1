"""Making the node's network, and living through the outage that it causes."""

import json
from ipaddress import ip_address

import pytest

import hns
from flannel.errors import FlannelError, SetupError
from hns.testing import documents
from hns.testing.host import ADDRESS, METADATA, Adapter, MemoryHost, Route
from tests.simulator import model
from tests.support.windows_node import BRIDGE, OVERLAY, UNDERLAY, peer

BOTH = pytest.mark.parametrize("config", [OVERLAY, BRIDGE], ids=["vxlan", "host-gw"])
STATIC = [
    Route(2, "198.51.100.0/24", "192.0.2.254", 7),
    Route(2, METADATA, "0.0.0.0"),
    Route(2, "2001:db8::/32", "fe80::1"),
]


def static_routes(sim):
    index = sim.host.index_of(ADDRESS)
    return {r._replace(ifindex=2) for r in sim.host.routes if r.ifindex == index} & set(STATIC)


@BOTH
@pytest.mark.parametrize("name", ["Ethernet0 2", "イーサネット 🌐"])
def test_the_adapter_that_has_the_nodes_address_is_named_exactly(start, sim, config, name):
    sim.host.adapters = {1: Adapter("Ethernet0", ["198.51.100.5"]), 2: Adapter(name, [ADDRESS])}
    start(config).reconcile()
    (network,) = sim.all("Network")
    assert documents.settings(network, "NetAdapterName") == [{"NetworkAdapterName": name}]


@BOTH
def test_the_outage_is_waited_out_and_lost_routes_return(start, sim, config):
    sim.host.routes += STATIC
    sim.host.is_slow, node = True, start(config)
    on_disk = []
    sim.before("HcnCreate|HNSCall POST", lambda: on_disk.append(node.routes_file.read_text()))
    for _ in range(2):
        with pytest.raises(FlannelError, match=r"waiting for HNS.*no adapter has 192\.0\.2\.10"):
            node.reconcile(peer(2))
    assert (METADATA in on_disk[0], f"{ADDRESS}/32" in on_disk[0]) == (True, False)
    assert (node.redials, len(sim.all("Network"))) == (0, 1)

    sim.host.end_outage()
    node.reconcile(peer(2))
    node.reconcile(peer(2))

    assert sim.host.index_of(ADDRESS) != 2
    assert static_routes(sim) == set(STATIC)
    assert node.redials == 1
    assert [each["restored"] for each in json.loads(node.routes_file.read_text())["routes"]] == [
        True
    ] * 3


def test_a_network_without_its_management_address_is_waited_for_and_made_once(start, sim):
    sim.queries_until_up = 2
    with pytest.raises(FlannelError, match="no management address"):
        start().reconcile()
    start().reconcile()
    assert sim.writes().count("HcnCreateNetwork") == 1


def test_a_daemon_that_restarts_in_the_outage_restores_from_disk(start, sim):
    sim.host.routes += STATIC
    sim.host.is_slow = True
    with pytest.raises(FlannelError):
        start().reconcile()
    saved = start().saved
    assert not saved.restore()
    sim.host.end_outage()
    sim.host.routes.clear()
    assert saved.restore()
    assert sim.host.next_hops()["0.0.0.0/0"] == "192.0.2.1"
    assert static_routes(sim) == set(STATIC)


def test_routes_lost_late_still_return_and_are_then_forgotten(start, sim, clock):
    sim.add_network("External", "Overlay", "192.168.255.0/30")
    sim.follow()
    index, node = sim.host.index_of(ADDRESS), start()
    sim.host.routes.append(Route(index, METADATA, "0.0.0.0"))
    node.reconcile()
    sim.host.routes.pop()
    node.reconcile()
    assert METADATA in sim.host.next_hops()
    clock(61)
    node.reconcile()
    sim.host.routes.pop()
    node.reconcile()
    assert METADATA not in sim.host.next_hops()
    assert not node.routes_file.exists()


def test_a_route_that_cannot_be_restored_is_named_and_tried_again(start, sim, caplog):
    sim.host.routes += STATIC
    sim.fail("CreateIpForwardEntry2", 87)
    node = start()
    with pytest.raises(FlannelError, match=f"still lacks the route to {METADATA}"):
        node.reconcile()
    assert f"cannot restore the host's route to {METADATA}" in caplog.text
    node.reconcile()
    assert static_routes(sim) == set(STATIC)


def test_no_network_is_made_if_the_routes_cannot_be_saved(start, sim):
    node = start()
    node.routes_file.mkdir()
    with pytest.raises(OSError, match=r"routes\.json"):
        node.reconcile()
    assert sim.writes() == []


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"routes": [{"dst": "x"}]})])
def test_an_unreadable_file_of_routes_is_named_and_blocks_nothing(start, tmp_path, caplog, content):
    (tmp_path / "subnet.routes.json").write_text(content)
    start().reconcile()
    assert "no routes can be restored from" in caplog.text


@BOTH
def test_after_hns_restarts_everything_returns(start, sim, config):
    sim.host.routes += STATIC
    node = start(config)
    node.reconcile(peer(2))
    (before,), hops = sim.all("Network"), sim.host.next_hops()
    sim.restart()
    node.reconcile(peer(2))
    (after,) = sim.all("Network")
    assert documents.settings(after, "RemoteSubnetRoute") == documents.settings(
        before, "RemoteSubnetRoute"
    )
    assert (after["Ipams"], sim.host.next_hops(), node.redials) == (before["Ipams"], hops, 2)


@pytest.mark.parametrize("step", ["HcnEnumerateNetworks", "HcnOpenNetwork", "HcnQueryNetwork"])
def test_nothing_is_created_on_the_strength_of_a_failed_look_up(start, sim, step):
    sim.add_network("flannel.4096", "Overlay")
    sim.fail(step, model.RPC_UNAVAILABLE)
    with pytest.raises(hns.UnavailableError):
        start().reconcile()
    assert sim.writes() == []


@BOTH
def test_a_mismatched_network_is_replaced_only_once_it_has_no_pods(start, sim, config):
    sim.host = MemoryHost("Ethernet")
    old = sim.add_network(config.name, "L2Bridge", "10.244.9.0/24")
    sim.add_endpoint("", old, "10.244.2.2", Flags=1)
    sim.add_endpoint(f"{config.name}_ep", old, "10.244.9.2")
    sim.add_endpoint("pod", old, "10.244.9.3")
    sim.follow()
    sim.host.routes += [route._replace(ifindex=sim.host.index_of(ADDRESS)) for route in STATIC]
    with pytest.raises(SetupError, match=r"10\.244\.9\.0/24.*10\.244\.1\.0/24.*1 endpoints"):
        start(config).reconcile()
    assert sim.writes() == []
    sim.objects["Endpoint"].popitem()
    start(config).reconcile()
    (network,) = sim.all("Network")
    assert documents.subnets(network)[0]["IpAddressPrefix"] == "10.244.1.0/24"
    assert documents.settings(network, "NetAdapterName") == [{"NetworkAdapterName": "Ethernet"}]
    assert static_routes(sim) == set(STATIC)


def test_a_restored_route_returns_after_a_reboot_and_no_other_does(start, sim):
    sim.host.routes += STATIC
    node = start(BRIDGE)
    node.reconcile()
    sim.host.routes.append(Route(sim.host.index_of(ADDRESS), "203.0.113.0/24", "192.0.2.9"))
    node.reconcile()
    sim.host.routes = [route for route in sim.host.routes if route.destination == "0.0.0.0/0"]
    start(BRIDGE).reconcile()
    assert (static_routes(sim), len(sim.host.routes)) == (set(STATIC), 4)


def test_routes_return_before_the_network_is_up(start, sim):
    sim.host.routes += STATIC
    sim.queries_until_up, node = 99, start()
    for _ in range(2):
        with pytest.raises(FlannelError, match="no management address"):
            node.reconcile()
    assert static_routes(sim) == set(STATIC)


def test_an_address_that_moves_later_brings_its_routes_and_a_new_connection(start, sim):
    sim.host.routes += STATIC
    node = start()
    node.reconcile()
    sim.host._move(sim.host.index_of(ADDRESS), 77, Adapter("vEthernet (eth0) 2", [ADDRESS]))
    node.reconcile()
    assert (static_routes(sim), node.redials) == (set(STATIC), 2)


@pytest.mark.parametrize("change", [{"IsolationId": 4097}, {"NextHop": "10.244.1.9"}])
def test_a_network_with_another_vni_or_gateway_is_replaced(start, sim, change):
    start().reconcile()
    (before,), (network,) = sim.all("Network"), sim.objects["Network"].values()
    (subnet,) = documents.subnets(network)
    (subnet["Routes"][0] if "NextHop" in change else subnet["Policies"][0]["Settings"]).update(
        change
    )
    start().reconcile()
    assert sim.all("Network")[0]["Ipams"] == before["Ipams"]


def test_the_same_subnet_under_an_earlier_name_is_refused(start, sim):
    start().reconcile()
    writes = sim.writes()
    with pytest.raises(SetupError, match=r"flannel\.4096 is Overlay.*overlaps 10\.244\.1\.0/24"):
        start(BRIDGE).reconcile()
    assert sim.writes() == writes


def test_a_network_bound_to_an_address_that_the_node_has_lost_is_replaced(start, sim, clock):
    start(BRIDGE).reconcile()
    sim.host.adapters[sim.host.index_of(ADDRESS)].addresses[0] = "192.0.2.77"
    node, moved = start(BRIDGE), UNDERLAY._replace(address=ip_address("192.0.2.77"))
    for _ in range(2):
        with pytest.raises(FlannelError, match=r"no adapter has 192\.0\.2\.10"):
            node.reconcile(underlay=moved)
        clock(61)
    node.reconcile(underlay=moved)
    bound = documents.settings(sim.all("Network")[0], "ProviderAddress")
    assert bound == [{"ProviderAddress": "192.0.2.77"}]
