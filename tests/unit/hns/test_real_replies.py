"""Replies of real HNS, from public reports, through our parsers; and the facts that they show."""

import json
import re
from ipaddress import ip_address
from uuid import UUID, uuid4

import pytest

import hns
from hns.schema import NetworkSummary
from hns.testing.service import Outcome
from tests.support.tools import corpus_files

ERRORS = {
    0x803B0001: hns.NotFoundError,
    0x80071392: hns.AlreadyExistsError,
    0x803B0010: hns.AlreadyExistsError,
}


def documents_in(path):
    """JSON, or PowerShell's `Name : value` lists."""
    if path.suffix == ".json":
        return found if isinstance(found := json.loads(path.read_text()), list) else [found]
    blocks = path.read_text().strip().split("\n\n")
    return [dict(re.findall(r"^(\w+) *: ?(.*)", block, re.M)) for block in blocks]


@pytest.fixture
def answer(sim, monkeypatch):
    """Has the DLL give this outcome for one function."""
    dispatch = sim._dispatch

    def set_up(name, outcome):
        def answering(function, args):
            return outcome if function == name else dispatch(function, args)

        monkeypatch.setattr(sim, "_dispatch", answering)

    return set_up


def succeeding(output):
    return Outcome(text=json.dumps({"Success": True, "Output": output}))


def as_text(value):
    return None if value is None else str(value).lower()


def check_error(record, client, answer):
    text, code = json.dumps(record), record["ErrorCode"]
    for function, outcome, call in (
        ("HNSCall", Outcome(text=text), client.version),
        ("HNSCall", Outcome(code - 2**32, text=text), client.version),
        ("HNSCall", Outcome(0x80004005 - 2**32, text=text), client.version),
        ("HcnEnumerateNetworks", Outcome(code - 2**32, error=text), client.networks),
    ):
        answer(function, outcome)
        with pytest.raises(hns.HnsError) as raised:
            call()
        assert (type(raised.value), raised.value.code) == (ERRORS.get(code, hns.HnsError), code)
        assert str(raised.value).endswith(record["Error"].strip())


def check_v1_network(document, client, answer):
    document = document.get("Output", document)
    answer("HNSCall", succeeding(document))
    read = client.v1.network(uuid4())
    assert (read.id, read.name) == (UUID(document["ID"]), document["Name"])
    assert as_text(read.management_ip) == document.get("ManagementIP")
    assert read.router_mac == document.get("DrMacAddress", "")


def check_v1_endpoint(document, client, answer):
    document = {"ID": str(uuid4())} | document  # One recording is a fragment without its top.
    answer("HNSCall", succeeding([document]))
    (read,) = client.endpoint_summaries()
    assert list(map(as_text, (read.id, read.network_id, read.ipv4, read.ipv4_gateway))) == [
        as_text(document.get(key))
        for key in ("ID", "VirtualNetwork", "IPAddress", "GatewayAddress")
    ]
    assert read.is_remote == document.get("IsRemoteEndpoint", False)
    assert read.is_attached == (document.get("State") == 2)
    assert ",".join(read.as_endpoint().dns.search) == document.get("DNSSuffix", "")
    for policy in document.get("Policies", []):
        assert hns.policies.to_v1(hns.policies.to_v2(policy)) == policy


def check_v1_other(document, client, answer):
    """We have no type for these: `v1.call` hands them over whole."""
    answer("HNSCall", succeeding([document]))
    assert client.v1.call("GET", "/namespaces") == [document]
    assert hns.Namespace.from_json(document).id == UUID(document["ID"])


def check_v2_network(document, client, answer):
    read = hns.Network.from_json(document)
    (subnet,) = document["Ipams"][0]["Subnets"]
    assert (read.name, read.type, read.flags) == tuple(map(document.get, ("Name", "Type", "Flags")))
    assert str(read.subnets[0].prefix) == subnet["IpAddressPrefix"]
    assert str(read.subnets[0].gateway) == subnet["Routes"][0]["NextHop"]
    assert (read.subnets[0].vni, read.provider_address) == (None, None)
    assert read.to_json()["Health"] == document["Health"]


def check_v2_balancer(document, client, answer):
    assert hns.LoadBalancer.from_json(document).extra.keys() == {"SchemaVersion"}
    assert hns.LoadBalancer.from_json(document).to_json() == document


CHECKS = {
    "v[12]-error": check_error,
    "v1-network": check_v1_network,
    "v1-endpoint": check_v1_endpoint,
    "v1-(namespaces|policy-list)": check_v1_other,
    "v2-network": check_v2_network,
    "v2-load-balancer": check_v2_balancer,
}


@pytest.mark.parametrize("path", corpus_files("recorded/hns-real/v*"))
def test_a_real_reply_is_read(path, client, answer):
    (check,) = (each for pattern, each in CHECKS.items() if re.match(pattern, path.name))
    documents = documents_in(path)
    assert documents
    for document in documents:
        check(document, client, answer)


def test_a_v1_failure_keeps_its_text_whether_or_not_the_hresult_fails(client, answer):
    check_error(
        {"Success": False, "Error": "Kein Adapter. ", "ErrorCode": 0x803B0006}, client, answer
    )


def test_a_bridges_address_is_read_from_whichever_api_has_it(sim, client):
    sim.add_network("cbr0", "L2Bridge")
    (network,) = client.networks()
    assert network.provider_address == client.network(network.id).provider_address
    assert network.provider_address == ip_address("192.0.2.10")
    assert bool(network.policies_of("ProviderAddress")) != sim.behaviour.bridge_address_is_v1_only
    assert "ManagementIP" not in str(network.to_json())


def test_an_overlays_mac_is_read_from_v1_if_v2_lacks_it(sim, client, answer):
    sim.add_network("flannel.4096", "Overlay")["Policies"].pop()
    answer("HNSCall", succeeding({"DrMacAddress": "00-15-5D-01-02-03"}))
    (network,) = client.networks()
    assert network.summary == NetworkSummary(id=network.id, router_mac=network.router_mac)
    assert network.router_mac == "00-15-5D-01-02-03"


def test_update_is_taken_and_loses_no_other_policy(sim, client):
    network = sim.add_network("cbr0", "L2Bridge")
    route = hns.policy("SDNRoute", DestinationPrefix="10.96.0.0/12")
    old, new = (
        hns.policy("OutBoundNAT", Exceptions=each) for each in ("10.1.0.0/16", "10.2.0.0/16")
    )
    pod = client.create_endpoint(
        hns.Endpoint(network_id=UUID(network["ID"]), policies=[old, route])
    )

    def change(policies):
        return [new if each == old else each for each in policies]

    for _ in range(2):
        assert client.update_endpoint(pod.id, change).policies[:2] == [new, route]
    assert sim.writes().count("HcnModifyEndpoint") == 1
    client.modify_endpoint(pod.id, "Update", [old])
    assert (route in client.endpoint(pod.id).policies) == sim.behaviour.update_keeps_other_types


def test_an_unknown_top_level_key_is_refused(client):
    with pytest.raises(hns.HnsError, match=r"0x803B001B.*Compartment,UnknownField"):
        client.create_namespace(hns.Namespace(extra={"Compartment": 1}))
