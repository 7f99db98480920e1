"""A fault's kind reaches the metrics and the survey, whatever its sentence says."""

import json
from ipaddress import IPv4Address

import pytest

from flannel.daemon.metrics import Metrics
from flannel.model.faults import FaultKind
from flannel.model.options import Options
from flannel.model.peers import PeerTable
from flannel.tools.survey import daemon
from tests.unit.flannel.model.test_peers import CONFIG, HOST, OWN, lease

FREE = "10.244.3.0/24"


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (lease(FREE, backend_type="host-gw"), "other-backend"),
        (lease(FREE, '{"VNI":1}'), "other-vni"),
        (lease(FREE, "{not json"), "bad-backend-data"),
        (lease()._replace(ipv4=lease().ipv4._replace(subnet=None)), "no-subnet"),
        (lease("10.9.3.0/24"), "subnet-outside-network"),
        (lease("10.244.3.0/31"), "subnet-too-small"),
        (lease(FREE, public_ip=IPv4Address("10.244.3.7")), "subnet-holds-own-ip"),
        (lease("10.244.200.0/24"), "subnet-holds-our-ip"),
        (lease("10.244.2.128/25"), "subnet-overlap"),
        (lease(FREE, public_ip=None), "bad-public-ip"),
        (lease(FREE, public_ip=OWN.public_ip), "our-public-ip"),
        (lease(FREE, public_ip=lease().ipv4.public_ip), "shared-public-ip"),
        (lease(FREE, lease().ipv4.backend_data), "shared-mac"),
    ],
)
def test_each_fault_has_its_kind_and_is_logged_in_its_own_words(bad, kind, caplog):
    table = PeerTable(CONFIG)
    table.update({"good": lease(), "bad": bad})
    table.peers(OWN, HOST)
    assert {node: fault.kind.value for node, fault in table.faults.items()} == {"bad": kind}
    assert str(table.faults["bad"]) in caplog.text


def test_the_metric_counts_each_kind_and_returns_to_zero(tmp_path):
    metrics = Metrics(Options(subnet_file=str(tmp_path / "subnet.env"), ipam_dir=str(tmp_path)))
    for counts in ({"other-vni": 2}, {}):
        metrics.count_peers({"programmed": 0, "pending": 0, "faulty": 0, "faultCounts": counts})
        for kind in FaultKind:
            value = metrics.registry.get_sample_value("flannel_peer_faults", {"kind": kind.value})
            assert value == counts.get(kind.value, 0)


@pytest.mark.parametrize(
    ("kinds", "kind"),
    [
        ({"faultKinds": {"n2": "other-vni"}}, FaultKind.OTHER_VNI),
        ({"faultKinds": {"n2": "from-a-later-version"}}, None),
        ({}, None),
    ],
)
def test_a_status_document_opens_with_or_without_kinds(tmp_path, kinds, kind):
    document = {"format": 1, "peers": {"faults": {"n2": "some words"}, **kinds}}
    (tmp_path / "subnet.status.json").write_text(json.dumps(document))
    assert daemon.read(str(tmp_path / "subnet.env")).faults == {"n2": (kind, "some words")}
