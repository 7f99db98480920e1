from ipaddress import ip_network

import pytest

import hns
from hns.policies import to_v1, to_v2
from tests.support.calls import v2

NET = "10.96.0.0/12"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            {"Type": "OutBoundNAT", "ExceptionList": [NET], "VIP": "10.0.0.1"},
            v2("OutBoundNAT", Exceptions=[NET], VirtualIP="10.0.0.1"),
        ),
        (
            {"type": "outboundnat", "settings": {"exceptionList": [NET]}},
            v2("OutBoundNAT", Exceptions=[NET]),
        ),
        (
            {"Type": "ROUTE", "DestinationPrefix": NET, "NeedEncap": True},
            v2("SDNRoute", DestinationPrefix=NET, NeedEncap=True),
        ),
        (v2("SDNROUTE", destinationPrefix=NET), v2("SDNRoute", DestinationPrefix=NET)),
        ({"Type": "PA", "PA": "192.0.2.1"}, v2("ProviderAddress", ProviderAddress="192.0.2.1")),
        (
            {"Type": "NAT", "Protocol": "UDP", "InternalPort": 53, "ExternalPortReserved": True},
            v2("PortMapping", Protocol=17, InternalPort=53, Flags=4),
        ),
        (
            {"Type": "ACL", "Action": "Block", "Protocol": 6, "LocalPort": 80, "RemotePort": 0},
            v2("ACL", Action="Block", Protocols="6", LocalPorts="80"),
        ),
        ({"Type": "ACL", "Protocol": 256, "LocalPort": 256}, v2("ACL", LocalPorts="256")),
        ({"Type": "PROXY", "ExceptionList": [NET]}, v2("L4Proxy", Exceptions=[NET])),
        ({"Type": "QOS", "Rate": 1}, v2("QOS", Rate=1)),
        (v2("Future", anyThing={"deep": 0}), v2("Future", anyThing={"deep": 0})),
    ],
)
def test_either_spelling_becomes_v2(written, expected):
    assert to_v2(written).to_json() == expected


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ({"Settings": {}}, "needs a .Type"),
        ({"Type": "ACL", "Settings": [1]}, "must be an object"),
        ({"Type": "ACL", "ServiceName": "web"}, "ServiceName exists only"),
        ({"Type": "ACL", "Action": "Allow", "LocalPorts": []}, "LocalPorts: .* as everything"),
        ({"Type": "NAT", "Protocol": "quic"}, "'quic' is not a protocol"),
        (v2("OutBoundNAT", Exceptions=[NET]) | {"ExceptionList": ["10.0.0.0/8"]}, "given twice"),
    ],
)
def test_what_cannot_be_translated_is_refused(written, problem):
    with pytest.raises(ValueError, match=problem):
        to_v2(written)


def test_a_built_policy_is_spelt_as_hns_wants():
    acl = hns.policy(
        "ACL",
        Action="Block",
        Protocols=["tcp", 17],
        RemoteAddresses=[ip_network("10.0.0.0/8"), "192.0.2.1"],
        LocalPorts=80,
        Id=None,
    )
    assert acl.settings == {
        "Action": "Block",
        "Protocols": "6,17",
        "RemoteAddresses": "10.0.0.0/8,192.0.2.1",
        "LocalPorts": "80",
    }
    nat = hns.policy("OutBoundNAT", Exceptions=ip_network("10.0.0.0/8"))
    assert nat.settings == {"Exceptions": ["10.0.0.0/8"]}


@pytest.mark.parametrize(
    ("policy_type", "settings", "named"),
    [
        ("Acl", {}, "'Acl' is not one of ACL"),
        ("OutBoundNAT", {"ExceptionList": []}, "has no ExceptionList; it has Exceptions"),
        ("ACL", {"Action": "Deny"}, "ACL.Action: 'Deny' is not one of"),
        ("RemoteSubnetRoute", {"IsolationId": 70000}, "IsolationId: 70000 is not from 0"),
        ("SDNRoute", {"NeedEncap": "yes"}, "NeedEncap: 'yes' is not of type bool"),
    ],
)
def test_a_mistake_in_a_built_policy_is_named(policy_type, settings, named):
    with pytest.raises(ValueError, match=named):
        hns.policy(policy_type, **settings)


@pytest.mark.parametrize(
    "body",
    [
        {"Type": "OutBoundNAT", "ExceptionList": ["10.0.0.0/8"], "VIP": "192.0.2.1"},
        {"Type": "NAT", "Protocol": "sctp", "InternalPort": 1, "ExternalPortReserved": True},
        {"Type": "ACL", "Protocols": "6", "LocalPorts": "80,443", "Action": "Allow"},
        {"Type": "PROXY", "Port": "80", "ExceptionList": ["10.0.0.1"], "OutboundNat": True},
        {"Type": "QOS", "MaximumOutgoingBandwidthInBytes": 9},
    ],
)
def test_a_v1_policy_survives_the_round_trip(body):
    assert to_v1(to_v2(body)) == body


