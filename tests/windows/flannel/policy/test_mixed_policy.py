"""NetworkPolicy on a Windows node beside a Linux one, filtered only by ACLs sent to the DLL."""

import pytest

from hns.testing import documents
from tests.support.calls import environment, policies, v2
from tests.support.hosts import MIXED_NET_CONF
from tests.support.policy_cases import BOTH, CASES
from tests.support.policy_lab import KEYS, PORTS, Lab, Probe, reader_kubeconfig

LINUX = {"name": "cbr0", "type": "flannel", "delegate": {"isDefaultGateway": True}}
WINDOWS = {
    "name": "flannel.4096",
    "type": "flannel",
    "delegate": {
        "type": "win-overlay",
        "policies": policies(v2("OutBoundNAT", Exceptions=["10.96.0.0/12"])),
    },
}
FLAGS = ("--ip-masq", "--serve-cni", "--network-policy")
FLAGS += (r"--network-policy-kubeconfig=C:\etc\policy.conf",)


@pytest.fixture
def lab(windows, cluster, kernel):
    with Lab(cluster) as lab:
        yield lab
    windows.host.run("ip -all netns delete")


def test_the_tables_are_those_of_linux(lab, windows, launching, sim, start, make_host, tmp_path):
    def add_on_windows(key):
        pod = windows.host.pod(sim.add_namespace())  # As containerd would.
        env = environment("ADD", pod.name, pod.name, CNI_ARGS=lab.create(key, "win1"))
        return pod, lambda: windows.plugin(WINDOWS, env)

    def acls():
        return {each["ID"]: documents.settings(each, "ACL") for each in sim.all("Endpoint")}

    cluster, linux = lab.cluster, make_host("n2", 12)
    reader = reader_kubeconfig(cluster, tmp_path)
    windows.write("C:/etc/policy.conf", reader.read_text())
    cluster.add_node("win1", "10.244.1.0/24")
    cluster.add_node("n2", "10.244.2.0/24")
    store = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq")
    on_linux = linux.flanneld(*store, "--network-policy", f"--network-policy-kubeconfig={reader}")
    for daemon in (on_linux, start(*FLAGS, backend=MIXED_NET_CONF["Backend"])):
        daemon.says("peers programmed: 1").says("enforcing NetworkPolicy")
    for key in KEYS[::2]:
        pod, add = add_on_windows(key)
        lab.listen(key, pod, [add().address()])
    for key in KEYS[1::2]:
        pod = linux.pod(key.replace("/", "-"))
        answer = linux.plugin("ADD", LINUX, pod, CNI_ARGS=lab.create(key, "n2"))
        lab.listen(key, pod, [answer.address()])
    for key in KEYS:
        lab.report(key, lab.addresses[key])
    lab.assert_table(lambda probe: True)
    assert not any(acls().values())

    for name, case in CASES.items():
        print(name)
        for is_allowed in case(lab):
            lab.assert_table(is_allowed, seconds=60)

    def is_outside_x(probe):
        return "x" not in (probe.client[0], probe.server[0])

    lab.set_policies({"x/deny": {"podSelector": {}, "policyTypes": BOTH}})
    lab.assert_table(is_outside_x, seconds=60)
    lab.listen("node", windows.host, [windows.host.address])
    assert len(lab.reached({Probe("node", "x/a", *port) for port in PORTS})) == len(PORTS)
    start.kill()
    pod, add = add_on_windows("x/new")
    assert "enforcer does not answer" in add().error(11)
    before = acls()
    start(*FLAGS, backend=MIXED_NET_CONF["Backend"]).ready().says("enforcing NetworkPolicy")
    assert acls() == before
    lab.listen("x/new", pod, [add().address()])
    lab.assert_table(is_outside_x, keys=[*KEYS, "x/new"], seconds=5)

    start.kill()
    start("--ip-masq", backend=MIXED_NET_CONF["Backend"]).ready()
    assert not any(acls().values())
    lab.assert_table(lambda probe: True, keys=["x/a", "x/c", "y/a", "x/new"])
    pods = [each for each in sim.all("Endpoint") if each["Name"].endswith("_flannel.4096")]
    assert [len(documents.settings(each, "OutBoundNAT")) for each in pods] == [1] * 6
