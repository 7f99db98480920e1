"""Errors in the user's own spelling, and CHECK and CNI_NETNS_OVERRIDE on HNS."""

import pytest

from tests.support.calls import SUBNET_ENV, policies


@pytest.fixture
def config(sim, tmp_path):
    sim.add_network("net", "Overlay")
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24", "dataDir": str(tmp_path)}
    return {"cniVersion": "1.0.0", "name": "net", "type": "win-overlay", "ipam": ipam}


@pytest.mark.parametrize(
    ("policy", "path"),
    [
        ({"Type": "OutBoundNAT", "ExceptionList": ["10.0.0.0/8", "x"]}, "ExceptionList[1]"),
        ({"Type": "OutBoundNAT", "exceptionlist": ["x"], "VIP": "10.0.0.1"}, "exceptionlist[0]"),
        ({"Type": "OutBoundNAT", "settings": {"exceptions": ["x"]}}, "settings.exceptions[0]"),
        ({"Type": "OutBoundNAT", "ExceptionList": "x", "Exceptions": None}, "ExceptionList"),
        ({"Type": "PA", "PA": "x"}, "PA"),
        ({"Type": "ROUTE", "destinationprefix": "x"}, "destinationprefix"),
    ],
)
def test_a_policys_error_has_the_path_as_it_was_written(on_hns, config, policy, path):
    said = on_hns("ADD", config | {"Policies": policies(policy)}).error(7)
    assert said.startswith(f"Policies[0].value.{path}: 'x' is not")


@pytest.mark.parametrize(
    ("written", "instead", "named"),
    [
        ("interfaces", {"mac": "02-00-00-00-00-01"}, "has the MAC 0E-2A-0A-F4-01-02, unlike"),
        ("ips", {"gateway": "10.244.1.9"}, "has the gateway 10.244.1.1, unlike"),
    ],
)
def test_check_compares_the_mac_and_the_gateway(on_hns, config, written, instead, named):
    config["prevResult"] = result = on_hns("ADD", config).ok()
    result["interfaces"][0]["mac"] = result["interfaces"][0]["mac"].lower().replace("-", ":")
    on_hns("CHECK", config).ok()
    result[written][0] |= instead
    assert named.lower() in on_hns("CHECK", config).error(100).lower()


def test_the_hosts_own_namespace_is_taken_with_the_override(on_hns, sim, config):
    own = sim.add("Namespace", {"Type": "HostDefault"})["ID"]
    on_hns("ADD", config, CNI_NETNS=own, CNI_NETNS_OVERRIDE="1").ok()
    assert [each["HostComputeNamespace"] for each in sim.all("Endpoint")] == [own]
    on_hns("DEL", config, CNI_NETNS=own).ok()
    assert sim.all("Endpoint") == []


def test_a_range_key_for_another_nodes_subnet_gives_a_warning(on_hns, config, tmp_path):
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    config |= {
        "type": "flannel",
        "subnetFile": str(tmp_path / "subnet.env"),
        "dataDir": str(tmp_path / "saved"),
        "delegate": {"type": "win-overlay"},
        "ipam": {"dataDir": str(tmp_path), "rangeStart": "10.244.2.100"},
    }
    answer = on_hns("ADD", config)
    assert answer.address() == "10.244.1.2"
    assert b"ipam.rangeStart has no effect" in answer.stderr