@pytest.mark.parametrize("empty", [[], (), frozenset(), {}.keys(), iter([]), "", " ", [""], [None]])
@pytest.mark.parametrize(
    "name", ["RemoteAddresses", "LocalAddresses", "RemotePorts", "LocalPorts", "Protocols"]
)
def test_an_empty_condition_is_refused_since_it_would_match_everything(name, empty):
    for policy_type in ("ACL", "NetworkACL"):
        with pytest.raises(ValueError, match=f"{policy_type}.{name}: .* as everything"):
            hns.policy(policy_type, Action="Allow", **{name: empty})


@pytest.mark.parametrize(
    ("policy_type", "settings"),
    [
        ("ACL", {"LocalPorts": 0}),
        ("ACL", {"RemoteAddresses": "10.0.0.1,"}),
        ("TierAcl", {"TierAclRules": [{"TierAclRuleAction": "Allow", "RemoteAddresses": []}]}),
        ("L4WFPPROXY", {"FilterTuple": {}}),
        ("L4WFPPROXY", {"FilterTuple": {"RemotePorts": ""}}),
        ("L4Proxy", {"Destination": ""}),
        ("OutBoundNAT", {"Destinations": []}),
    ],
)
def test_so_are_its_relatives(policy_type, settings):
    with pytest.raises(ValueError, match="as everything"):
        hns.policy(policy_type, **settings)


def test_an_empty_list_that_means_none_is_kept():
    assert hns.policy("OutBoundNAT", Exceptions=[]).settings == {"Exceptions": []}
    assert hns.policy("SetPolicy", Values=[]).settings == {"Values": ""}


@pytest.mark.parametrize(
    ("name", "value", "sent"),
    [
        ("LocalPorts", [80, " 443", "8000 - 8080"], "80,443,8000-8080"),
        ("LocalPorts", range(8000, 8081), "8000-8080"),
        ("LocalPorts", range(80, 85, 2), "80,82,84"),
        ("Protocols", "tcp, UDP", "6,17"),
        (
            "RemoteAddresses",
            "10.0.0.1, 2001:DB8::/32,0.0.0.0/0",
            "10.0.0.1,2001:db8::/32,0.0.0.0/0",
        ),
        ("RemoteAddresses", "10.0.0.4-10.0.0.9", "10.0.0.4/30,10.0.0.8/31"),
        ("RemoteAddresses", hns.policy("SetPolicy", Id="web", PolicyType="IPSET"), "web"),
    ],
)
def test_a_condition_is_sent_with_the_meaning_that_it_was_given(name, value, sent):
    assert hns.policy("ACL", **{name: value}).settings == {name: sent}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("LocalPorts", each) for each in (65536, -1, "http", "90-80", "80-", 8.0, True, b"80")),
        *(("RemotePorts", each) for each in ("1-70000", "80 443", "0-0", range(5, 5), {80: 90})),
        *(("RemoteAddresses", each) for each in ("10.0.0.256", "web", "10.0.0.1/8", "0.0.0.0", 5)),
        *(("LocalAddresses", each) for each in ("10.0.0.9-10.0.0.1", "::1-10.0.0.1", "fe80::1%3")),
        *(("Protocols", each) for each in (256, "quic", True, -6)),
        *(("Priority", each) for each in (0, 65536, "200", True)),
    ],
)
def test_a_value_that_would_mean_something_else_is_refused_wherever_it_stands(name, value):
    for policy_type, settings in [
        ("ACL", {name: value}),
        ("TierAcl", {"TierAclRules": [{name: value}]}),
        ("L4WFPPROXY", {"FilterTuple": {name: value}}),
    ]:
        with pytest.raises(ValueError, match=f"^{policy_type}.*{name}: "):
            hns.policy(policy_type, **settings)


@pytest.mark.parametrize(
    ("policy_type", "settings", "named"),
    [
        ("ACL", {"Protocols": "tcp,icmpv4", "LocalPorts": 80}, "LocalPorts: protocol 1 has no"),
        ("PortMapping", {"Protocol": "icmpv4"}, "Protocol: 'icmpv4' has no ports"),
        ("PortMapping", {"ExternalPort": 0}, "ExternalPort: 0 is not from 1"),
        ("SetPolicy", {"PolicyType": "IPSET", "Values": ["10.0.0"]}, "Values: "),
        ("TierAcl", {"TierAclRules": [{"RemoteAdresses": "10.0.0.1"}]}, "has no RemoteAdresses"),
        ("RemoteSubnetRoute", {"DistributedRouterMacAddress": "0e:2a"}, "is not a MAC"),
        ("VLAN", {"IsolationId": 4095}, "IsolationId: 4095"),
    ],
)
def test_other_settings_are_checked_too(policy_type, settings, named):
    with pytest.raises(ValueError, match=named):
        hns.policy(policy_type, **settings)
