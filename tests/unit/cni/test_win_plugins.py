from uuid import UUID

import pytest

from hns.testing import documents
from tests.simulator import model
from tests.support.calls import keeping, policies, reservations, v2

CLUSTER, SERVICES = "10.244.0.0/16", "10.96.0.0/12"
PROVIDER = v2("ProviderAddress", ProviderAddress=model.MANAGEMENT_IP)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "net"


@pytest.fixture
def base(tmp_path):
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24", "dataDir": str(tmp_path)}
    return {"cniVersion": "1.1.0", "name": "net", "ipam": ipam}


@pytest.fixture
def overlay(sim, base):
    sim.add_network("net", "Overlay")
    return base | {"type": "win-overlay"}


@pytest.fixture
def bridge(sim, base):
    sim.add_network("net", "L2Bridge")
    return base | {"type": "win-bridge"}


def sent_policies(sim):
    (endpoint,) = sim.all("Endpoint")
    return endpoint.get("Policies", [])


def nat(*exceptions):
    return v2("OutBoundNAT", Exceptions=list(exceptions))


def test_an_overlay_pod_joins_its_namespace_without_api_version(on_hns, sim, overlay, store):
    assert on_hns("ADD", overlay | {"endpointMacPrefix": "02-11"}).ok() == {
        "cniVersion": "1.1.0",
        "interfaces": [{"name": "pod1_net", "mac": "02-11-0a-f4-01-02"}],
        "ips": [{"address": "10.244.1.2/24", "gateway": "10.244.1.1"}],
    }
    assert len(sim.calls) == 14
    assert sim.all("Endpoint")[0]["HostComputeNamespace"] == sim.all("Namespace")[0]["ID"]
    assert sent_policies(sim) == [PROVIDER]
    on_hns("DEL", overlay, CNI_NETNS="").ok()
    on_hns("DEL", overlay).ok()
    assert (sim.all("Endpoint"), reservations(store)) == ([], {})


def test_no_pod_gets_the_gateways_address_or_another_endpoints(on_hns, sim, bridge):
    sim.add_endpoint("", sim.all("Network")[0], "10.244.1.4")
    bridge["ipam"]["rangeEnd"] = "10.244.1.5"
    assert on_hns("ADD", bridge, "a").ok()["ips"] == [
        {"address": "10.244.1.3/24", "gateway": "10.244.1.2"}
    ]
    assert on_hns("ADD", bridge, "b").address() == "10.244.1.5"
    assert "no IP addresses" in on_hns("ADD", bridge, "c").error(11)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, []),
        ({"ipMasq": True}, [nat("10.244.1.0/24")]),
        ({"ipMasqNetwork": CLUSTER}, [nat(CLUSTER)]),
        ({"ipMasq": False, "ipMasqNetwork": CLUSTER}, []),
        ({"policies": policies(nat(SERVICES))}, [nat(SERVICES)]),
        ({"ipMasq": True, "policies": policies(nat(CLUSTER))}, [nat(CLUSTER)]),
        (
            {"ipMasqNetwork": CLUSTER, "policies": policies(nat(SERVICES), nat("192.0.2.7"))},
            [nat(SERVICES, "192.0.2.7/32", CLUSTER)],
        ),
        (
            {"ipMasq": True, "policies": policies(v2("OutBoundNAT", MaxPortPoolUsage=9))},
            [v2("OutBoundNAT", Exceptions=["10.244.1.0/24"], MaxPortPoolUsage=9)],
        ),
        (
            {"ipMasq": True, "policies": policies({"Type": "OutBoundNAT", "VIP": "192.0.2.9"})},
            [nat("10.244.1.0/24"), v2("OutBoundNAT", VirtualIP="192.0.2.9")],
        ),
        ({"loopbackDSR": True}, [v2("OutBoundNAT", Destinations=["10.244.1.3"])]),
        (
            {"Policies": policies({"Type": "ROUTE", "DestinationPrefix": "127.0.0.0"})},
            [v2("SDNRoute", DestinationPrefix="127.0.0.0/32")],
        ),
        (
            {"policies": policies(v2("ACL", Action="Block", Direction="In", Priority=9))},
            [v2("ACL", Action="Block", Direction="In", Priority=9)],
        ),
        (
            {"runtimeConfig": {"portMappings": [{"HostPort": 81, "ContainerPort": 80}]}},
            [v2("PortMapping", ExternalPort=81, InternalPort=80, Protocol=6, VIP="")],
        ),
    ],
)
def test_policies_sent(on_hns, sim, bridge, keys, expected):
    on_hns("ADD", bridge | keys).ok()
    assert sent_policies(sim) == expected


@pytest.mark.parametrize(
    ("written", "sent", "warning"),
    [
        (model.MANAGEMENT_IP, [], b""),
        ("192.0.2.99", [], b"192.0.2.99 is not this node's; using 192.0.2.10"),
        ("192.0.2.77", ["192.0.2.77"], b"is 192.0.2.77, but HNS has 192.0.2.10"),
    ],
)
def test_a_provider_address_that_the_node_lacks_gives_way(
    on_hns, sim, overlay, written, sent, warning
):
    sim.host.adapters[2].addresses.append("192.0.2.77")
    answer = on_hns("ADD", overlay | {"policies": policies({"Type": "PA", "PA": written})})
    assert sent_policies(sim) == [
        *(v2("ProviderAddress", ProviderAddress=a) for a in sent),
        PROVIDER,
    ]
    assert (warning in answer.stderr, bool(answer.stderr)) == (True, bool(warning))


