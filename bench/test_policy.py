"""NetworkPolicy in a large cluster: following changes, memory, and the cost to flows and ADDs."""

import itertools
import json
import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from statistics import median

import pytest

from bench.test_pods import Side
from tests.support.calls import environment
from tests.support.hosts import MIXED_NET_CONF, Host, Namespace, end, start
from tests.support.policy_cases import BOTH, egress, ingress, labels, peer
from tests.support.policy_lab import POLICIES, reader_kubeconfig
from tests.support.tools import OUR_BIN, eventually, program
from vxlan.firewall import nftables

# Not VXLAN, whose sender filter writes to nftables every few seconds.
NET_CONF = MIXED_NET_CONF | {"Backend": {"Type": "host-gw"}}
FLOWS_A_ROUND = 500
MERGE = {"Content-Type": "application/merge-patch+json"}
HIGH_PORTS = {"protocol": "UDP", "port": 1024, "endPort": 65000}


def five_policies(number):
    """One names every pod in the cluster, and one a different part of it for each namespace."""
    outside = {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "169.254.169.254/32"]}}
    team = peer(labels(tier="1"), labels(team=str(number % 10)))
    own = [peer({})]
    return {
        "deny": {"podSelector": {}, "policyTypes": BOTH},
        "monitoring": ingress(None, {"from": [peer(labels(watches=f"ns{number}"), {})]}),
        "out": egress(None, {"to": [peer(None, {}), outside], "ports": [{"port": 443}]}),
        "team": ingress(None, {"from": [team], "ports": [{"port": "http"}]}),
        "within": ingress(None, {"from": own, "ports": [HIGH_PORTS]})
        | egress(None, {"to": own, "ports": [HIGH_PORTS, {"port": "http"}]})
        | {"policyTypes": BOTH},
    }


class Node(Side):
    """flanneld serves its plugin calls, with or without NetworkPolicy."""

    def __init__(self, cluster, host, subnet, *flags):
        super().__init__(host, is_ours=True)
        self._cluster, self.log = cluster, host.directory / "log"
        cluster.add_node(host.name, subnet)
        (net_conf := host.directory / "net-conf.json").write_text(json.dumps(NET_CONF))
        flags += ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq")
        flags += (self._flag, f"--net-config-path={net_conf}", f"--ipam-dir={self.store.parent}")
        with host.entered(), self.log.open("w") as log:
            command = [OUR_BIN / "flanneld", "--serve-cni", *flags]
            self.process = start(command, {"NODE_NAME": host.name}, stderr=log)
        host.cleanup.callback(end, self.process)
        lines = ["INFO ready", *(["enforcing"] if "--network-policy" in flags else [])]
        eventually(lambda: all(x in self.log.read_text() for x in lines), 300, self.log.read_text)

    def prepare(self, namespace):
        """Returns a new pod, and its ADD and DEL."""
        name, path = self.new_pod()
        name = f"{self.host.name}-{name}"
        create_pod(self._cluster, namespace, name, self.host.name)
        args = f"IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}"
        pod = Namespace(path, [])
        pod.path = f"/api/v1/namespaces/{namespace}/pods/{name}"

        def call(command):
            env = environment(command, name, path, CNI_ARGS=args)
            with self.host.entered():
                how = {"env": env, "input": self._config, "stdout": subprocess.PIPE}
                done = subprocess.run([self.executable], **how)
            assert done.returncode == 0, done.stdout
            if command == "ADD":
                pod.address = json.loads(done.stdout)["ips"][0]["address"].split("/")[0]

        return pod, call

    def attach(self, namespace):
        pod, call = self.prepare(namespace)
        call("ADD")
        return pod


def create_pod(cluster, namespace, name, node, tier=0):
    env = [{"name": f"SETTING_{n}", "value": os.urandom(16).hex()} for n in range(10)]
    ports = [{"name": "http", "containerPort": 8080}]
    container = {"name": "app", "image": "registry.example.com/app:1", "env": env, "ports": ports}
    metadata = {
        "name": name,
        "labels": {"app": name.partition("-")[0], "tier": str(tier), "hash": "5d8f7c9b6"},
    }
    document = {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}
    cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods", document)


def add_policy(cluster, namespace, name, spec):
    cluster.request("POST", POLICIES.format(namespace), {"metadata": {"name": name}, "spec": spec})


