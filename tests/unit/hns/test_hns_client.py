import ctypes
import json
from ipaddress import ip_address, ip_network
from uuid import UUID

import pytest

import hns
from hns.errors import check
from hns.testing import service
from hns.testing.dll import loader
from hns.testing.host import Adapter
from tests.simulator import model

ACL = hns.Policy("ACL", {"Action": "Block", "Direction": "In"})


def lifecycle(client):
    route = hns.Route(next_hop=ip_address("10.9.0.1"), destination=ip_network("0.0.0.0/0"))
    ipams = [hns.Ipam(subnets=[hns.Subnet(prefix=ip_network("10.9.0.0/24"), routes=[route])])]
    network = client.create_network(hns.Network(name="réseau 网", type="L2Bridge", ipams=ipams))
    client.modify_network(network.id, "Add", [hns.Policy("HostRoute")])
    namespace = client.create_namespace(hns.Namespace())
    endpoint = client.create_endpoint(hns.Endpoint(name="web", network_id=network.id))
    client.modify_endpoint(endpoint.id, "Add", [ACL])
    with client.open_namespace(namespace.id) as opened:
        opened.add_endpoint(endpoint.id)
        assert client.namespace(namespace.id).endpoint_ids == [endpoint.id]
        (found,) = client.endpoints("web")
        assert (found.namespace_id, found.policies_of("ACL")) == (namespace.id, [ACL])
        opened.remove_endpoint(endpoint.id)
    assert [each.ipv4 for each in client.endpoint_summaries()] == [ip_address("10.9.0.100")]
    assert [each.id for each in client.networks("réseau 网")] == [network.id]
    assert client.network(network.id).provider_address == ip_address(model.MANAGEMENT_IP)
    assert [each.id for each in client.namespaces()] == [namespace.id]
    assert client.version() == (13, 3)
    port = hns.LoadBalancerPort(protocol=6, internal_port=80, external_port=8080)
    vips = [ip_address("10.96.0.5")]
    wanted = hns.LoadBalancer(endpoint_ids=[endpoint.id], frontend_vips=vips, ports=[port])
    balancer = client.create_load_balancer(wanted)
    assert (balancer.endpoint_ids, balancer.frontend_vips, balancer.ports) == (
        [endpoint.id],
        vips,
        [port],
    )
    assert client.load_balancers() == [client.load_balancer(balancer.id)]
    client.delete_load_balancer(balancer.id)
    client.delete_endpoint(endpoint.id)
    client.delete_namespace(namespace.id)
    client.delete_network(network.id)


def test_objects_are_created_read_changed_and_deleted(client, sim):
    lifecycle(client)
    assert not any(sim.objects.values())


def test_a_failure_at_any_call_is_raised_and_leaks_nothing(client, sim):
    lifecycle(client)
    for skip in range(sum(not call.startswith("HcnClose") for call in sim.calls)):
        faulty = model.Hns()
        faulty.behaviour = sim.behaviour
        faulty.fail("", model.RPC_UNAVAILABLE, skip=skip)
        with pytest.raises(hns.UnavailableError):
            lifecycle(hns.Client(loader(faulty)))
        assert faulty.leaks() == []


def test_a_handle_that_comes_with_an_error_record_is_closed(client, sim, monkeypatch):
    network = sim.add_network("cbr0", "L2Bridge")
    opener = sim._open
    monkeypatch.setattr(sim, "_open", lambda *args: opener(*args)._replace(error='{"Error":"odd"}'))
    with pytest.raises(hns.HnsError, match="odd"):
        client.network(UUID(network["ID"]))
    assert sim.calls == ["HcnOpenNetwork", "HcnCloseNetwork"]


@pytest.mark.parametrize("step", ["HcnOpenNetwork", "HcnQueryNetworkProperties"])
def test_a_listing_survives_an_object_vanishing(client, sim, step):
    first, _ = sim.add_network("one", "NAT"), sim.add_network("two", "NAT")
    sim.before(step, lambda: sim.objects["Network"].pop(UUID(first["ID"])))
    assert [network.name for network in client.networks()] == ["two"]


def test_a_name_matches_exactly_however_loose_hns_is(client, sim):
    sim.add_network("CBR0", "L2Bridge")
    assert client.networks("cbr0") == []


