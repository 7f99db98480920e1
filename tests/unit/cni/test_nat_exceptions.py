"""The cluster's NATExceptions, in a new Windows pod's OutBoundNAT policy."""

from ipaddress import ip_network

import pytest

from cni import nat_exceptions
from tests.support import calls
from tests.support.pods import HnsPods

CLUSTER, LAN = "10.244.0.0/16", "192.168.0.0/16"


@pytest.fixture
def pods(sim, client, tmp_path):
    made = HnsPods(tmp_path, sim, client)
    nat_exceptions.save(str(made.subnet_file), [ip_network(LAN), ip_network("10.244.7.0/24")])
    return made


def exceptions(pods, name):
    pods.call("ADD", name).ok()
    (pod,) = (each for each in pods.sim.all("Endpoint") if each["Name"].startswith(name))
    policies = (each for each in pod.get("Policies", []) if each["Type"] == "OutBoundNAT")
    return [each["Settings"]["Exceptions"] for each in policies]


def test_a_new_pod_gets_the_list_as_it_is_now(pods):
    assert exceptions(pods, "first") == [[CLUSTER, LAN]]
    assert LAN not in (pods.saved / "first").read_text()
    nat_exceptions.save(str(pods.subnet_file), [])
    assert exceptions(pods, "second") == [[CLUSTER]]


def test_a_policy_with_its_own_address_gets_it_too(pods):
    pods.subnet_file.write_text(calls.SUBNET_ENV.replace("true", "false"))
    policy = calls.v2("OutBoundNAT", Exceptions=[CLUSTER], VirtualIP="192.0.2.77")
    pods.config["delegate"]["policies"] = calls.policies(policy)
    assert exceptions(pods, "pod") == [[CLUSTER, LAN]]


def test_the_list_turns_no_nat_on(pods):
    pods.subnet_file.write_text(calls.SUBNET_ENV.replace("true", "false"))
    assert exceptions(pods, "pod") == []


def test_a_damaged_list_is_named_and_attaches_no_pod(pods):
    pods.subnet_file.with_name("subnet.nat.json").write_text('{"NATExc')
    assert "subnet.nat.json" in pods.call("ADD", "pod").error(11)
    assert pods.sim.all("Endpoint") == []
