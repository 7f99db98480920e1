"""Files that a power cut has torn, disks that are full or read-only, and things that are gone."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from hns.testing.documents import E_FAIL, Refusal
from tests.support import pods as systems
from tests.support.calls import SUBNET_ENV, reservations

TORN = [b"", b"\0" * 40, b"\xff\xfe\x00\xd8 \x9c\r\n\x01", b"{ not what was written"]


@pytest.fixture(params=["linux", "hns"])
def pods(request, tmp_path):
    return systems.on(request.param, request, tmp_path)


class Disk:
    """A small tmpfs in the node's own mount namespace."""

    def __init__(self, node):
        self._node, self.path = node, Path(f"/proc/{node.pid}/root/run/disk")
        node.run("mkdir /run/disk")
        node.run("mount -t tmpfs -o size=256k,nr_inodes=64 disk /run/disk")

    def spoil(self, how):
        if how == "read-only":
            self._node.run("mount -o remount,ro /run/disk")
            return
        with suppress(OSError):
            for number in range(65):
                (self.path / f"filler{number}").write_bytes(bytes(1 << 18 if how == "full" else 0))

    def mend(self):
        self._node.run("mount -o remount,rw /run/disk")
        for filler in self.path.glob("filler*"):
            filler.unlink()


@pytest.fixture(params=["linux", "hns"])
def on_disk(request, node):
    disk = Disk(node)
    return systems.on(request.param, request, disk.path), disk


def beside_a_live_pod(pods):
    """Adds the victim, and returns what there was before it."""
    pods.call("ADD", "live").ok()
    before = pods.everything()
    pods.call("ADD", "victim").ok()
    return before


def with_five_addresses(pods):
    pods.subnet_file.write_text(SUBNET_ENV.replace("/24", "/29"))


def test_del_releases_everything_whatever_its_saved_config_has_become(pods):
    before = beside_a_live_pod(pods)
    whole = (record := pods.saved / "victim").read_bytes()
    changes = [{"ipam": None}, {"ipam": 7}, {"type": ["x"]}, {"type": "../x"}, {"name": None}]
    changes.append({"ipam": {"type": "host-local", "dataDir": 7}})
    garbled = [json.dumps(json.loads(whole) | change).encode() for change in changes]
    for content in (*TORN, whole[:-1], b"[]", *garbled):
        pods.call("ADD", "victim").ok()
        record.write_bytes(content)
        pods.call("DEL", "victim").ok()
        assert pods.everything() == before, content


def test_a_torn_cursor_repeats_no_address(pods):
    given = [pods.call("ADD", "live").address()]
    for number, content in enumerate([*TORN, b"10.244.1.", b"10.9.9.9", b"fd00::1"]):
        (pods.store / "last_reserved_ip.0").write_bytes(content)
        given.append(pods.call("ADD", f"pod{number}").address())
    assert sorted(given) == sorted(reservations(pods.store))
    pods.assert_each_address_is_reserved_for_its_pod()


def test_ownerless_reservations_are_reclaimed_at_last_and_never_a_live_pods(pods):
    with_five_addresses(pods)
    assert pods.call("ADD", "live").address() == "10.244.1.2"
    for content in TORN:
        for last in range(2, 6):
            (pods.store / f"10.244.1.{last}").write_bytes(content)
        pods.call("GC", "live").ok()
        assert pods.call("ADD", "a").address() == "10.244.1.6"  # The one that was free.
        pods.call("STATUS", "live").ok()
        given = {pods.call("ADD", name).address() for name in "bcd"}
        assert given == {"10.244.1.3", "10.244.1.4", "10.244.1.5"}, content
        assert "no IP addresses" in pods.call("ADD", "e").error(11)
        for name in "abcd":
            pods.call("DEL", name).ok()
    pods.call("DEL", "live").ok()
    assert (pods.in_use(), pods.objects()) == (set(), set())


def test_gc_spares_a_live_pod_whose_reservation_now_names_another(pods):
    address = pods.call("ADD", "live").address()
    (pods.store / address).write_bytes(b"li")
    pods.call("GC", "live").ok()
    assert reservations(pods.store) == {address: "li"}
    pods.call("DEL", "live").ok()
    pods.call("GC", "live", keeping=()).ok()
    assert reservations(pods.store) == {}


def test_a_wiped_store_repeats_no_live_pods_address_and_loses_none_for_good(pods):
    with_five_addresses(pods)
    for name in "abc":
        pods.call("ADD", name).ok()
    pods.call("DEL", "a").ok()
    shutil.rmtree(pods.store.parent)
    for name in "ade":
        pods.call("ADD", name).ok()
    assert "no IP addresses" in pods.call("ADD", "f").error(11)
    pods.call("DEL", "b").ok()
    pods.call("ADD", "f").ok()
    assert len({address for _, address in pods.in_use()}) == 5


@pytest.mark.parametrize("lost", ["namespace", "subnet.env", "both, and the saved config"])
def test_del_releases_everything_without(pods, lost):
    before = beside_a_live_pod(pods)
    if lost != "subnet.env":
        pods.vanish("victim")
    if lost != "namespace":
        pods.subnet_file.unlink()
    if lost.startswith("both"):
        (pods.saved / "victim").unlink()
    for _ in range(2):
        pods.call("DEL", "victim").ok()
        assert pods.everything() == before


@pytest.mark.parametrize("how", ["full", "out of inodes", "read-only"])
@pytest.mark.parametrize("has_pods", [False, True], ids=["new", "used"])
def test_a_bad_disk_refuses_an_add_and_allows_its_del(on_disk, how, has_pods):
    pods, disk = on_disk
    if has_pods:
        pods.call("ADD", "live").ok()
    before, _ = pods.everything(), pods.netns("victim")
    disk.spoil(how)
    assert str(disk.path) in pods.call("ADD", "victim").error(5)
    assert pods.everything() == before
    pods.call("DEL", "victim").ok()
    disk.mend()
    pods.call("ADD", "victim").ok()
    pods.assert_each_address_is_reserved_for_its_pod()


@pytest.mark.parametrize("how", ["full", "out of inodes"])
@pytest.mark.parametrize("command", ["DEL", "GC"])
def test_a_full_disk_stops_no_release(on_disk, how, command):
    pods, disk = on_disk
    before = beside_a_live_pod(pods)
    disk.spoil(how)
    pods.call(command, "victim").ok()
    assert pods.everything() == before


def test_on_a_read_only_disk_del_detaches_and_asks_to_be_called_again(on_disk):
    pods, disk = on_disk
    before = beside_a_live_pod(pods)
    disk.spoil("read-only")
    assert "Read-only" in pods.call("DEL", "victim").error(5)
    assert (pods.in_use(), pods.objects()) == before[1:]
    disk.mend()
    pods.call("DEL", "victim").ok()
    assert pods.everything() == before


@pytest.mark.parametrize("pods", ["hns"], indirect=True)
def test_a_del_that_failed_never_says_not_found(pods):
    before = beside_a_live_pod(pods)

    def refuse():
        raise Refusal(E_FAIL, "Element Not Found.")

    pods.sim.before("HcnDeleteEndpoint", refuse)
    assert "Element missing" in pods.call("DEL", "victim").error(5)
    pods.assert_each_address_is_reserved_for_its_pod()
    pods.call("DEL", "victim").ok()
    assert pods.everything() == before
