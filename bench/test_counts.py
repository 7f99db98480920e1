"""What can be counted, and so asserted: modules, netlink messages and HNS calls."""

import queue
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cni
import flannel
from bench.clusters import NET_CONF, peers
from flannel.daemon import loop
from flannel.daemon.reconcile import Reconciler
from flannel.model.lease import claim_for
from flannel.model.netconf.vxlan import Vxlan
from tests.support.calls import SUBNET_ENV, encode, environment, in_process, stock_conflist
from tests.support.tools import eventually
from tests.support.windows_node import OVERLAY, Node, remote_subnets
from vxlan.netlink import Socket

STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **stock_conflist()["plugins"][0]}


@pytest.fixture
def messages(monkeypatch):
    sent, exchange = [], Socket._exchange

    def noted(self, batch, flags):
        sent.extend(message.purpose for message in batch)
        return exchange(self, batch, flags)

    monkeypatch.setattr(Socket, "_exchange", noted)
    return sent


def with_state_in(directory, config):
    (directory / "subnet.env").write_text(SUBNET_ENV)
    ipam = {"dataDir": str(directory / "networks")}
    paths = {"subnetFile": str(directory / "subnet.env"), "dataDir": str(directory / "saved")}
    return config | paths | {"ipam": ipam}


def test_modules_that_a_launcher_imports(node, launchers):
    def imported(*arguments, pod):
        env = environment("ADD", pod, node.pod(pod).netns)
        command = [sys.executable, "-IS", "-X", "importtime", *arguments]
        trace = node.run(command, env=env, input=encode(STOCK)).stderr.decode()
        return set(re.findall(r"\d \| +(\S+)$", trace, re.M))

    node.write_subnet_env()
    bare = imported("-c", "", pod="none")
    alone = {name.partition(".")[0] for name in imported(launchers / "flannel", pod="alone")}
    assert alone - sys.stdlib_module_names == {"launcher", "cni", "vxlan"}
    node.serve()
    served = imported(launchers / "flannel", pod="served") - bare - {"_socket"}  # Built in, or not.
    assert served == {"launcher"}


def test_netlink_messages_of_an_add(node, messages):
    config = encode(with_state_in(node.directory, STOCK))
    for name in ("first", "second"):
        env = environment("ADD", name, f"/proc/{node.pid}/root{node.pod(name).netns}")
        messages.clear()
        with node.entered():
            assert cni.run("flannel", env, config).exit_code == 0
    assert len(messages) == 24, messages


class Store(flannel.Store):
    def __init__(self, leases):
        self.leases, self.changes = leases, queue.Queue()

    def watch(self):
        yield flannel.Update(self.leases, is_complete=True)
        while True:
            yield flannel.Update(self.changes.get())

    def publish(self, node, lease):
        self.leases[node] = lease


@pytest.mark.parametrize("count", [50, 5000])
def test_netlink_messages_of_a_heartbeat_and_a_new_lease(node, messages, monkeypatch, count):
    config, (own, new, *others) = Vxlan(None, "", 4096, 4789), peers(count + 2)

    def lease(peer):
        return flannel.Lease(claim_for(peer, config), backend_type="vxlan")

    store = Store({str(peer.subnet): lease(peer) for peer in others} | {"n1": lease(own)})
    passes, reconcile, stop = [], Reconciler.reconcile, threading.Event()
    monkeypatch.setattr(Reconciler, "reconcile", lambda *given: passes.append(reconcile(*given)))
    monkeypatch.setattr(loop, "RESYNC_SECONDS", 3600)
    options = flannel.Options(subnet_file=str(node.subnet_file), iptables_resync=7200)
    with node.entered(), ThreadPoolExecutor() as pool:
        running = pool.submit(flannel.run, store, "n1", NET_CONF, options, stop)
        try:
            eventually(lambda: len(passes) == 2)  # The second, once it is listening for drift.
            messages.clear()
            store.changes.put({str(peer.subnet): lease(peer) for peer in others})
            eventually(store.changes.empty)
            store.changes.put({"new": lease(new)})
            eventually(lambda: node.status()["peers"]["programmed"] == count + 1)
        finally:
            stop.set()
        running.result()
    table = "change the nftables table pyflannel-tunnel-flannel.4096"
    admission = [table, "change the nftables set", table]  # One transaction.
    assert messages == [*admission, "set neighbour entry", "set FDB entry", "set route"]


def test_hns_calls_of_an_add(sim, client, tmp_path, report):
    network = sim.add_network("cbr0", "Overlay")
    config, counts = with_state_in(tmp_path, STOCK | {"delegate": {"type": "win-overlay"}}), []
    for others in (range(0), range(10, 210)):
        for host in others:
            sim.add_endpoint(f"other{host}", network, f"10.244.1.{host}")
        env = environment("ADD", f"pod{len(counts)}", sim.add_namespace())
        sim.calls.clear()
        in_process("flannel", env, config, client).ok()
        counts.append(len(sim.calls))
    report("HNS calls for an ADD, beside Go's recorded 16", counts[1], 16, 14 / 16, "calls")
    assert counts[0] == counts[1] <= 14


def test_hns_calls_for_5000_peers(sim, client, tmp_path, report):
    sim.queries_until_up = 0
    own, *others = peers(5001)
    Node(client, tmp_path, OVERLAY).reconcile(*others, subnet=own.subnet)
    report("HNS calls for 5,000 peers, beside Go's 8 each", len(sim.calls), 40000, 0.005, "calls")
    assert (len(remote_subnets(sim)), len(sim.calls) <= 200) == (5000, True)
