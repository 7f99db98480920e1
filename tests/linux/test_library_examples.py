"""The examples of docs/library.md, today's and the first release's, on an installed wheel."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.hosts import run
from tests.support.tools import ROOT, examples, installed

NAMES = (
    "plugin",
    "snapshots",
    "follow",
    "in_asyncio",
    "own_store",
    "listing",
    "policies",
    "faults",
)
TODAY = dict(zip(NAMES, examples("library.md", "python"), strict=True))
FIRST_RELEASE = {
    path.stem: path.read_text()
    for path in Path(__file__).parent.glob("first_release/examples/*.py")
}
in_both_releases = pytest.mark.parametrize(
    "sources", [TODAY, FIRST_RELEASE], ids=["today", "first"]
)

# Makes `hns.Client()` a client of a simulated overlay node that has one pod.
ON_WINDOWS = """
import sys
from ipaddress import ip_address, ip_network
import hns, hns.testing
client = hns.testing.Simulator().client()
hns.Client = type("Client", (), {"__new__": lambda cls: client})
subnet = hns.Subnet(
    prefix=ip_network("10.244.1.0/24"),
    routes=[hns.Route.default(ip_address("10.244.1.1"))],
    policies=[hns.policy("VSID", IsolationId=4096)],
)
network = hns.Network(name="flannel.4096", type="Overlay", ipams=[hns.Ipam(subnets=[subnet])])
network = client.create_network(network)
configs = [hns.IpConfig(address=ip_address("10.244.1.7"))]
web = client.create_endpoint(hns.Endpoint(name="web", network_id=network.id, ip_configs=configs))
exec(sys.argv[1], {})
"""
MISSPELT = """import cni, flannel, hns, hns.testing
cni.runn
flannel.folow
hns.Clinet
hns.testing.Simulater
"""


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    run([sys.executable, "-m", "venv", "--without-pip", directory])
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python", "install"]
    run([*pip, "--no-compile", "--no-index", "--find-links", installed("wheels"), wheel])
    return directory / "bin/python"


@pytest.fixture
def command(node, python):
    return lambda *words: [*node.prefix, "env", "-C", node.directory, python, *words]


@pytest.fixture
def output(command):
    return lambda *words: run(command("-c", *words)).stdout.decode()


@pytest.fixture
def kubeconfig(cluster, node):
    shutil.copy(cluster.kubeconfig, node.directory / "kubeconfig")


def test_they_pass_mypy_and_a_misspelt_name_does_not(python, tmp_path):
    shutil.copytree(ROOT / "docs/agent", tmp_path, dirs_exist_ok=True)
    for name, source in (TODAY | {"misspelt": MISSPELT}).items():
        (tmp_path / f"{name}.py").write_text(source)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "."]
    said = run(["env", "-C", tmp_path, *mypy], check=False).stdout.decode()
    errors = re.findall(r"^(\S+): error:", said, re.MULTILINE)
    assert errors == [f"misspelt.py:{line}" for line in (2, 3, 4, 5)], said


def test_the_agents_own_tests_pass(command, node):
    shutil.copytree(ROOT / "docs/agent", node.directory, dirs_exist_ok=True)
    assert b"Ran 3 tests" in run(command("-m", "unittest", "test_agent")).stderr


def test_the_agent_runs_until_it_is_signalled(command, cluster, kubeconfig, node):
    shutil.copy(ROOT / "docs/agent/agent.py", node.directory)
    cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", "0e:2a:0a:f4:02:00")
    (node.directory / "pods.json").write_text('{"10.244.2.5": "0e:2a:0a:f4:02:05"}')
    source = "import agent; agent.main('kubeconfig', 'n1', 'pods.json')"
    shown = "client.create_endpoint = lambda endpoint: print(endpoint.name, flush=True)\nexec("
    agent = node.daemon(command("-c", ON_WINDOWS.replace("exec(", shown), source), {})
    assert agent.says("myagent 10.244.2.5 0e:2a:0a:f4:02:05 192.0.2.12").stop() == 0


@in_both_releases
def test_calling_a_plugin(output, sources):
    assert output(sources["plugin"]) == "10.244.1.2/24\n"


def test_snapshots(output, cluster, kubeconfig):
    cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", "0e:2a:0a:f4:02:00")
    assert output(TODAY["snapshots"]) == "n2 10.244.2.0/24 4096 0e:2a:0a:f4:02:00\n"


@in_both_releases
def test_following_leases(command, cluster, kubeconfig, node, sources):
    cluster.add_node("n2", "10.244.2.0/24")
    example = node.daemon(command("-c", sources["follow"]), {}).says("n2")
    cluster.patch_node("n2", {"metadata": {"labels": {"heart": "beat"}}})
    cluster.delete_node("n2")
    assert example.says("gone").log() == "n2 10.244.2.0/24\nn2 has gone\n"


def test_asyncio(output, node):
    entry = "{name: n1, publicIP: 192.0.2.11, podCIDR: 10.244.1.0/24}"
    (node.directory / "nodes.yaml").write_text(f"nodes: [{entry}]\n")
    assert output(TODAY["in_asyncio"]) == "['n1']\ncancelled\n"


@in_both_releases
def test_a_store_of_ones_own(command, node, sources):
    example = node.daemon(command("-c", sources["own_store"]), {}).says("me is at 192.0.2.11")
    example.until(node.subnet_file.exists)
    assert (node.routes()["10.244.2.0/24"], "masquerade" in node.rules()) == ("192.0.2.12", True)


@in_both_releases
def test_listing_hns(output, sources):
    assert output(ON_WINDOWS, sources["listing"]) == "flannel.4096 Overlay\nweb 10.244.1.7\n"


@in_both_releases
def test_policies_and_load_balancers(output, sources):
    report = (
        "print(client.endpoint(web.id).policies_of('ACL')[0].settings['LocalPorts'],"
        " client.load_balancers()[0].endpoint_ids == [web.id])"
    )
    assert output(ON_WINDOWS + report, sources["policies"]) == "22 True\n"


def test_remote_endpoints(output):
    report = "print(*(each.ipv4 for each in client.endpoint_summaries() if each.is_remote))"
    assert output(ON_WINDOWS + report, FIRST_RELEASE["remote_endpoints"]) == "10.244.3.7\n"


def test_failing_a_call(output):
    assert output(TODAY["faults"]) == "HcnEnumerateNetworks failed\n[]\n"
