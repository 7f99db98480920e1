"""The agent in lockstep with a model, under any order of leases, drift, errors and restarts."""

import errno
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_network
from itertools import permutations
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import flannel
from flannel.backends.underlay import Locator
from flannel.clients.follower import Inbox
from flannel.daemon import loop, publisher
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.reconcile import Reconciler
from flannel.model.lease import Claim, Lease, Update, published_mac
from hns.testing.documents import E_FAIL, RPC_UNAVAILABLE, Refusal
from tests.support import nodes
from tests.support.windows_node import lease_for
from tests.support.windows_node import peer as numbered_peer
from vxlan.netlink import Socket
from vxlan.peers import Peer

NAMES = st.sampled_from("abcd")
# Few enough to clash: two subnets overlap, one is this node's, and one address is off the LAN.
SUBNETS = [*(f"10.244.{n}.0/24" for n in (2, 3, 4, 5, 6, 1)), "10.244.2.0/23"]
PEERS = st.builds(
    Peer,
    st.sampled_from(SUBNETS).map(ip_network),
    st.sampled_from([*(f"192.0.2.{n}" for n in range(20, 25)), "203.0.113.9"]).map(ip_address),
    st.integers(1, 7).map(lambda n: bytes([2, 0, 0, 0, 0, n])),
)


class LockstepInbox(Inbox):
    def __init__(self):
        super().__init__()
        self.is_idle, self.may_go = threading.Semaphore(0), threading.Semaphore(0)
        self.arrivals = []  # One for each step of a comparison.

    def take_all_but(self, name):
        if self.arrivals:
            self.put(self.arrivals.pop(0))
        return super().take_all_but(name)

    def take(self, timeout):
        self.is_idle.release()
        self.may_go.acquire()
        return super().take(0)

    def interrupt(self, error):
        super().interrupt(error)
        self.may_go.release()


class Cluster(flannel.Store):
    def __init__(self):
        self.own, self.inbox = Lease(Claim(nodes.SUBNET)), None

    def watch(self):
        raise NotImplementedError("the model fills the inbox")

    def publish(self, node, lease):
        self.own = lease
        self.inbox.put(Update({node: lease}))


class Machine(RuleBasedStateMachine):
    def __init__(self, node, world):
        super().__init__()
        self.node, self.world, self.cluster = node, world, Cluster()
        self.current = {}  # Each node's peer, and whether its lease can be read.
        world.calls_until_error = None
        node.reset()
        for saved in node.directory.glob("*.json"):
            saved.unlink()
        self._start()

    @initialize(calls=st.integers(0, 30))
    def fail_at_least_once(self, calls):
        self.fail_soon(calls, E_FAIL)

    @rule(name=NAMES, peer=PEERS, is_heard=st.booleans())
    def lease(self, name, peer, is_heard):
        self._change(name, (peer, True), is_heard)

    @rule(name=NAMES, peer=PEERS, field=st.sampled_from(["public_ip", "mac"]))
    def move(self, name, peer, field):
        old, _ = self.current.get(name, (peer, True))
        self._change(name, (old._replace(**{field: getattr(peer, field)}), True), True)

    @rule(name=NAMES, peer=PEERS, is_heard=st.booleans())
    def garble(self, name, peer, is_heard):
        self._change(name, (self.current.get(name, (peer,))[0], False), is_heard)

    @rule(name=NAMES, is_heard=st.booleans())
    def leave(self, name, is_heard):
        self._change(name, None, is_heard)

    @rule(name=NAMES, peer=st.none() | PEERS, step=st.integers(0, 3))
    def change_during_a_comparison(self, name, peer, step):
        self._turn()
        self.current.pop(name, None) if peer is None else self.current.update({name: (peer, True)})
        self.inbox.arrivals = [*[Update({})] * step, Update({name: self._lease(name)})]
        self.world.now += 31
        self.has_drifted = True  # Until the pass after it: the lease may clash with another.
        self._turn()
        self.world.counts["changes during a comparison"] += not self.inbox.arrivals
        while self.inbox.arrivals:
            self.inbox.put(self.inbox.arrivals.pop())
        self.has_drifted = bool(self.health.problems())
        self._turn()

    @rule(missed=NAMES)
    def relist(self, missed):
        self.current.pop(missed, None)
        self._list()
        self._turn()

    @rule()
    def lose_own_annotations(self):
        self.cluster.publish("n1", Lease(Claim(nodes.SUBNET)))
        self._turn()

    @rule(choice=st.integers(0, 29))
    def drift(self, choice):
        self.node.drift(choice)
        self.has_drifted = True

    @rule(calls=st.integers(0, 12), code=st.sampled_from([E_FAIL, RPC_UNAVAILABLE]))
    def fail_soon(self, calls, code):
        self.world.calls_until_error, self.world.code = calls, code

    @rule()
    def timer(self):
        self.world.now += 31
        self.has_drifted = False
        self._turn()

    @rule()
    def restart(self):
        self._stop()
        self._start()

    def teardown(self):
        try:
            self.world.calls_until_error = None
            self.timer()
            assert self.health.problems() == []
            if self.node.config.backend == "vxlan":
                assert published_mac(self.cluster.own.ipv4).hex(":") == self.node.mac()
            writes = self.reconciler.writes
            self.timer()
            assert self.reconciler.writes == writes
        finally:
            self._stop()

    def _start(self):
        node, self.stop = self.node, threading.Event()
        self.cluster.inbox = self.inbox = LockstepInbox()
        backend = node.backend(lambda: None)
        backend.drift = list  # The timer stands in for them.
        backend.keepalives = list
        self.family = family = Family(node.config, Locator(node.host, node.options, 4), backend)
        self.reconciler = Reconciler("n1", self.cluster, [family], node.options)
        self.health = Health(str(node.directory / "status.json"), None)
        follower = SimpleNamespace(inbox=self.inbox, start=lambda: None, stop=lambda: None)
        self.pool = ThreadPoolExecutor(1)
        with node.entered():
            running = loop.Agent(follower, self.reconciler, self.health, self.stop)
            self.running = self.pool.submit(running.run)
        assert self.inbox.is_idle.acquire(timeout=60)
        self.last_good, self.has_drifted = {}, False
        self._list()
        self._turn()

    def _stop(self):
        self.stop.set()
        self.pool.shutdown()
        self.running.result()

    def _lease(self, name):
        if name not in self.current:
            return None
        peer, is_legible = self.current[name]
        lease = lease_for(peer, self.node.config)
        return lease if is_legible else lease._replace(ipv4=lease.ipv4._replace(public_ip=None))

    def _list(self):
        leases = {name: self._lease(name) for name in self.current}
        self.inbox.put(Update({"n1": self.cluster.own, **leases}, is_complete=True))

    def _change(self, name, entry, is_heard):
        self.current.pop(name, None) if entry is None else self.current.update({name: entry})
        self.inbox.put(Update({name: self._lease(name)}))
        if is_heard:
            self._turn()

    def _turn(self):
        self.last_good = {
            name: peer if is_legible else self.last_good[name]
            for name, (peer, is_legible) in self.current.items()
            if is_legible or (name in self.last_good and self.last_good[name].subnet == peer.subnet)
        }
        is_first, held = not self.family._has_adopted, []
        if is_first:
            held = self.node.held()
        self.inbox.may_go.release()
        assert self.inbox.is_idle.acquire(timeout=60), self.running
        if is_first and self.family._has_adopted:
            self._inherit(held)
        if not self.has_drifted and not self.health.problems():
            self.world.counts["checks"] += 1
            assert self.node.peers() in list(map(self.node.holding, self._right_answers()))

    def _inherit(self, held):
        """What the last daemon left stands in for a lease that cannot be read."""
        names = {peer.subnet: name for name, (peer, _) in self.current.items()}
        taken = {peer.subnet for peer in self.last_good.values()}
        self.last_good |= {names[p.subnet]: p for p in held if p.subnet in names.keys() - taken}

    def _right_answers(self):
        """There is one, unless leases clash; then either may have been first."""
        for order in permutations(self.last_good.values()):
            admitted = []
            for peer in order:
                subnets = [nodes.SUBNET, *(each.subnet for each in admitted)]
                macs = [
                    each.mac
                    for each in admitted
                    if each.mac and self.node.config.backend == "vxlan"
                    if each.public_ip != peer.public_ip
                ]
                if not any(map(peer.subnet.overlaps, subnets)) and peer.mac not in macs:
                    admitted.append(peer)
            yield admitted


