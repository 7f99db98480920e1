"""docs/assumptions.md and the selftest name the same checks, and the checks can fail."""

import re

import pytest

from flannel.tools.selftest import checks, objects, suite
from hns.testing.documents import E_FAIL, Refusal
from tests.support.tools import ROOT


def findings(client):
    found = []
    suite.run(client, found.append, may_cut_link=True)
    return found


def test_the_page_has_a_row_for_every_check_and_no_other(client):
    page = (ROOT / "docs/assumptions.md").read_text()
    named = re.findall(r"`((?:NAT|Overlay|L2Bridge)/\w+)`", page)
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
    ],
)
def test_a_check_fails_on_an_hns_that_differs(client, sim, monkeypatch, check, depart):
    monkeypatch.setattr(checks, "BY_NETWORK_TYPE", {"NAT": [check]})
    depart(sim)
    failed = [finding.check for finding in findings(client) if finding.verdict == "failed"]
    assert failed == [f"NAT/{check.__name__}"]
