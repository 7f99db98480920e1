"""Properties of policy translation between HNS's APIs, and of results between CNI's versions."""

import json
from ipaddress import ip_interface

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hns
from cni import plugins, request, result
from cni.config import Field
from cni.result import VERSIONS, Dns, Interface, IpConfig, Result, Route
from hns.policies import PROTOCOLS, to_v1, to_v2
from tests.support.calls import environment, policies, v2
from tests.support.properties import repeatable


def lists(items):
    return st.lists(items, max_size=3)


def with_any_length(address):
    return st.integers(0, address.max_prefixlen).map(lambda n: ip_interface((address, n)))


words, ports = st.text("abc-.", min_size=1, max_size=4), st.integers(1, 65535)
ipv4 = st.ip_addresses(v=4).map(str)
interfaces = st.ip_addresses().flatmap(with_any_length)
prefixes = interfaces.map(lambda each: each.network)
some_prefixes = st.lists(prefixes.map(str), min_size=1, max_size=3)
gateways = st.none() | st.ip_addresses()

# hcsshim's names: the v2 type, the v1 type, and each setting's v2 name, v1 name and values.
SPELLINGS = {
    ("OutBoundNAT", "OutBoundNAT"): [
        ("Exceptions", "ExceptionList", some_prefixes),
        ("VirtualIP", "VIP", ipv4),
        ("Destinations", "Destinations", st.lists(ipv4, min_size=1, max_size=2)),
        ("MaxPortPoolUsage", "MaxPortPoolUsage", ports),
    ],
    ("SDNRoute", "ROUTE"): [
        ("DestinationPrefix", "DestinationPrefix", prefixes.map(str)),
        ("NextHop", "NextHop", ipv4),
        ("NeedEncap", "NeedEncap", st.just(True)),
    ],
    ("ProviderAddress", "PA"): [("ProviderAddress", "PA", ipv4)],
    ("PortMapping", "NAT"): [
        ("Protocol", "Protocol", st.integers(1, 255)),
        ("InternalPort", "InternalPort", ports),
        ("ExternalPort", "ExternalPort", ports),
    ],
    ("ACL", "ACL"): [
        ("Protocols", "Protocols", st.sampled_from(["6", "6,17"])),
        ("LocalPorts", "LocalPorts", ports.map(str)),
        ("RemotePorts", "RemotePorts", st.just("80-90")),
    ],
    ("L4Proxy", "PROXY"): [
        ("Port", "Port", ports.map(str)),
        ("Exceptions", "ExceptionList", st.lists(ipv4, min_size=1, max_size=2)),
        ("OutboundNAT", "OutboundNat", st.just(True)),
    ],
}
NAMES = {number: name for name, number in PROTOCOLS.items()}


@st.composite
def in_both_spellings(draw):
    v2_type, v1_type = types = draw(st.sampled_from(list(SPELLINGS)))
    new, old = {}, {"Type": v1_type}
    for v2_key, v1_key, values in SPELLINGS[types]:
        if draw(st.booleans()):
            new[v2_key] = old[v1_key] = draw(values)
    if number := old.get("Protocol"):
        old["Protocol"] = NAMES.get(number, str(number))
    return v2(v2_type, **new), old


@repeatable
@given(in_both_spellings(), st.sampled_from([str, str.lower, str.upper]))
def test_either_spelling_in_any_case_translates_to_both(spellings, case):
    new, old = spellings
    nested = {case(key): value for key, value in new["Settings"].items()}
    flat = {case(key): value for key, value in old.items()} | {case("Type"): case(old["Type"])}
    for written in ({case("Type"): case(new["Type"]), case("Settings"): nested}, flat):
        policy = to_v2(written)
        assert (policy.to_json(), to_v1(policy)) == (new, old)


@repeatable
@given(st.sampled_from(["Protocol", "LocalPort", "RemotePort"]), st.integers(1, 255))
def test_an_acl_may_say_the_same_in_a_number_and_in_text(key, number):
    """hcsshim's v1 ACL has both fields, and the number's "any" leaves the choice to the text."""
    for as_number in (number, 256 if key == "Protocol" else 0):
        written = {"Type": "ACL", key: as_number, f"{key}s": str(number)}
        assert to_v2(written).settings == {f"{key}s": str(number)}


def test_a_setting_is_never_lost_in_silence():
    with pytest.raises(ValueError, match="Exceptions is given twice"):
        to_v2(v2("OutBoundNAT", Exceptions=["10.0.0.0/8"]) | {"Exceptions": ["10.96.0.0/12"]})
    with pytest.raises(ValueError, match="any protocol but TCP needs the v2 API"):
        to_v1(hns.policy("L4Proxy", Protocol="udp"))


@repeatable
@given(st.lists(st.tuples(some_prefixes, st.booleans()), min_size=1, max_size=4))
def test_nat_policies_merge_into_one_that_spares_what_each_did(written):
    bodies = [
        {"Type": "OutBoundNAT", "ExceptionList": spared}
        if is_v1
        else v2("OutBoundNAT", Exceptions=spared)
        for spared, is_v1 in written
    ]
    config = Field({"name": "net", "policies": policies(*bodies)})
    call = request.parse(environment("ADD"), config, [], None)
    endpoint = plugins.built_in("win-overlay").read_config(call)
    expected = {prefix for spared, _ in written for prefix in spared}
    assert sorted(map(str, endpoint.nat.exceptions)) == sorted(expected)
    assert not endpoint.hns_policies


@st.composite
def results(draw):
    maybe = st.just("") | words
    links = draw(lists(st.builds(Interface, words, maybe, maybe, ports, maybe, maybe)))
    index = st.sampled_from([None, *range(len(links))])
    keys = st.sampled_from(["mtu", "advmss", "priority", "table", "scope"])
    return Result(
        links,
        draw(lists(st.builds(IpConfig, interfaces, gateways, index))),
        draw(lists(st.builds(Route, prefixes, gateways, st.dictionaries(keys, st.integers(0, 9))))),
        draw(st.builds(Dns, lists(ipv4), maybe, lists(words), lists(words))),
    )


def kept_by(version, whole):
    """What the spec's result of that version has room for."""
    if version == "1.1.0":
        return whole
    routes = [Route(*route[:2]) for route in whole.routes]
    if version not in ("0.1.0", "0.2.0"):
        return whole._replace(
            interfaces=[Interface(*each[:3]) for each in whole.interfaces], routes=routes
        )
    first = {ip.address.version: IpConfig(*ip[:2]) for ip in reversed(whole.ips)}
    routes = [r for family in sorted(first) for r in routes if r.destination.version == family]
    return Result([], [first[family] for family in sorted(first)], routes, whole.dns)


@repeatable
@given(results())
def test_a_result_loses_only_what_its_version_has_no_room_for(whole):
    for version in VERSIONS:
        document = json.loads(json.dumps(whole.to_json(version)))
        assert result.parse(Field(document)) == kept_by(version, whole)
        assert document["cniVersion"] == version
        for ip in document.get("ips", []):
            family = "6" if ":" in ip["address"] else "4"
            assert ip.get("version") == (family if version < "1" else None)


@repeatable
@given(results(), results())
def test_in_a_chain_every_address_stays_on_its_interface(previous, ours):
    def placed(each):
        links = dict(enumerate(each.interfaces))
        return [(ip.address, ip.gateway, links.get(ip.interface)) for ip in each.ips]

    chained = ours.after(previous)
    assert placed(chained) == placed(previous) + placed(ours)
    assert chained.routes == previous.routes + ours.routes
    assert Result().after(previous) == previous