@pytest.mark.parametrize(
    ("system", "backend"),
    [
        *(("linux", backend) for backend in ("vxlan", "direct", "host-gw")),
        *(("hns", backend) for backend in ("vxlan", "host-gw")),
    ],
)
def test_it_ends_in_the_wanted_state(
    system, backend, request, tmp_path, monkeypatch, record_property
):
    node = nodes.on(system, backend, request, tmp_path, iptables_forward_rules=False)
    world = SimpleNamespace(now=1.0, counts=Counter())
    for module in (loop, publisher):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: world.now))

    def maybe_fail(*_):
        if world.calls_until_error == 0:
            world.calls_until_error = None
            world.counts["errors"] += 1
            raise Refusal(world.code) if node.sim else OSError(errno.ENOBUFS, "no buffer space")
        if world.calls_until_error:
            world.calls_until_error -= 1

    def exchange(*arguments, real=Socket._exchange):
        maybe_fail()
        replies = real(*arguments)
        first = next(replies)
        maybe_fail()  # The kernel has acted.
        yield first
        yield from replies

    def reconcile_changes(self, real=Reconciler.reconcile_changes):
        writes, is_done = self.writes, real(self)
        world.counts["changes-only passes"] += is_done
        world.counts["of them with writes"] += is_done and self.writes > writes
        return is_done

    monkeypatch.setattr(Socket, "_exchange", exchange)
    monkeypatch.setattr(Reconciler, "reconcile_changes", reconcile_changes)
    if node.sim:
        node.sim.queries_until_up = 0
        node.sim.on_request = maybe_fail
        node.sim.on_reply = lambda name: "Close" in name or maybe_fail()
    limits = settings(
        max_examples=12 if node.sim else 6,
        stateful_step_count=40,
        deadline=None,
        phases=[Phase.generate],  # Shrinking takes minutes on a real kernel.
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: Machine(node, world)), settings=limits)
    record_property("counts", dict(world.counts))
    # HNS has no way to change a peer without reading them all.
    covered = ["checks", "errors", "changes-only passes"]
    if not node.sim:
        covered += ["of them with writes", "changes during a comparison"]
    assert all(world.counts[each] for each in covered), world.counts


def test_a_host_gw_peer_that_leaves_the_lan_loses_its_old_route(node, tmp_path):
    machine, near = nodes.LinuxNode(tmp_path, "host-gw", node), numbered_peer(2)
    far = near._replace(public_ip=ip_address("203.0.113.9"))
    with node.entered():
        backend = machine.backend(None)
        underlay = Locator(machine.host, machine.options, 4).locate()
        backend.prepare(underlay, nodes.SUBNET, None, force_mac=False)
        assert (backend.sync([near]), machine.peers()) == ({}, machine.holding([near]))
        assert (list(backend.sync([far])), machine.peers()) == ([far], machine.holding([]))