def test_sparing_the_nodes_lan_is_honoured_with_a_warning(on_hns, sim, overlay):
    answer = on_hns("ADD", overlay | {"policies": policies(nat("192.0.2.0/24"))})
    assert sent_policies(sim)[0] == nat("192.0.2.0/24")
    assert b"hosts in 192.0.2.0/24 need a route back to pods" in answer.stderr


def test_loopback_dsr_is_skipped_with_a_warning_on_an_old_hns(on_hns, sim, bridge):
    sim.version = {"Major": 9, "Minor": 2}
    assert b"HNS 9.2 does not have DSR" in on_hns("ADD", bridge | {"loopbackDSR": True}).stderr
    assert sent_policies(sim) == []


def test_without_ipam_hns_assigns_and_dsr_follows(on_hns, sim, bridge):
    assert on_hns("ADD", bridge | {"ipam": None, "loopbackDSR": True}).address() == "10.244.1.100"
    assert sent_policies(sim) == [v2("OutBoundNAT", Destinations=["10.244.1.100"])]


def test_the_runtimes_dns_overrides_field_by_field(on_hns, sim, overlay):
    static = {"Nameservers": ["10.0.0.1"], "domain": "d", "search": ["s"], "options": ["o"]}
    runtime = {"dns": {"Servers": ["fe80::1%7"], "Searches": [], "Options": ["ndots:5"]}}
    result = on_hns("ADD", overlay | {"dns": static, "runtimeConfig": runtime}).ok()
    rest = {"Domain": "d", "Search": ["s"], "Options": ["ndots:5"]}
    assert sim.all("Endpoint")[0]["Dns"] == {"ServerList": ["fe80::1%7"], **rest}
    assert result["dns"] == {"nameservers": ["fe80::1%7"]} | {k.lower(): rest[k] for k in rest}


@pytest.mark.parametrize(
    ("keys", "code", "named"),
    [
        (
            {"policies": policies(nat("<service cidr>"))},
            7,
            "policies[0].value.Settings.Exceptions[0]",
        ),
        ({"policies": policies({"Type": "ROUTE"})}, 7, "DestinationPrefix is missing"),
        ({"policies": policies({"Type": "PA", "PA": "me"})}, 7, "'me' is not an IP address"),
        ({"policies": [{"name": "EndpointPolcy", "value": nat()}]}, 7, "policies[0].name"),
        ({"endpointMacPrefix": "0211"}, 7, "endpointMacPrefix"),
        ({"endpointMacPrefix": "01-00"}, 7, "multicast"),
        ({"ipMasq": "yes"}, 7, "ipMasq: 'yes' is not true or false"),
        ({"dns": {"nameservers": ["<dns>"]}}, 7, "dns.nameservers[0]"),
        ({"runtimeConfig": {"portMappings": [{"hostPort": 70000}]}}, 7, "hostPort: 70000"),
        ({"type": "win-bridge"}, 7, "is Overlay, not L2Bridge or L2Tunnel"),
        ({"ipam": {"type": "win-overlay"}}, 7, "not an IPAM plugin"),
        ({"ipam": {"type": "../x"}}, 7, "without a directory"),
        ({"ipam": {"type": "nope"}}, 4, "no plugin 'nope'"),
        ({"prevResult": {"ips": [{"address": "x"}]}}, 7, "prevResult.ips[0].address"),
        ({"name": "absent"}, 11, "no network named 'absent'"),
        ({"apiVersion": 1}, 4, "apiVersion 1 needs Docker's"),
    ],
)
def test_bad_configs_change_nothing(on_hns, sim, overlay, store, keys, code, named):
    assert named in on_hns("ADD", overlay | keys).error(code)
    assert (sim.writes(), store.exists()) == ([], False)


def test_del_works_with_the_config_that_add_refused(on_hns, overlay):
    assert on_hns("DEL", overlay | {"policies": policies(nat("<service cidr>"))}).ok() is None


@pytest.mark.parametrize(
    "netns", ["/run/netns/pod1", "container:../x", "container:gone", str(UUID(int=7))]
)
def test_an_unusable_namespace_changes_nothing(on_hns, sim, overlay, store, netns):
    assert "CNI_NETNS" in on_hns("ADD", overlay, CNI_NETNS=netns).error(4)
    assert (sim.writes(), store.exists()) == ([], False)


@pytest.mark.parametrize(
    ("ipam", "code", "named"),
    [
        ({"subnet": "10.244.7.0/24"}, 7, "has 10.244.1.0/24, which lacks 10.244.7.2"),
        ({"ranges": [[{"subnet": "fd00::/64"}]]}, 2, "takes one IPv4 address"),
    ],
)
def test_addresses_that_hns_cannot_take_are_released(
    on_hns, sim, overlay, store, ipam, code, named
):
    overlay["ipam"] |= ipam
    assert named in on_hns("ADD", overlay).error(code)
    assert (sim.writes(), reservations(store)) == ([], {})


