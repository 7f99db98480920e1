"""The fuzzer's samples, and the inputs that have broken a parser."""

import json

import pytest

import hns
from flannel.stores import etcd_format
from tests.support import parsers
from tests.support.calls import encode, v2


@pytest.mark.parametrize("parser", parsers.SAMPLES, ids=lambda parser: parser.__name__)
def test_no_sample_or_part_of_one_breaks_its_parser(parser):
    for sample in map(encode, parsers.SAMPLES[parser]):
        for length in (len(sample), len(sample) - 1, len(sample) // 2, 0):
            assert parser(sample[:length]) is None  # It makes its own assertions.


def answering(document):
    client = hns.Client()
    client._native.call = lambda *_: document if isinstance(document, str) else json.dumps(document)
    return client


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        ("endpoint_summaries", {"Success": True, "Output": {"Major": 13}}),
        ("endpoint_summaries", {"Success": True, "Output": [None]}),
        ("version", {"Success": True, "Output": {"Major": "13"}}),
        ("version", {"Success": False, "ErrorCode": float("inf")}),
        ("networks", [5]),
        pytest.param("networks", "[" * 100_000, id="deep"),
    ],
)
def test_an_hns_reply_of_the_wrong_shape_is_an_hns_error(method, reply):
    with pytest.raises(hns.HnsError, match=r"unreadable reply|0x80004005"):
        getattr(answering(reply), method)()


def test_an_odd_value_in_an_hns_object_reads_as_unset():
    subnets = [{"Policies": [v2("VSID", IsolationId=[])]}]
    document = {"Flags": float("inf"), "Ipams": [{"Subnets": subnets}]}
    network = hns.Network.from_json(
        document | {"Policies": [v2("ProviderAddress", ProviderAddress="soon")]}
    )
    assert (network.flags, network.provider_address, network.subnets[0].vni) == (0, None, None)
    assert hns.Namespace.from_json({"Resources": [{"Type": "Endpoint"}]}).endpoint_ids == []


def test_hns_keys_match_in_any_case_as_in_hcsshim():
    assert answering({"success": True, "output": {"major": 9, "minor": 2}}).version() == (9, 2)
    policy = v2("ProviderAddress", provideraddress="192.0.2.1")
    assert str(hns.Network.from_json({"Policies": [policy]}).provider_address) == "192.0.2.1"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"PublicIP": "192.0.2.1", "publicip": "192.0.2.2"}, "PublicIP: given twice"),
        ({"BackendData": {"VNI": float("nan")}}, "NaN is not a finite number"),
        ({"BackendData": "x" * 9000}, "larger than the limit of 8 KiB"),
        (b'{"BackendData":' + b"[" * 990 + b"]" * 990 + b"}", "nested more than 64 deep"),
    ],
    ids=["ambiguous", "NaN", "large", "deep"],
)
def test_a_bad_etcd_value_is_that_peers_fault_alone(value, reason):
    lease = etcd_format.parse("10.244.2.0-24", encode(value))
    assert (str(lease.ipv4.subnet), reason in lease.backend_type) == ("10.244.2.0/24", True)
