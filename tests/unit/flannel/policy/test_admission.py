"""ADD's wait for the enforcer, on the simulator, with watches that the test feeds."""

import queue
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml

import hns
from flannel.cli import pyflannel
from flannel.clients import workers
from flannel.clients.follower import Changes
from flannel.clients.kubernetes import ApiError
from flannel.errors import SetupError
from flannel.policy import controller, switch
from flannel.tools.doctor import policy as checks
from tests.support.calls import SUBNET_ENV, reservations
from tests.support.random_policies import converted
from tests.support.tools import eventually

DENY = converted("policies", {"metadata": {"namespace": "x", "name": "deny"}})
WEB = "IgnoreUnknown=1;K8S_POD_NAMESPACE=x;K8S_POD_NAME=web;K8S_POD_UID=1"


class Api:
    def __init__(self):
        self.events = {name: queue.Queue() for name in ("pods", "namespaces", "networkpolicies")}
        self.failure = None

    def watch(self, resource, convert, from_cache):
        is_policies = resource.plural == "networkpolicies"
        yield Changes({"x/deny": DENY} if is_policies else {}, is_complete=True)
        for seconds in workers.slices(60):
            if is_policies and self.failure:
                raise self.failure
            with suppress(queue.Empty):
                yield Changes(self.events[resource.plural].get(timeout=seconds / 10))

    def add_pod(self, **metadata):
        metadata = {"namespace": "x", "name": "web", "uid": "1", **metadata}
        pod = converted("pods", {"metadata": metadata, "spec": {"nodeName": "n1"}})
        self.events["pods"].put({"x/web": pod})


@pytest.fixture
def node(sim, client, on_hns, tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("p")  # A socket's path must be short.
    subnet_file, api, problems = str(directory / "subnet.env"), Api(), []
    (directory / "subnet.env").write_text(SUBNET_ENV)
    sim.add_network("cbr0", "Overlay")
    here = {"dataDir": str(directory)}
    config = {"name": "cbr0", "type": "flannel", "subnetFile": subnet_file, "ipam": here, **here}
    config["delegate"] = {"type": "win-overlay"}
    monkeypatch.setattr(controller, "WATCH_LAG_SECONDS", 1)
    failures = []
    listeners = failures.append, problems.append
    with switch.enforcing(switch.FLANNELD, api, "n1", subnet_file, *listeners, client):
        eventually(lambda: not problems[-1])
        yield SimpleNamespace(
            api=api,
            client=client,
            directory=directory,
            failures=failures,
            problems=problems,
            subnet_file=subnet_file,
            add=lambda args=WEB: on_hns("ADD", config, CNI_ARGS=args),
        )


def test_an_isolated_pods_endpoint_is_closed_from_its_creation(node, client, monkeypatch):
    def actions(endpoint):
        return {acl.settings["Id"]: acl.settings["Action"] for acl in endpoint.policies_of("ACL")}

    create = Mock(wraps=client.create_endpoint)
    monkeypatch.setattr(client, "create_endpoint", create)
    node.api.add_pod()
    node.add().ok()
    (wanted,), (held,) = create.call_args.args, map(actions, client.endpoints())
    assert actions(wanted) == {"pyflannel-new-in": "Block", "pyflannel-new-out": "Block"}
    assert (held["pyflannel-in-last"], held["pyflannel-out-last"]) == ("Block", "Allow")
    assert held.keys().isdisjoint(actions(wanted))


def test_a_pod_is_known_by_its_uid_or_by_its_mirrors_annotation(node, sim):
    node.api.add_pod(uid="of an earlier pod")
    assert "has not shown the Pod x/web" in node.add().error(11)
    assert sim.all("Endpoint") == []
    node.api.add_pod(uid="2", annotations={"kubernetes.io/config.mirror": "1"})
    node.add().ok()


def test_no_pod_starts_while_only_the_watch_of_policies_fails(node):
    node.api.add_pod()
    node.api.failure = ApiError("403 Forbidden", 403)
    eventually(lambda: node.problems[-1])
    assert "permission to list and watch networkpolicies" in node.add().error(11)


def test_add_is_undone_if_hns_refuses_the_acls(node, sim, client, monkeypatch):
    def refuse(*_):
        raise hns.HnsError("HcnModifyEndpoint", 0x803B000D, "bad policy")

    monkeypatch.setattr(client, "modify_endpoint", refuse)
    node.api.add_pod()
    assert "bad policy" in node.add().error(11)
    assert (sim.all("Endpoint"), reservations(node.directory / "cbr0")) == ([], {})
    assert list(node.directory.glob("subnet.policy/*.json")) == []


def test_a_running_enforcer_is_neither_joined_nor_turned_off(node, monkeypatch):
    monkeypatch.setattr(switch, "_LOCK_SECONDS", 0)
    with pytest.raises(SetupError, match="another process enforces"):
        switch.turn_off(node.subnet_file, node.client)


def test_kube_proxy_can_get_dsr_before_the_enforcer_has_started(sim, client, tmp_path, capsys):
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    sim.add_network("cbr0", "Overlay")
    paths = [f"--subnet-file={tmp_path}/subnet.env", f"--ipam-dir={tmp_path}"]
    assert pyflannel.main(["kube-proxy-config", "--dsr", *paths], client=client) == 0
    assert yaml.safe_load(capsys.readouterr().out)["winkernel"]["enableDSR"] is True


def test_kube_proxy_gets_dsr_and_doctor_sees_whether_it_uses_it(node, client, capsys):
    paths = [f"--subnet-file={node.subnet_file}", f"--ipam-dir={node.directory}"]
    assert pyflannel.main(["kube-proxy-config", *paths], client=client) == 0
    assert yaml.safe_load(capsys.readouterr().out)["winkernel"]["enableDSR"] is True
    assert [each.verdict for each in checks.dsr(node)] == ["not checked"]
    node.add("").ok()
    (pod,) = client.endpoint_summaries()
    for flags, verdicts in ((0, ["fail"]), (1, [])):
        ports = [hns.LoadBalancerPort(protocol=6, internal_port=80, external_port=80 + flags)]
        client.create_load_balancer(
            hns.LoadBalancer(endpoint_ids=[pod.id], ports=ports, flags=flags)
        )
        assert [each.verdict for each in checks.dsr(node)] == verdicts
    assert list(checks.enforcer(node)) == []
    theirs = hns.policy("ACL", Id="azure-acl-x-web", Action="Allow", Direction="In", Priority=222)
    client.modify_endpoint(pod.id, "Add", [theirs])
    assert ["Azure's NPM" in each.cause for each in checks.enforcer(node)] == [True]


def test_a_bug_that_ends_a_watch_reaches_the_owner(node):
    node.api.failure = bug = KeyError("a bug")
    assert eventually(lambda: node.failures) == [bug]
