import pytest

from hns.testing import documents
from tests.support.calls import SUBNET_ENV, policies, reservations, v2

V4, V6 = "10.244.1.0/24", "fd00:1::/64"
WEB = {"hostPort": 8080, "containerPort": 80}
MAPPED = {"InternalPort": 80, "ExternalPort": 8080, "Protocol": 6, "VIP": ""}


@pytest.fixture
def make(sim, tmp_path):
    def config(plugin, held=(V4,), ranges=(V4,), **keys):
        sim.add_network("net", "Overlay" if "overlay" in plugin else "L2Bridge", *held)
        sets = [[{"subnet": subnet}] for subnet in ranges]
        ipam = {"type": "host-local", "ranges": sets, "dataDir": str(tmp_path)}
        return {"cniVersion": "1.0.0", "name": "net", "type": plugin, "ipam": ipam, **keys}

    return config


def test_sdnoverlay_reads_microsofts_dialect(on_hns, sim, make):
    nat = v2("OutBoundNAT", Exceptions=["10.244.0.0/16"])
    network_policy = {"Name": "NetworkPolicy", "Value": v2("HostRoute")}
    config = make(
        "sdnoverlay",
        AdditionalArgs=[*policies(nat), network_policy],
        optionalFlags={
            "localRoutedPortMapping": True,
            "allowAclPortMapping": True,
            "loopbackDSR": True,
        },
        dns={"Search": ["svc.cluster.local", "cluster.local"]},
        runtimeConfig={"portMappings": [WEB]},
    )
    answer = on_hns("ADD", config, CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=shop")
    (endpoint,) = sim.all("Endpoint")
    assert answer.ok() == {
        "cniVersion": "1.0.0",
        "interfaces": [{"name": "eth0", "mac": endpoint["MacAddress"]}],
        "ips": [{"address": "10.244.1.2/24", "gateway": "10.244.1.1", "interface": 0}],
        "dns": {"search": ["shop.svc.cluster.local", "cluster.local"]},
    }
    assert endpoint["MacAddress"].startswith("00-15-5D")
    assert endpoint["Policies"] == [
        nat,
        v2("PortMapping", **MAPPED, Flags=1),
        v2("ACL", Protocols="6", LocalPorts="80", Action="Allow", Direction="In", Priority=1000),
        v2("ProviderAddress", ProviderAddress="192.0.2.10"),
        v2("OutBoundNAT", Destinations=["10.244.1.2"]),
    ]
    assert b"AdditionalArgs[1] is not read" in answer.stderr


@pytest.mark.parametrize(
    ("flags", "has_ipam", "gateway"),
    [
        ({}, True, "10.244.1.254"),
        ({"forceBridgeGateway": True}, True, "10.244.1.2"),
        ({"gatewayFromAdditionalRoutes": True}, True, "10.244.1.254"),
        ({"gatewayFromAdditionalRoutes": True}, False, "10.244.1.9"),
        ({}, False, "10.244.1.1"),
    ],
)
def test_sdnbridges_gateway(on_hns, make, flags, has_ipam, gateway):
    routes = [{"dst": "10.0.0.0/8", "gw": "10.244.1.8"}, {"dst": "0.0.0.0/0", "gw": "10.244.1.9"}]
    config = make("sdnbridge", optionalFlags=flags, additionalRoutes=routes)
    config["ipam"]["ranges"][0][0]["gateway"] = "10.244.1.254"
    result = on_hns("ADD", config if has_ipam else config | {"ipam": None}).ok()
    assert result["ips"][0]["gateway"] == gateway


def test_a_dual_stack_pod_gets_each_family_its_own_route_nat_and_mapping(on_hns, sim, make):
    mappings = [WEB, WEB | {"hostPort": 81, "hostIP": "2001:db8::1"}]
    config = make(
        "win-bridge",
        (V4, V6),
        (V6, V4),
        policies=policies(v2("OutBoundNAT", Exceptions=["10.244.0.0/16", "fd00::/16"])),
        runtimeConfig={"portMappings": mappings},
    )
    result = on_hns("ADD", config).ok()
    assert result["ips"] == [
        {"address": "10.244.1.3/24", "gateway": "10.244.1.2"},
        {"address": "fd00:1::3/64", "gateway": "fd00:1::2"},
    ]
    assert sim.all("Endpoint")[0]["Policies"] == [
        v2("OutBoundNAT", Exceptions=["10.244.0.0/16"]),
        v2("OutBoundNAT", Exceptions=["fd00::/16"], Flags=2),
        v2("PortMapping", **MAPPED),
        v2("PortMapping", **MAPPED, Flags=2),
        v2("PortMapping", **MAPPED | {"ExternalPort": 81, "VIP": "2001:db8::1"}, Flags=2),
    ]
    assert on_hns("ADD", config).ok() == result
    on_hns("CHECK", config | {"prevResult": result}).ok()


def test_dockers_api_carries_both_addresses(on_hns, sim, make):
    sim.containers = {"pod1"}
    result = on_hns("ADD", make("win-bridge", (V4, V6), (V4, V6)), CNI_NETNS="none").ok()
    assert [ip["gateway"] for ip in result["ips"]] == ["10.244.1.2", "fd00:1::2"]
    assert documents.addresses(sim.all("Endpoint")[0]) == ["10.244.1.3", "fd00:1::3"]


def test_flannel_hands_a_bridge_both_subnets(on_hns, sim, make, tmp_path):
    both = f"{SUBNET_ENV}FLANNEL_IPV6_NETWORK=fd00::/16\nFLANNEL_IPV6_SUBNET=fd00:1::1/64\n"
    (tmp_path / "env").write_text(both)
    here = {"subnetFile": str(tmp_path / "env"), "dataDir": str(tmp_path / "records")}
    config = make("sdnbridge", (V4, V6), **here, delegate={"type": "sdnbridge"})
    assert len(on_hns("ADD", config | {"type": "flannel"}).ok()["ips"]) == 2
    assert documents.settings(sim.all("Endpoint")[0], "OutBoundNAT") == [
        {"Exceptions": ["10.244.0.0/16"]},
        {"Exceptions": ["fd00::/16"], "Flags": 2},
    ]


def test_on_a_network_without_ipv6_the_pod_gets_ipv4_and_a_warning(on_hns, make):
    answer = on_hns("ADD", make("win-bridge", ranges=(V4, V6)))
    assert [ip["address"] for ip in answer.ok()["ips"]] == ["10.244.1.3/24"]
    assert b"has no IPv6 subnet" in answer.stderr


@pytest.mark.parametrize(
    ("plugin", "major", "named"),
    [("win-overlay", 13, "takes one IPv4 address"), ("win-bridge", 9, "needs HNS 11.10")],
)
def test_dual_stack_is_refused_where_it_cannot_work(
    on_hns, sim, make, tmp_path, plugin, major, named
):
    sim.version["Major"] = major
    assert named in on_hns("ADD", make(plugin, (V4, V6), (V4, V6))).error(2)
    assert (sim.writes(), reservations(tmp_path / "net")) == ([], {})
