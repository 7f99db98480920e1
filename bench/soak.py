"""Long runs, under which nothing may grow. Its name keeps it out of the default run.

make soak
"""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from tests.conftest import etcd
from tests.support import calls, windows_node
from tests.support.etcd import value
from tests.support.hosts import MIXED_NET_CONF, entries
from tests.support.tools import eventually

__all__ = ["etcd"]

CYCLES = int(os.environ.get("PYFLANNEL_SOAK_CYCLES", 10_000))
ROUNDS, PEERS, PARALLEL_PODS = 20, 20, 4
RESTART_EVERY = 4  # Rounds.
WARM_AFTER = RESTART_EVERY  # By then each kind of work has been done once.
MOST_GROWTH_KIB = 2048
STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}


class Usage(NamedTuple):
    kib: int
    descriptors: int
    threads: int


def usage(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return Usage(int(status["VmRSS"][0]), descriptors, int(status["Threads"][0]))


def usage_at_rest(pid):
    """The least of several readings, since a timer's pass holds a socket or two for a moment."""
    readings = []
    for _ in range(20):
        readings.append(usage(pid))
        time.sleep(0.02)
    return Usage(*map(min, zip(*readings, strict=True)))


def assert_flat(samples_by_name):
    for name, samples in samples_by_name.items():
        rows = [[number, *sample] for number, sample in enumerate(samples, 1)]
        print(f"\n{name}\n{tabulate(rows, ['round', *Usage._fields])}")
    for name, samples in samples_by_name.items():
        early, last = samples[: WARM_AFTER + 1], samples[-1]
        assert last.kib <= early[-1].kib + MOST_GROWTH_KIB, name
        assert last.descriptors <= max(each.descriptors for each in early), name
        assert last.threads <= max(each.threads for each in early), name


def peers_of_round(number):
    """Each is new, so that anything kept for a departed peer would show."""
    return {
        f"peer-{number}-{index}": (
            f"10.244.{100 + number % 2 * PEERS + index}.0/24",
            f"192.0.2.{100 + number % 2 * PEERS + index}",
            f"02:00:00:01:{number:02x}:{index:02x}",
        )
        for index in range(PEERS)
    }


def cycle(node, pod, containers):
    for container in containers:
        node.plugin("ADD", STOCK, pod, CNI_CONTAINERID=container).address()
        node.plugin("DEL", STOCK, pod, CNI_CONTAINERID=container).ok()


def test_linux(make_host, cluster, etcd, launchers):
    """The node on Kubernetes takes all the cycles; another, on etcd, takes a tenth as many."""
    on_api, on_etcd = make_host("n1", 11), make_host("n2", 12)
    cluster.add_node("n1", "10.244.1.0/24")
    etcd.configure(MIXED_NET_CONF | {"SubnetMin": "10.244.2.0", "SubnetMax": "10.244.2.0"})
    kubernetes = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    daemons = {
        on_api: on_api.flanneld("--serve-cni", "--ip-masq", *kubernetes).ready(),
        on_etcd: on_etcd.flanneld("--serve-cni", "--ip-masq", etcd.flag).ready(),
    }
    on_api.bin = on_etcd.bin = launchers
    # The server declines a call during which one of these appears.
    on_api.run("mkdir -p /var/lib/cni/flannel /var/lib/cni/networks/cbr0")
    pods = [(on_api, on_api.pod(f"pod{n}")) for n in range(PARALLEL_PODS)]
    work = dict.fromkeys(pods, CYCLES // ROUNDS // PARALLEL_PODS)
    work[on_etcd, on_etcd.pod("pod")] = CYCLES // ROUNDS // 10
    samples, old = {node: [] for node in daemons}, {}

    def churn(old, new):
        for name, (subnet, *rest) in new.items():
            cluster.add_peer(name, subnet, *rest)
            etcd.put(subnet.replace("/", "-"), value(*rest))
        for name, (subnet, *_) in old.items():
            cluster.delete_node(name)
            etcd.delete(subnet.replace("/", "-"))

    def has_settled():
        wanted = entries(*old.values())
        return all(node.peers() == wanted and node.status()["ready"] for node in daemons)

    for number in range(1, ROUNDS + 1):
        with ThreadPoolExecutor(len(work)) as pool:
            running = [
                pool.submit(cycle, node, pod, [f"{pod.name}-{number}-{n}" for n in range(count)])
                for (node, pod), count in work.items()
            ]
            if number % RESTART_EVERY == 2:
                for store in (cluster, etcd):
                    store.kill()
                    store.start()
            churn(old, old := peers_of_round(number))
            for each in running:
                each.result()
        eventually(has_settled, 120)
        for node, daemon in daemons.items():
            samples[node].append(usage_at_rest(daemon.process.pid))

    assert_flat({"flanneld on Kubernetes": samples[on_api], "flanneld on etcd": samples[on_etcd]})
    for node, daemon in daemons.items():
        cycles = ROUNDS * sum(count for (host, _), count in work.items() if host is node)
        print(f"{node.name}: {cycles} cycles")
        assert [line for line in daemon.log().splitlines() if "left a call" in line] == []
        assert (daemon.log().count(" served in "), node.leftovers()) == (2 * cycles, [])
        assert "Traceback" not in daemon.log()


def test_hns(sim, client, tmp_path):
    """One client does the plugin's work and the daemon's, and HNS restarts under both."""
    sim.queries_until_up, config = 0, windows_node.OVERLAY
    node, namespace = windows_node.Node(client, tmp_path, config), sim.add_namespace()
    (tmp_path / "subnet.env").write_text(calls.SUBNET_ENV)
    conflist = STOCK | {
        "name": config.name,
        "delegate": {"type": "win-overlay"},
        "subnetFile": str(tmp_path / "subnet.env"),
        "dataDir": str(tmp_path / "saved"),
        "ipam": {"dataDir": str(tmp_path)},
    }
    samples, blocks, made = [], [], 0
    for number in range(1, ROUNDS + 1):
        if number % RESTART_EVERY == 2:
            sim.restart()
        for n in range(CYCLES // ROUNDS):
            if n % 10 == 0:
                node.reconcile(*(windows_node.peer(2 + (n // 10 + k) % 20) for k in range(10)))
            for command in ("ADD", "DEL"):
                env = calls.environment(command, f"pod-{number}-{n}", namespace)
                calls.in_process("flannel", env, conflist, client).ok()
                assert sim.leaks() == []
        made += len(sim.calls)
        sim.calls.clear()
        gc.collect()
        samples.append(usage(os.getpid()))
        blocks.append(sys.getallocatedblocks())
    assert_flat({f"{made} HNS calls, with no handle or string left after any cycle": samples})
    print(f"Python's allocated blocks: {blocks[WARM_AFTER]}, and at the end {blocks[-1]}")
    assert blocks[-1] - blocks[WARM_AFTER] < CYCLES // 2
    assert list(calls.reservations(tmp_path / config.name).values()) == ["kube-proxy"]
