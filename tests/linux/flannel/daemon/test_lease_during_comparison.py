"""A lease that changes at any step of a comparison is programmed at once, and stays so."""

import itertools
import threading
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

import flannel
from flannel.backends.underlay import Locator
from flannel.clients.follower import Inbox
from flannel.daemon import loop
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.reconcile import Reconciler
from flannel.model.lease import Claim, Lease, Update
from tests.support import nodes
from tests.support.windows_node import lease_for, peer
from vxlan import comparison

BEFORE = {"stays": peer(2), "moves": peer(3), "leaves": peer(4)}
MOVED = peer(3)._replace(public_ip=ip_address("192.0.2.33"), mac=bytes([2, 0, 0, 0, 0, 33]))
CHANGES = {"moves": MOVED, "leaves": None, "joins": peer(5)}
AFTER = [peer(2), MOVED, peer(5)]


class Store(flannel.Store):
    def watch(self):
        raise NotImplementedError("the test fills the inbox")

    def publish(self, node, lease):
        pass


class Passes:
    """The daemon's passes, run one by one on this thread."""

    def __init__(self, machine):
        self._config, self.inbox = machine.config, Inbox()
        locator = Locator(machine.host, machine.options, 4)
        family = Family(machine.config, locator, machine.backend(None))
        self.reconciler = Reconciler("n1", Store(), [family], machine.options)
        health = Health(str(machine.directory / "status.json"), None)
        health.end_pass = lambda problem, details, repairs: self.ends.append((problem, repairs))
        follower, self.ends = SimpleNamespace(inbox=self.inbox), []
        self._agent = loop.Agent(follower, self.reconciler, health, threading.Event())
        own = {"n1": Lease(Claim(nodes.SUBNET))}
        self.reconciler.observe(Update(own | self._leases(BEFORE), is_complete=True))
        self.compare()

    def compare(self, changes=None, at=None, after_step=lambda: None):
        """The changes come before step `at`. Returns the number of steps."""
        steps = itertools.count()

        def take_all_but(name):
            if (step := next(steps)) == at:
                self.inbox.put(Update(self._leases(changes)))
            return Inbox.take_all_but(self.inbox, name) if step == at else {}

        def give_way():
            has_changed = loop.Agent._give_way(self._agent)
            if has_changed:
                after_step()
            return has_changed

        self.inbox.take_all_but, self._agent._give_way = take_all_but, give_way
        self._agent._full_pass(is_repair=True)
        assert self.ends[-1][0] == ""
        return next(steps)

    def _leases(self, peers):
        return {name: each and lease_for(each, self._config) for name, each in peers.items()}


@pytest.mark.parametrize("damage", ["", "ip route flush root 10.244.0.0/16"])
@pytest.mark.parametrize("backend", ["vxlan", "direct", "host-gw"])
def test_at_every_step(node, tmp_path, monkeypatch, backend, damage):
    monkeypatch.setattr(comparison, "_WRITES_IN_A_STEP", 1)
    machine = nodes.LinuxNode(tmp_path, backend, node, iptables_forward_rules=False)

    def damaged():
        machine.reset()
        passes = Passes(machine)
        if damage:
            node.run(damage)
        return passes

    with node.entered():
        steps = damaged().compare()
        assert steps >= (4 if damage else 1)
        for step in range(steps):
            passes, seen = damaged(), []
            passes.compare(CHANGES, step, lambda seen=seen: seen.append(machine.held()))
            assert peer(5).subnet in {each.subnet for each in seen[0]}
            assert machine.peers() == machine.holding(AFTER)
            assert passes.ends[-1][1] <= (3 if damage else 0)  # A lease's writes are no repairs.


def test_this_nodes_lease_and_a_new_listing_are_left_for_the_next_pass():
    inbox = Inbox()
    inbox.put(({"n1": "own", "n2": "other"}, False))
    assert inbox.take_all_but("n1") == {"n2": "other"}
    assert inbox.take(0) == ({"n1": "own"}, False)
    inbox.put(({"n2": "other"}, True))
    assert inbox.take_all_but("n1") == {}
    assert inbox.take(0) == ({"n2": "other"}, True)
