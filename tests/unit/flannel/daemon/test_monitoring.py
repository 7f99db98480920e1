"""The limits of the peer probe, the reporter and the call counts."""

import threading
import time
from ipaddress import ip_address, ip_network

import pytest

import flannel
from cni import call_counts, files
from cni.config import Field
from flannel.daemon import peer_probe, reporter
from flannel.daemon.health import Health
from flannel.errors import FlannelError
from flannel.model import netconf
from flannel.model.lease import Lease, Update, claim_for
from flannel.model.peers import PeerTable
from tests.support.hosts import MIXED_NET_CONF
from tests.support.tools import eventually
from tests.support.windows_node import remote_subnets
from vxlan.peers import Peer

(CONFIG,) = netconf.parse(Field(MIXED_NET_CONF), windows=False)


def peer(number, vendor=b"\2\0\0"):
    subnet, address = ip_network(f"10.244.{number}.0/24"), ip_address(f"192.0.2.{number}")
    return Peer(subnet, address, vendor + number.to_bytes(3))


def lease(of):
    return Lease(claim_for(of, CONFIG), backend_type="vxlan")


class Network:
    """A table of peers, and a probe whose echoes are answered as `answering` says."""

    def __init__(self, monkeypatch, peers):
        self.table, self.sent, self.problems = PeerTable(CONFIG), [], []
        self.answering = lambda address: True
        self.change({name: lease(each) for name, each in peers.items()})
        self.probe = peer_probe.PeerProbe([self.table], self.problems.append)
        monkeypatch.setattr(peer_probe.echo, "exchange", self._exchange)

    def change(self, leases):
        self.table.update(leases)
        self.table.peers(peer(1), peer(1).public_ip)

    def round(self):
        self.probe.probe()
        return {node: result for (node, _), result in self.probe.results.items()}

    def _exchange(self, echoes, seconds):
        self.sent = echoes
        return {each: 0 for each in echoes if self.answering(each.address)}


def test_the_sample_is_bounded_and_replaces_a_peer_that_goes(monkeypatch):
    network = Network(monkeypatch, {f"n{number}": peer(number) for number in range(2, 200)})
    first = network.round()
    assert (len(first), len(network.sent)) == (16, 32)
    assert network.round() == first
    network.change({min(first): None})
    later = network.round()
    assert (len(later), first.keys() - later.keys()) == (16, {min(first)})


def test_silence_counts_only_twice_in_a_row_and_from_a_peer_that_must_answer(monkeypatch):
    windows = {name: peer(number, b"\0\x15\x5d") for name, number in (("quiet", 3), ("loud", 4))}
    network = Network(monkeypatch, {"linux": peer(2), **windows})
    network.answering = lambda address: address not in windows["quiet"].subnet
    healthy = {"linux": "answered", "quiet": "unknown", "loud": "answered"}
    assert [network.round(), network.round()] == [healthy] * 2
    network.answering = lambda address: address not in CONFIG.network
    assert network.round() == healthy
    assert not any(network.problems)
    assert network.round() == {"linux": "blocked", "quiet": "unknown", "loud": "blocked"}
    assert network.problems[-1]
    assert 3 * (peer_probe.PAUSE_SECONDS + peer_probe.WAIT_SECONDS) < 30


def test_a_report_that_hangs_holds_up_neither_a_pass_nor_the_stop(sim, client, tmp_path):
    class Hanging(flannel.Store):
        def watch(self):
            yield Update({"n1": Lease(flannel.Claim(peer(1).subnet))}, is_complete=True)
            assert is_asked.wait(30)
            yield Update({"n2": lease(peer(2))})
            stop.wait()

        def publish(self, node, lease):
            pass

        def report(self, node, report):
            is_asked.set()
            return is_over.wait(60)

    stop, is_asked, is_over = (threading.Event() for _ in range(3))
    paths = {"subnet_file": str(tmp_path / "subnet.env"), "ipam_dir": str(tmp_path)}
    arguments = (
        Hanging(),
        "n1",
        MIXED_NET_CONF,
        flannel.Options(report_status=True, **paths),
        stop,
    )
    daemon = threading.Thread(target=flannel.run, args=arguments, kwargs={"hns_client": client})
    daemon.start()
    try:
        eventually(lambda: is_asked.is_set() and remote_subnets(sim))
    finally:
        stop.set()
        daemon.join(10)
        has_ended = not daemon.is_alive()
        is_over.set()
    assert has_ended


def test_a_server_that_refuses_is_asked_less_and_less_often(monkeypatch, tmp_path):
    def refuse(report):
        asked.append(time.monotonic())
        raise FlannelError("403")

    for name in ("_TICK_SECONDS", "_FIRST_PAUSE_SECONDS"):
        monkeypatch.setattr(reporter, name, 0.01)
    asked, health = [], Health(str(tmp_path / "status.json"), None)
    health.report("reconcile", "")
    with reporter.reporting(refuse, health, [CONFIG]):
        eventually(lambda: len(asked) > 7)
    assert asked[7] - asked[6] > 0.3


@pytest.mark.parametrize("content", [None, b"", b"torn"])
def test_without_a_whole_file_a_call_is_not_counted(tmp_path, content):
    path = tmp_path / "subnet.calls"
    if content is not None:
        path.write_bytes(content)
    call_counts.add(str(path), "ADD", None, 0.1)
    assert files.read(str(path)) == content


def test_counts_outlive_a_daemon_and_a_held_lock_delays_a_call_only_briefly(tmp_path):
    call_counts.start(path := str(tmp_path / "subnet.calls"))
    call_counts.add(path, "DEL", 7, 0.03)
    with files.locked(path, call_counts._LOCKED_BYTE):
        call_counts.add(path, "DEL", 7, 1)
    call_counts.start(path)
    (counted,) = (each for each in call_counts.read(path) if any(each.calls))
    assert counted == ("DEL", "error", [0, 0, 1, *[0] * 9], 0.03)
