"""The daemon's threads and its status document, with the Windows backend."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import flannel
from flannel.backends.underlay import Host, Locator
from flannel.clients.follower import Follower
from flannel.clients.retries import Retries
from flannel.daemon import loop
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.metrics import Metrics
from flannel.daemon.reconcile import Reconciler
from flannel.errors import FlannelError
from flannel.model.lease import Claim, Lease, Update
from flannel.model.options import Options
from tests.simulator import model
from tests.support.calls import reservations
from tests.support.tools import eventually
from tests.support.windows_node import OVERLAY, SUBNET, lease_for, peer, routes


class Store(flannel.Store):
    def __init__(self):
        self.leases, self.watches = {"win1": Lease(Claim(SUBNET))}, []

    def watch(self):
        self.watches.append(changes := queue.Queue())
        yield Update(dict(self.leases), is_complete=True)
        yield Update({})
        while True:
            change = changes.get()
            if isinstance(change, Exception):
                raise change
            yield Update(change)

    def publish(self, node, lease):
        self.leases[node] = lease


@pytest.fixture
def daemon(start, client, tmp_path):
    store, stop, node = Store(), threading.Event(), start()
    paths = Options(subnet_file=str(tmp_path / "subnet.env"), ipam_dir=str(tmp_path))
    health = Health(str(tmp_path / "status.json"), Metrics(paths))
    follower = Follower(store.watch, partial(health.report, "store"))
    locator = Locator(Host(client.host.adapters, lambda version: 2), node.options, 4)
    reconciler = Reconciler("win1", store, [Family(OVERLAY, locator, node.backend)], node.options)

    def status():
        path = tmp_path / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    with ThreadPoolExecutor() as pool:

        def run():
            running = pool.submit(loop.Agent(follower, reconciler, health, stop).run)
            eventually(lambda: status().get("ready"), explain=status)
            return running

        yield SimpleNamespace(
            run=run, store=store, stop=stop, status=status, health=health, follower=follower
        )
        stop.set()


def test_subnet_env_waits_for_the_source_vip(daemon, sim, tmp_path):
    (obstacle := tmp_path / "flannel.4096").touch()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(daemon.run)
        eventually(lambda: "flannel.4096" in daemon.status().get("error", ""))
        assert not (tmp_path / "subnet.env").exists()
        obstacle.unlink()
        starting.result()
    assert reservations(obstacle) == {"10.244.1.2": "kube-proxy"}
    assert (tmp_path / "subnet.env").exists()


def test_status_names_each_peer_that_is_not_programmed(daemon, sim):
    daemon.store.leases |= {
        "good": lease_for(peer(2), OVERLAY),
        "linux": lease_for(peer(3), replace(OVERLAY, vni=1)),
        "starting": lease_for(peer(4)._replace(mac=b""), OVERLAY),
    }
    daemon.run()
    assert daemon.status()["peers"] == {
        "programmed": 1,
        "pending": 1,
        "faulty": 1,
        "pendingNodes": ["starting"],
        "faults": {"linux": "its VNI is 1, and ours 4096"},
        "faultKinds": {"linux": "other-vni"},
        "faultCounts": {"other-vni": 1},
    }
    garbled = Lease(Claim(*peer(2)[:2], "null"), backend_type="vxlan")
    changes = {"good": garbled, "linux": None, "starting": lease_for(peer(4), OVERLAY)}
    daemon.store.watches[-1].put(changes)
    eventually(lambda: list(daemon.status()["peers"]["faults"]) == ["good"])
    assert list(routes(sim)) == ["10.244.2.0/24", "10.244.4.0/24"]
    assert daemon.status()["peers"]["pending"] == 0


def test_a_hung_call_stops_neither_status_nor_shutdown(daemon, sim, clock, monkeypatch):
    monkeypatch.setattr(loop, "_LAST_PASS_SECONDS", 0.1)
    running, hanging, released = daemon.run(), threading.Event(), threading.Event()
    sim.before("HcnEnumerateNetworks", lambda: (hanging.set(), released.wait(30)))
    daemon.store.watches[-1].put({"n2": lease_for(peer(2), OVERLAY)})
    assert hanging.wait(30)
    clock(31)
    eventually(lambda: "has not returned" in daemon.status()["error"])
    assert daemon.health.is_alive
    daemon.health.hns_call_returned("HcnModifyNetwork", 31)  # Slow, then, but not hung.
    clock(170)
    assert daemon.health.is_alive
    clock(11)
    assert not daemon.health.is_alive
    daemon.stop.set()
    running.result(10)
    released.set()
    eventually(lambda: daemon.status()["ready"])


def test_hns_errors_are_reported_and_retried(daemon, sim):
    daemon.run()
    errors = []
    sim.fail("HcnEnumerateNetworks", model.RPC_UNAVAILABLE, times=3)
    sim.before("HcnModifyNetwork", lambda: errors.append(daemon.status()["error"]))
    daemon.store.watches[-1].put({"n2": lease_for(peer(2), OVERLAY)})
    eventually(lambda: routes(sim) and daemon.status()["ready"])
    assert "0x800706BA" in errors[0]
    assert (daemon.status()["error"], daemon.status()["lastError"]["text"]) == ("", errors[0])


def test_a_watch_that_was_abandoned_is_not_heard(daemon, sim):
    daemon.run()
    daemon.follower.start()
    eventually(lambda: len(daemon.store.watches) == 2)
    old, new = daemon.store.watches
    old.put({"n2": lease_for(peer(2), OVERLAY)})
    eventually(old.empty)
    new.put({"n3": lease_for(peer(3), OVERLAY)})
    assert list(eventually(lambda: routes(sim))) == ["10.244.3.0/24"]


def test_a_bug_in_either_thread_ends_the_daemon(daemon):
    running = daemon.run()
    daemon.store.watches[-1].put(KeyError("a bug"))
    with pytest.raises(KeyError):
        running.result(10)


def test_back_off_doubles_to_a_limit_and_starts_afresh_only_after_a_lasting_success(clock):
    retries, error = Retries(), FlannelError("down")
    assert [retries.failed(error) for _ in range(8)] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    retries.succeeded()
    assert retries.failed(error) == 5
    retries.succeeded()
    clock(6)
    assert retries.failed(error) == 0.1
