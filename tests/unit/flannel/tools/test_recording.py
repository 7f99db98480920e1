"""`selftest --record`, and replaying its file on the simulator."""

import json
import os
from pathlib import Path

import pytest

from flannel.cli import pyflannel
from flannel.tools.selftest.recording import Anonymiser
from hns.testing import replay
from hns.testing.behaviour import OTHER, USUAL


@pytest.fixture
def record(client, tmp_path):
    def run():
        path = tmp_path / "hns.json"
        assert pyflannel.main(["selftest", "--yes", f"--record={path}"], client=client) == 0
        return path.read_text()

    return run


def test_a_recording_from_a_real_machine_agrees_with_the_simulator():
    if not (path := os.environ.get("PYFLANNEL_RECORDING")):
        pytest.skip("PYFLANNEL_RECORDING is not set")
    recording = json.loads(Path(path).read_bytes())
    found = min((replay.differences(recording, each) for each in (USUAL, OTHER)), key=len)
    if found:
        pytest.fail("\n".join(["the nearer behaviour differs in:", *found]), pytrace=False)


def test_a_recording_hides_the_host_and_differs_only_from_the_other_behaviour(
    record, sim, monkeypatch
):
    monkeypatch.setattr("socket.gethostname", lambda: "Büro7.corp.example")
    theirs = sim.add_network("nat of BÜRO7", "NAT", "172.21.16.0/20", "fd12:3456::/64")
    dns = {"Search": ["sales.internal"], "ServerList": ["10.96.0.10"]}
    sim.add_endpoint("web", theirs, "172.21.16.9", Dns=dns, MacAddress="00-15-5D-12-34-56")
    text = record()
    readable = json.dumps(json.loads(text), ensure_ascii=False).lower()
    for private in ("büro7", "sales", "172.21", "fd12", "192.0.2.", "10.96.0", "00-15-5d"):
        assert private not in readable
    assert "nat of host" in text

    assert replay.differences(json.loads(text), sim.behaviour) == []
    found = "\n".join(
        replay.differences(json.loads(text), USUAL if sim.behaviour == OTHER else OTHER)
    )
    for point in ("Policies[ProviderAddress]", "L2Driver", "0x803B002C", "0x80070490"):
        assert point in found


def test_a_field_that_the_simulator_lacks_or_gets_wrong_is_listed_once(record, sim):
    recording = json.loads(record())
    for call in recording["calls"]:
        if call["function"] == "HcnQueryNamespaceProperties":
            call["output"] |= {"Type": "Guest", "NamespaceId": 7}
    assert replay.differences(recording, sim.behaviour) == [
        "HcnQueryNamespaceProperties: reply.Type: HNS has 'Guest', the simulator 'Host'",
        "HcnQueryNamespaceProperties: only HNS has reply.NamespaceId",
    ]


def test_a_path_that_cannot_be_written_is_refused_before_any_change(client, sim, tmp_path, capsys):
    assert pyflannel.main(["selftest", "--yes", f"--record={tmp_path}/no/x"], client=client) == 1
    assert (sim.writes(), "no/x" in capsys.readouterr().err) == ([], True)


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("no route to 10.1.2.3.", "no route to 100.64.0.1."),
        ("remote_10.1.2.3,10.1.2.3:80", "remote_100.64.0.1,100.64.0.1:80"),
        ("10.0.0.4-10.0.0.9", "100.64.0.1-100.64.0.2"),
        ("fe80::1%4 and 2620:1:2::/48", "2001:db8::1%4 and 2001:db8::/48"),
        ("ba:c1:6f:91:17:c7 BA-C1-6F-91-17-C7", "02:00:00:00:00:01 02-00-00-00-00-01"),
        ("remote_BA-C1-6F-91-17-C7", "remote_02-00-00-00-00-01"),
        ("WIN1_ep", "host_ep"),
        ("0.0.0.0/0 ::/0 198.18.252.1 win10", "0.0.0.0/0 ::/0 198.18.252.1 win10"),
    ],
)
def test_private_values_are_replaced_inside_any_text(private, public):
    assert Anonymiser(["win1"]).cleaned({"Error": [private]}) == {"Error": [public]}
