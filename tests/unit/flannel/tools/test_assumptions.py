"""docs/assumptions.md and the selftest name the same checks, and the checks can fail."""

import re

import pytest

from flannel.tools.selftest import checks, networks, objects, pods, suite
from hns.testing.documents import E_FAIL, Refusal
from tests.support.tools import ROOT


def findings(client):
    found = []
    suite.run(client, found.append, may_cut_link=True)
    return found


def test_the_page_has_a_row_for_every_check_and_no_other(client):
    page = (ROOT / "docs/assumptions.md").read_text()
    named = re.findall(r"`((?:Host|NAT|Overlay|L2Bridge)/\w+)`", page)
    assert sorted(named) == sorted(finding.check for finding in findings(client))


def altering(**changes):
    """An HNS that changes what it is asked to create."""

    def alter(sim):
        add = sim.add
        sim.add = lambda kind, document: add(kind, document | changes.get(kind, {}))

    return alter


def with_no_code_in_v1(sim):
    def refuse():
        raise Refusal(E_FAIL, "Element not found.")

    sim.before("HNSCall DELETE", refuse)


@pytest.mark.parametrize(
    ("check", "depart"),
    [
        (objects.repeated_removal, with_no_code_in_v1),
        (objects.vanished_namespace, lambda sim: sim.fail("HcnDeleteEndpoint")),
        (objects.namespace_type, altering(Namespace={"Type": "HostDefault"})),
        (objects.namespace_type, lambda sim: sim.add("Namespace", {"NamespaceId": 1})),
        (objects.exact_name, altering(Endpoint={"Name": "cut short"})),
        (objects.assigned_address, altering(Endpoint={"IpConfigurations": []})),
        (checks.network_reads_back, altering(Network={"Ipams": []})),
        (checks.pod_settings, altering(Endpoint={"Dns": {}})),
        (checks.second_nat, altering(Endpoint={"Policies": []})),
        (objects.unknown_key, lambda sim: sim.fail("HcnCreateEndpoint")),
        (objects.v1_error, lambda sim: sim.fail("HNSCall GET /networks")),
        (objects.unnamed_endpoint, altering(Endpoint={"Name": "made up"})),
        (objects.unnamed_endpoint, altering(Endpoint={"_attached": ["a container"]})),
        (objects.removal_from_namespace, lambda sim: sim.fail("HcnDeleteEndpoint", times=2)),
        (networks.adapter_mtu, lambda sim: setattr(sim.host, "set_mtu", lambda *_: 0)),
        (pods.nat_update, lambda sim: sim.fail("HcnModifyEndpoint")),
        (pods.acl_update, altering(Endpoint={"Policies": []})),
        (pods.bandwidth, altering(Endpoint={"Policies": []})),
        (pods.local_routed_vip, altering(Endpoint={"Policies": []})),
        (pods.nat_update, altering(Endpoint={"Policies": []})),
    ],
)
def test_a_check_fails_on_an_hns_that_differs(client, sim, monkeypatch, check, depart):
    monkeypatch.setattr(checks, "BY_NETWORK_TYPE", {"NAT": [check]})
    depart(sim)
    failed = [finding.check for finding in findings(client) if finding.verdict == "failed"]
    assert failed == [f"NAT/{check.__name__}"]


def test_a_container_whose_python_cannot_start_fails_its_check(client, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "BY_NETWORK_TYPE", {})
    monkeypatch.setenv("CONTAINER_SANDBOX_MOUNT_POINT", str(tmp_path))
    monkeypatch.setattr("sys.executable", "/bin/false")
    assert [each.verdict for each in findings(client)] == ["failed", "held"]


def test_a_switch_that_loses_the_hosts_address_is_removed_at_once(client, sim):
    sim.host.loses_static_settings, before, found = True, dict(sim.host.adapters), []
    suite.run(client, found.append, may_cut_link=True, patience=0.05)
    failed = [each.check for each in found if each.verdict == "failed"]
    assert failed == ["Overlay/link_returns", "L2Bridge/link_returns"]
    assert (sim.host.adapters, sim.all("Network")) == (before, [])


def test_an_mtu_that_the_switch_resets_is_put_back(client, sim):
    sim.host.switch_mtu = 1400
    said = {each.detail for each in findings(client) if each.check.endswith("link_returns")}
    assert said == {"the MTU became 1400, and was put back"}