@pytest.fixture(scope="module")
def large(request, running_cluster, tmp_path_factory):
    """10,000 Pods, 500 policies and 110 local pods; a hundredth of that without timing."""
    cluster, directory = running_cluster, tmp_path_factory.mktemp("policy")
    is_small = request.config.getoption("benchmark_disable")
    spaces, each, local = (2, 50, 4) if is_small else (100, 100, 110)
    names = [f"ns{number}" for number in range(spaces)]

    def add_remote(number):
        namespace, name = names[number % spaces], f"app{number // spaces % 20:02}-{number}"
        create_pod(cluster, namespace, name, "far", number // spaces % 3)
        status = {"phase": "Running", "podIP": str(ip_address("10.244.64.1") + 3 * number)}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
        cluster.request("PATCH", path, {"status": status}, headers=MERGE)

    for number, name in enumerate([*names, "lone"]):
        metadata = {"name": name, "labels": {"team": str(number % 10)}}
        cluster.request("POST", "/api/v1/namespaces", {"metadata": metadata})
    add_policy(cluster, "lone", "within", five_policies(0)["within"])
    for number, name in enumerate(names):
        for policy in five_policies(number).items():
            add_policy(cluster, name, *policy)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_remote, range(spaces * each - local)))
    on = (
        "--network-policy",
        f"--network-policy-kubeconfig={reader_kubeconfig(cluster, directory)}",
    )
    hosts = [Host(f"pol{n}", f"192.0.2.{30 + n}", directory / f"pol{n}") for n in (1, 2, 3)]
    with hosts[0].cleanup, hosts[1].cleanup, hosts[2].cleanup:
        busy, lone, off = (
            Node(cluster, host, f"10.244.{number}.0/24", *flags)
            for number, host, flags in zip((1, 2, 3), hosts, (on, on, ()), strict=True)
        )
        for node in (busy, off):
            node.pods = [node.attach(names[number % spaces]) for number in range(local)]
        busy.pair, busy.stranger = (busy.pods[0], busy.pods[spaces]), busy.pods[1]
        lone.pair = lone.attach("lone"), lone.attach("lone")
        yield cluster, busy, lone, off
        for host in hosts:  # The machine has one table.
            host.run([program("conntrack"), "-F"])
    cluster.request("DELETE", "/api/v1/nodes")


def passes(client, server, port):
    with client.socket(socket.SOCK_DGRAM) as sender, server.socket(socket.SOCK_DGRAM) as listener:
        listener.bind(("", port))
        listener.settimeout(0.005)
        sender.sendto(b"hi", (server.address, port))
        with suppress(TimeoutError):
            return bool(listener.recv(2))
    return False


@pytest.mark.parametrize("kind", ["label", "policy"])
def test_a_change_is_enforced(large, benchmark, report, kind):
    cluster, busy, _, _ = large
    client, server, times = busy.stranger, busy.pair[0], []
    add_policy(cluster, "ns1", kind, egress(None, {"ports": [{"protocol": "UDP", "port": 53}]}))

    def change(is_allowed):
        began = time.perf_counter()
        if kind == "label":
            patch = {"metadata": {"labels": {"watches": "ns0" if is_allowed else None}}}
            cluster.request("PATCH", client.path, patch, headers=MERGE)
        elif is_allowed:
            add_policy(
                cluster, "ns0", "more", ingress(None, {"from": [peer(labels(tier="0"), {})]})
            )
        else:
            cluster.request("DELETE", f"{POLICIES.format('ns0')}/more")
        eventually(lambda: passes(client, server, 53) == is_allowed)
        times.append(time.perf_counter() - began)

    benchmark.pedantic(lambda: (change(True), change(False)), rounds=10)
    report(f"a {kind} change is enforced, at worst, and 1 s", max(times), 1, 1)


def test_an_update_that_changes_no_verdict(large, benchmark):
    cluster, busy, _, _ = large

    def generation():
        with busy.host.entered():
            return nftables.generation()

    def relabel():
        for number, pod in enumerate(busy.pods):
            patch = {"metadata": {"labels": {"idle": str(number)}}}
            cluster.request("PATCH", pod.path, patch, headers=MERGE)
        time.sleep(1)  # The bound on enforcing a change.

    time.sleep(2)  # The last pod's bridge port is written up to a second after its ADD.
    before = generation()
    benchmark.pedantic(relabel, rounds=1)
    assert generation() == before


def test_a_new_flow(large, paired, report):
    def side(node):
        (client, server), ports = node.pair, itertools.cycle(range(1024, 65000))
        assert (passes(client, server, 2000), passes(client, server, 1000)) == (True, False)
        sender = node.host.cleanup.enter_context(client.socket(socket.SOCK_DGRAM))

        def send():  # The kernel takes each packet through the node before the call returns.
            for port in itertools.islice(ports, FLOWS_A_ROUND):
                sender.sendto(b"", (server.address, port))

        return lambda: send

    times = paired(side(large[1]), side(large[2]), 40)
    report(f"{FLOWS_A_ROUND} new flows under all policies, and one", *map(median, times), 1.3)


def test_a_served_add(large, paired, report):
    def side(node):
        calls = []

        def prepare():
            if calls:
                calls.pop()("DEL")
            calls.append(node.prepare("ns0")[1])
            time.sleep(0.2)  # As a runtime takes to make a sandbox.
            return lambda: calls[-1]("ADD")

        return prepare

    for node in large[1:]:  # Earlier tests' flows would slow both sides, and hide the difference.
        node.host.run([program("conntrack"), "-F"])
    times = paired(side(large[1]), side(large[3]), 40)
    assert "left a call" not in large[1].log.read_text()
    report("a served ADD with NetworkPolicy, and without", *map(median, times), 1.5)


def test_memory(large, benchmark, report):
    def peak():
        status = Path(f"/proc/{large[1].process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    report("peak memory with NetworkPolicy, and 150 MiB", benchmark.pedantic(peak), 150, 1, "MiB")