@pytest.mark.parametrize("skip", range(9))
def test_an_add_that_fails_at_any_call_leaves_nothing(on_hns, sim, overlay, store, skip):
    sim.fail("", model.RPC_UNAVAILABLE, skip=skip)
    assert "HNS is not answering" in on_hns("ADD", overlay).error(11)
    assert (sim.all("Endpoint"), reservations(store)) == ([], {})


def test_an_address_is_held_for_as_long_as_its_endpoint_may_exist(on_hns, sim, overlay, store):
    sim.fail("HcnModifyNamespace")
    sim.fail("HcnDeleteEndpoint", 0x803B0006, times=2)
    assert "HcnModifyNamespace" in on_hns("ADD", overlay).error(5)
    assert "HcnDeleteEndpoint" in on_hns("DEL", overlay).error(5)
    assert reservations(store) == {"10.244.1.2": "pod1"}
    on_hns("DEL", overlay).ok()
    assert (sim.all("Endpoint"), reservations(store)) == ([], {})


def test_a_failed_del_never_says_not_found(on_hns, sim, overlay):
    def refuse():
        raise documents.Refusal(documents.E_FAIL, "Adapter Not Found")

    sim.before("HcnEnumerateEndpoints", refuse)
    assert "Adapter missing" in on_hns("DEL", overlay).error(5)


def test_a_repeated_add_is_the_same_and_a_failed_one_harms_no_live_pod(on_hns, sim, overlay, store):
    first, writes = on_hns("ADD", overlay).ok(), sim.writes()
    assert on_hns("ADD", overlay).ok() == first
    assert "another namespace" in on_hns("ADD", overlay, CNI_NETNS=sim.add_namespace()).error(4)
    assert (sim.writes(), reservations(store)) == (writes, {"10.244.1.2": "pod1"})


def test_del_after_the_namespace_has_gone(on_hns, sim, overlay):
    on_hns("ADD", overlay).ok()
    sim.objects["Namespace"].clear()
    on_hns("DEL", overlay).ok()
    assert sim.all("Endpoint") == []


def test_a_previous_result_is_carried_forward(on_hns, overlay):
    ip = {"address": "192.0.2.9/24", "interface": 0}
    previous = {"interfaces": [{"name": "first"}], "ips": [ip], "dns": {"domain": "d"}}
    result = on_hns("ADD", overlay | {"prevResult": previous}).ok()
    assert [interface["name"] for interface in result["interfaces"]] == ["first", "pod1_net"]
    assert (result["ips"][0], len(result["ips"]), result["dns"]) == (ip, 2, {"domain": "d"})


def test_check_names_what_drifted(on_hns, sim, overlay, store):
    checked = overlay | {"prevResult": on_hns("ADD", overlay).ok()}
    assert on_hns("CHECK", checked).ok() is None
    other = overlay | {"prevResult": {"ips": [{"address": "10.244.1.9/24"}]}}
    assert "unlike prevResult" in on_hns("CHECK", other).error(100)
    (store / "10.244.1.2").unlink()
    assert "holds no address" in on_hns("CHECK", checked).error(100)
    next(iter(sim.objects["Endpoint"].values())).pop("HostComputeNamespace")
    assert "not in the namespace" in on_hns("CHECK", checked).error(100)
    sim.objects["Endpoint"].clear()
    assert "no endpoint pod1_net" in on_hns("CHECK", checked).error(100)


def test_gc_removes_only_this_networks_stale_pods(on_hns, sim, bridge, store):
    network = sim.all("Network")[0]
    sim.add_endpoint("net_ep", network, "10.244.1.2")
    sim.add_endpoint("", network, "10.244.2.9", Flags=1)
    sim.add_endpoint("x_other_net", sim.add_network("other_net", "NAT"), "10.244.1.50")
    for pod in ("live", "dead"):
        on_hns("ADD", bridge, pod).ok()
    on_hns("GC", bridge | keeping("live")).ok()
    assert [e["Name"] for e in sim.all("Endpoint")] == ["net_ep", "", "x_other_net", "live_net"]
    assert reservations(store) == {"10.244.1.3": "live"}


def test_status_follows_hns(on_hns, sim, overlay):
    assert on_hns("STATUS", overlay).ok() is None
    sim.fail("HcnEnumerateNetworks", model.RPC_UNAVAILABLE)
    assert "HNS is not answering" in on_hns("STATUS", overlay).error(50)
    sim.objects["Network"].clear()
    assert "no network named" in on_hns("STATUS", overlay).error(50)


def test_status_does_not_count_the_gateways_address_as_free(on_hns, bridge):
    bridge["ipam"]["rangeEnd"] = "10.244.1.3"
    on_hns("ADD", bridge).ok()
    assert "no IP addresses" in on_hns("STATUS", bridge).error(50)