def test_an_unreadable_reply_is_an_error_not_an_empty_list(client, sim, monkeypatch):
    monkeypatch.setattr(sim, "_enumerate", lambda *_: service.Outcome(text="{oops"))
    with pytest.raises(hns.HnsError, match="unreadable reply"):
        client.networks()


@pytest.mark.parametrize(
    ("hresult", "record_code", "expected"),
    [
        (0x80070490, None, hns.NotFoundError),
        (0x803B0002, 0x803B0002, hns.NotFoundError),
        (0, 0x803B0001, hns.NotFoundError),
        (0x80004005, 0x803B0012, hns.AlreadyExistsError),
        (0x800706D9, None, hns.UnavailableError),
        (0x800706BA, 0x80070490, hns.UnavailableError),
        (0x803B0006, None, hns.HnsError),
        (0x80004005, None, hns.HnsError),
    ],
)
def test_errors_are_typed_by_code_never_by_text(hresult, record_code, expected):
    record = json.dumps({"Error": "Element not found.", "ErrorCode": record_code})
    with pytest.raises(hns.HnsError) as caught:
        check("HcnOpenNetwork", ctypes.c_int32(hresult).value, record)
    assert type(caught.value) is expected


def test_unknown_fields_and_unreadable_values_survive_a_round_trip():
    document = {
        "Name": "web",
        "Novelty": {"Deep": [1]},
        "IpConfigurations": [{"IpAddress": "<nil>", "Extra": True}],
        "Policies": [{"Type": "Future", "Settings": {"A": 0}, "Version": 2}],
    }
    endpoint = hns.Endpoint.from_json(document)
    assert endpoint.ip_configs[0].address is None
    assert endpoint.to_json() == document


def test_omitted_and_zero_values_read_as_hns_means_them():
    assert hns.Network.from_json({"name": "nat"}) == hns.Network(name="nat", type="NAT")
    assert hns.Endpoint.from_json({"HostComputeNamespace": str(UUID(int=0))}).namespace_id is None


def test_without_windows_the_error_names_the_dll():
    with pytest.raises(hns.HnsError, match=r"computenetwork\.dll"):
        hns.Client().networks()


def test_dsr_follows_the_backports():
    versions = [(9, 2), (9, 3), (10, 1), (10, 2), (13, 3)]
    assert [hns.Version(*each).supports("DSR") for each in versions] == [
        False,
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("feature", "has", "lacks"),
    [
        ("DualStack", [(11, 10), (13, 3)], [(9, 5), (11, 9)]),
        ("L4Proxy", [(9, 5), (10, 5), (12, 1), (13, 1)], [(9, 4), (10, 4), (11, 10), (13, 0)]),
        ("NetworkACL", [(15, 0)], [(13, 3)]),
    ],
)
def test_features_by_version(feature, has, lacks):
    assert [each for each in has + lacks if hns.Version(*each).supports(feature)] == has


def test_a_trace_has_every_request_and_reply(sim):
    lines = []
    with pytest.raises(hns.NotFoundError):
        hns.Client(loader(sim), trace=lines.append).network(UUID(int=7))
    request, reply = lines
    assert request == f"HNS > HcnOpenNetwork {UUID(int=7)}"
    code = "0x80070490" if sim.behaviour.has_one_not_found_code else "0x803B0001"
    assert reply.startswith(f'HNS < {code} {{"Success": false')


def test_adapters_beyond_the_first_buffer_are_listed(client, sim):
    sim.host.adapters = {n: Adapter(f"vEthernet ({n})", [f"10.0.{n}.1"]) for n in range(1, 99)}
    assert client.host.adapter_with(ip_address("10.0.98.1")).name == "vEthernet (98)"
    sim.host.tentative.add("10.0.98.1")
    assert client.host.adapter_with(ip_address("10.0.98.1")) is None


def test_the_simulator_notices_bad_requests_and_leaks():
    sim = model.Hns()
    network = sim.add_network("cbr0", "L2Bridge")
    sim.call("HcnOpenNetwork", UUID(network["ID"]))
    sim.call("HcnEnumerateNetworks", '{"Flavour": 1}')
    violation, handle, strings = sim.leaks()
    assert "unknown key Flavour" in violation
    assert (handle[0], strings) == ("Network", "1 strings")
