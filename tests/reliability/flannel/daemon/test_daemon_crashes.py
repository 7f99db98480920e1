"""The daemon, killed or failed at each step from its start to a change of leases."""

import os
import pickle
import shutil
import sys
import threading
from contextlib import nullcontext

import pytest

import flannel
from flannel.backends import underlay
from flannel.clients import follower, retries, workers
from flannel.daemon import lifecycle
from flannel.daemon.health import Health
from flannel.errors import SetupError
from flannel.model.lease import Claim, Lease, Update, published_mac
from hns.testing.host import METADATA
from tests.support import calls, nodes
from tests.support.steps import Fault, Process, at_every_step
from tests.support.tools import program
from tests.support.windows_node import lease_for, peer

FIRST = {"stays": peer(2), "moves": peer(3), "goes": peer(4)}
LATER = {"stays": peer(2), "moves": peer(3, host=33), "comes": peer(5), "joins": peer(6)}


class Store(flannel.Store):
    """It lists `first`, and changes to LATER once the node is ready."""

    def __init__(self, node, process, first):
        self._node, self._process, self._first = node, process, first
        self._is_ready = threading.Event()

    def watch(self):
        first = LATER if self._is_ready.is_set() else self._first
        yield Update({"n1": own_lease(self._node), **self._leases(first)}, is_complete=True)
        while not self._is_ready.wait(0.005):
            workers.checkpoint()
        yield Update({"goes": None, **self._leases(LATER)})
        workers.sleep(3600)

    def publish(self, node, lease):
        self._process.step("publish")
        (self._node.directory / "lease").write_bytes(pickle.dumps(lease))
        self._process.step("the reply to publish")

    def announce_ready(self, node):
        self._process.step("announce")
        self._is_ready.set()

    def _leases(self, peers):
        return {name: lease_for(each, self._node.config) for name, each in peers.items()}


def own_lease(node):
    path = node.directory / "lease"
    return pickle.loads(path.read_bytes()) if path.exists() else Lease(Claim(nodes.SUBNET))


def run(node, first, *disturbance):
    """Its value is True if the daemon lived to program LATER."""

    def work(process):
        stop, end_pass = threading.Event(), Health.end_pass

        def stop_when_done(health, problem, details, repairs):
            end_pass(health, problem, details, repairs)
            if not problem and details["peers"]["programmed"] == len(LATER):
                stop.set()

        def backend(*_):
            made = node.backend(lambda: None)
            made.drift = made.keepalives = list  # Threads would shuffle the steps.
            return made

        Health.end_pass, lifecycle.Daemon._backend = stop_when_done, backend
        retries._FIRST_SECONDS = retries._LAST_SECONDS = follower._SHORTEST_WATCH_SECONDS = 0.001
        if (
            node.sim or node.config.backend == "vxlan"
        ):  # Half of all steps, and the same on every backend.
            Health.publish = lambda _: None
        if node.sim:
            underlay.this_host, lifecycle._alone_with = lambda: node.host, nullcontext
        process.watch_threads("reconcile")
        process.watch_this_thread()
        try:
            flannel.run(Store(node, process, first), "n1", node.net_conf, node.options, stop)
        except (SetupError, OSError):
            sys.setprofile(None)
        return stop.is_set()

    with node.entered():
        return Process(work, node.sim, *disturbance).end()


@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.value)
@pytest.mark.parametrize("backend", ["vxlan", "host-gw"])
@pytest.mark.parametrize("system", ["linux", "hns"])
def test_it_converges(system, backend, fault, request, tmp_path, monkeypatch, record_property):
    has_rules = (system, backend) == ("linux", "vxlan")  # They are the same under host-gw.
    options = {"ip_masq": has_rules, "iptables_forward_rules": has_rules}
    node = nodes.on(system, backend, request, directory := tmp_path / "state", **options)
    if has_rules:
        monkeypatch.setenv("PATH", os.path.dirname(program("nft")))  # Each directory is a step.

    def start_afresh():
        node.reset()
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        (directory / "subnet.env").write_text(calls.SUBNET_ENV.replace("244.1.", "244.7."))

    def everything():
        found = [(directory / "subnet.env").read_text(), sorted(os.listdir(directory))]
        if node.sim:
            endpoints = [(e["Name"], e.get("_attached")) for e in node.sim.all("Endpoint")]
            found += [endpoints, len(node.sim.all("Network")), len(node.sim.host.forwarding)]
            found += [node.sim.host.next_hops(), calls.reservations(directory / node.config.name)]
        if has_rules:
            with node.entered(), open(f"/proc/sys/net/ipv6/conf/{nodes.DEVICE}/accept_ra") as ra:
                # Tables are listed in the order in which they were made.
                found += [ra.read(), sorted(node.machine.rules().split("table "))]
        return found

    start_afresh()
    assert run(node, FIRST).value
    undisturbed = everything()
    assert "10.244.1.1/24" in undisturbed[0]
    assert not node.sim or METADATA in node.sim.host.next_hops()

    def attempt(number):
        start_afresh()
        step, has_lived = run(node, FIRST, fault, number)
        assert has_lived or run(node, LATER).value, step
        assert (node.peers(), everything()) == (node.holding(LATER.values()), undisturbed), step
        mac = published_mac(own_lease(node).ipv4)
        assert mac.hex(":") == node.mac() if backend == "vxlan" else own_lease(node).backend_type
        return step

    assert len(at_every_step(attempt, record_property)) > 10
