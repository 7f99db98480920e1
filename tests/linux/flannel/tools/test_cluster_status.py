"""`pyflannel status --cluster`, against a real API server."""

import json

import pytest

from flannel.cli import pyflannel
from flannel.model.report import Report
from tests.support.kubernetes import PREFIX, annotations

PODS = "/api/v1/namespaces/default/pods"


def ready(**settings):
    return Report.ready("0.1.0", {"network": "10.244.0.0/16", "port": 4789} | settings)


@pytest.fixture
def add(cluster):
    def add(number, report=None, *, is_up=True, system="linux", subnet=None, vni=4096, **changed):
        written = annotations(f"192.0.2.{number}", f"02:00:00:00:00:{number:02x}", vni)
        written |= {PREFIX + key.replace("_", "-"): value for key, value in changed.items()}
        conditions = [{"type": "Ready", "status": "True" if is_up else "Unknown"}]
        if report:
            status = str(report.is_healthy)
            conditions.append({"type": "FlannelReady", "status": status, **report._asdict()})
        metadata = {"annotations": written, "labels": {"kubernetes.io/os": system}}
        node = {
            "metadata": metadata | {"name": f"n{number}"},
            "spec": {"podCIDR": subnet or f"10.244.{number}.0/24"},
            "status": {"conditions": conditions},
        }
        cluster.request("POST", "/api/v1/nodes", node)

    return add


@pytest.fixture
def status(cluster, capsys, monkeypatch, tmp_path):
    def status(*arguments):
        absent = f"--subnet-file={tmp_path}/subnet.env"
        code = pyflannel.main(["status", "--cluster", absent, *arguments])
        said = capsys.readouterr()
        return code, said.out + said.err

    monkeypatch.setenv("KUBECONFIG", str(cluster.admin_kubeconfig))
    return status


def verdicts(status):
    code, text = status("--json")
    return code, {n["name"]: [n["health"], *n["reasons"]] for n in json.loads(text)["nodes"]}


def test_only_a_report_from_a_node_that_is_up_counts(cluster, add, status):
    add(1, ready(), system="windows")
    add(2)
    add(3, ready(), is_up=False)
    cluster.add_node("n4")
    code, text = status()
    assert code == 0
    assert [line.split() for line in text.splitlines()[:5]] == [
        ["NODE", "OS", "SUBNET", "ADDRESS", "BACKEND", "VNI", "HEALTH"],
        ["n1", "windows", "10.244.1.0/24", "192.0.2.1", "vxlan", "4096", "healthy"],
        ["n2", "linux", "10.244.2.0/24", "192.0.2.2", "vxlan", "4096", "unknown"],
        ["n3", "linux", "10.244.3.0/24", "192.0.2.3", "vxlan", "4096", "unknown"],
        ["n4", "-", "-", "-", "-", "-", "unknown"],
    ]
    add(5, Report("NotReady", "no \x1b[31mroute"))
    code, text = status()
    assert code == 1
    assert "n5: no \\x1b[31mroute" in text


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"vni": 1}, "its VNI is 1; on n2 and 1 more it is 4096"),
        ({"backend_type": "host-gw"}, "its backend is host-gw; on n2 and 1 more it is vxlan"),
        ({"report": ready(port=8472)}, "its port is 8472; on n2 and 1 more it is 4789"),
        ({"report": ready(network="10.0.0.0/8")}, "its network is 10.0.0.0/8; on n2"),
        ({"backend_data": "{"}, "its backend data"),
        ({"public_ip": "nonsense"}, "its public IP is missing or malformed"),
    ],
)
def test_the_node_that_differs_is_the_unhealthy_one(add, status, odd, reason):
    add(1, **{"report": ready()} | odd)
    add(2, ready())
    add(3, ready())
    code, found = verdicts(status)
    assert (code, found["n1"][0], found["n2"]) == (1, "unhealthy", ["healthy"])
    assert found["n1"][1].startswith(reason)


def test_linux_defaults_lose_against_one_windows_node(add, status):
    add(1, vni=1)
    add(2, vni=1)
    add(3, ready(), system="windows")
    assert [each[0] for each in verdicts(status)[1].values()] == ["unhealthy"] * 2 + ["healthy"]


@pytest.mark.parametrize(
    ("same", "what"),
    [
        ({"public_ip": "192.0.2.1"}, "the public IP 192.0.2.1"),
        ({"subnet": "10.244.1.128/25"}, "addresses in 10.244.1.0/24"),
        ({"backend_data": '{"VtepMAC":"02:00:00:00:00:01"}'}, "the VtepMAC 02:00:00:00:00:01"),
    ],
)
def test_a_clash_names_both_nodes_or_only_the_stale_one(cluster, add, status, same, what):
    add(1, ready())
    add(2, ready(), **same)
    clash = {
        "n1": ["unhealthy", f"it shares {what} with n2"],
        "n2": ["unhealthy", f"it shares {what} with n1"],
    }
    assert verdicts(status) == (1, clash)
    cluster.delete_node("n1")
    add(1, ready(), is_up=False)
    stale = {"n1": ["unknown", "the Node is NotReady", clash["n1"][1]], "n2": ["healthy"]}
    assert verdicts(status) == (0, stale)


def test_an_address_names_its_node_and_pod(cluster, add, status, request):
    add(1, ready())
    add(2, ready())
    request.addfinalizer(lambda: cluster.request("DELETE", f"{PODS}?gracePeriodSeconds=0"))
    for name, phase in (("web", "Running"), ("old-job", "Succeeded")):
        spec = {"nodeName": "n2", "containers": [{"name": "main", "image": "none"}]}
        pod = cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": spec})
        pod["status"] = {"phase": phase, "podIP": "10.244.2.7", "podIPs": [{"ip": "10.244.2.7"}]}
        cluster.request("PUT", f"{PODS}/{name}/status", pod)

    code, text = status("10.244.2.7")
    assert (code, text.splitlines()[-1]) == (0, "10.244.2.7 is the pod default/web, on n2")
    assert "n1" not in text
    assert "10.244.2.8 is on n2, and no pod has it" in status("10.244.2.8")[1]
    assert "192.0.2.1 is on n1" in status("192.0.2.1")[1]
    said = status("10.244.2.7", f"--kubeconfig={cluster.kubeconfig}")[1]
    assert "is on n2; the pod is unknown: cannot list pods" in said
    code, text = status("10.9.9.9")
    assert (code, "is no node's address" in text) == (1, True)
    assert "--nodes-file has no effect" in status("--nodes-file=nodes.yaml")[1]
