"""No address is given twice, whatever the store says, and dead pods' addresses come back."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cni.attach import linux
from tests.support import calls
from tests.support import pods as systems
from tests.support.calls import SUBNET_ENV, reservations
from tests.support.tools import GO_PLUGINS, eventually

on_linux = pytest.mark.parametrize("pods", ["linux"], indirect=True)
on_hns = pytest.mark.parametrize("pods", ["hns", "docker"], indirect=True)
FIVE = {f"10.244.1.{last}" for last in range(2, 7)}


@pytest.fixture(params=["linux", "hns"])
def pods(request, tmp_path):
    pods = systems.on(request.param, request, tmp_path)
    pods.subnet_file.write_text(SUBNET_ENV.replace("/24", "/29"))
    return pods


def add(pods, *names):
    return [pods.call("ADD", name).address() for name in names]


def kill(pods, *names):
    """As a power cut does: no DEL follows."""
    if pods.sim:
        endpoints = pods.sim.objects["Endpoint"]
        for key in [k for k, e in endpoints.items() if e["Name"].removesuffix("_cbr0") in names]:
            del endpoints[key]
    else:
        batch = "".join(f"netns del {name}\n" for name in names)
        left = len(pods.node.ip("link show type veth")) - len(names)
        pods.node.run("ip -batch -", input=batch.encode())
        eventually(lambda: len(pods.node.ip("link show type veth")) == left)
    for name in names:
        if pods.sim:
            pods.vanish(name)
        else:
            pods.namespaces[name] = None


def forget(pods, pattern="10.*"):
    for path in pods.store.glob(pattern):
        path.unlink()


def reserve_by_hand(pods, name):
    ipam = {"subnet": "10.244.1.0/29", "dataDir": str(pods.store.parent)}
    config = {"cniVersion": "1.0.0", "name": "cbr0", "ipam": ipam}
    return calls.in_process("host-local", calls.environment("ADD", name), config).address()


@on_linux
def test_two_configs_that_share_a_subnet_file_share_no_address(pods):
    given = []
    for number, name in enumerate(["first", "second", "first", "second", "third"]):
        pods.config["name"] = name
        given += add(pods, f"pod{number}")
    assert sorted(given) == sorted(FIVE)
    assert all(pods.is_connected(f"pod{number}") for number in range(5))
    assert "no IP addresses" in pods.call("ADD", "pod5").error(11)


@on_linux
def test_an_add_under_another_name_skips_an_address_that_is_being_attached(pods, monkeypatch):
    chosen, overtaken, attach = threading.Event(), threading.Event(), linux._Site.attach

    def slow(site, *arguments):
        if not chosen.is_set():
            chosen.set()
            assert overtaken.wait(30)
        return attach(site, *arguments)

    monkeypatch.setattr(linux._Site, "attach", slow)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(add, pods, "a")
        assert chosen.wait(30)
        pods.config = pods.config | {"name": "second"}
        second = add(pods, "b")
        overtaken.set()
        assert (first.result(), second) == (["10.244.1.2"], ["10.244.1.3"])


def test_another_data_directory_repeats_no_address(pods, tmp_path):
    given = add(pods, "a", "b")
    pods.config["ipam"] = {"dataDir": str(tmp_path / "other")}
    assert sorted(given + add(pods, "c", "d", "e")) == sorted(FIVE)


def test_reservations_deleted_under_running_pods_are_not_given_again(pods):
    given = add(pods, "a", "b", "c", "d", "e")
    pods.call("DEL", "c").ok()
    forget(pods)
    assert add(pods, "f") == [given[2]]
    assert "no IP addresses" in pods.call("ADD", "g").error(11)
    pods.call("STATUS", "g").error(50)
    assert {path.name for path in pods.saved.iterdir()} == set("abdef")


@on_linux
@pytest.mark.parametrize("pattern", ["10.*", "fd00*"])
def test_a_pod_that_lost_one_familys_reservation_keeps_that_address(pods, pattern):
    pods.node.write_previous_lease("10.244.1.0/29", "fd00:10:244:1::/125")
    pods.subnet_file.write_text(pods.node.subnet_file.read_text())
    first = pods.call("ADD", "a").ok()["ips"]
    forget(pods, pattern)
    forget(pods, "last_reserved_ip.*")
    second = pods.call("ADD", "b").ok()["ips"]
    assert len({ip["address"] for ip in first + second}) == 4


@on_linux
def test_a_pod_whose_sandbox_took_its_address_keeps_it_without_a_reservation(pods):
    add(pods, "a", "b", "c", "d", "gvisor")
    pods.namespaces["gvisor"].run("ip addr flush dev eth0")
    forget(pods)
    assert "no IP addresses" in pods.call("ADD", "f").error(11)


@on_linux
def test_addresses_of_the_node_and_of_gos_pods_are_skipped(pods):
    ipam = {"type": "host-local", "subnet": "10.244.1.0/29"}
    config = {"cniVersion": "1.0.0", "name": "go", "type": "bridge", "ipam": ipam}
    assert pods.node.plugin("ADD", config, pods.node.pod("g"), GO_PLUGINS).address() == "10.244.1.2"
    pods.node.run("ip addr add 10.244.1.3/32 dev lo")
    assert add(pods, "a") == ["10.244.1.4"]
    direct = config | {"name": "direct", "type": "host-local"}
    assert pods.node.plugin("ADD", direct).address() == "10.244.1.5"


def test_a_requested_address_is_refused_while_its_pod_lives(pods):
    pods.config["runtimeConfig"] = {"ips": ["10.244.1.4"]}
    add(pods, "a")
    forget(pods)
    before = pods.everything()
    assert "10.244.1.4 is in use" in pods.call("ADD", "b").error(11)
    assert pods.everything() == before
    kill(pods, "a")
    assert add(pods, "b") == ["10.244.1.4"]
    kill(pods, "b")  # Its reservation stands.
    assert add(pods, "c") == ["10.244.1.4"]


def test_a_reservation_is_given_up_if_another_pod_has_taken_its_address(pods, tmp_path):
    own, (address,) = pods.config["ipam"], add(pods, "a")
    kill(pods, "a")
    pods.config["ipam"] = {"dataDir": str(tmp_path / "other")}
    assert add(pods, "b") == [address]
    pods.config["ipam"] = own
    del pods.namespaces["a"]
    assert add(pods, "a") == ["10.244.1.3"]
    assert reservations(pods.store) == {"10.244.1.3": "a"}


def test_an_address_in_use_from_another_ipam_plugin_is_refused(pods, tmp_path, monkeypatch):
    result = {"cniVersion": "1.1.0", "ips": [{"address": "10.244.1.2/29"}]}
    script = f"echo $CNI_COMMAND >> {tmp_path}/calls; echo '{json.dumps(result)}'"
    (tmp_path / "fixed").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "fixed").chmod(0o755)
    plain = calls.environment
    monkeypatch.setattr(calls, "environment", lambda *given: plain(*given, CNI_PATH=str(tmp_path)))
    pods.config["ipam"] = {"type": "fixed"}
    assert add(pods, "a", "a") == ["10.244.1.2"] * 2
    before = pods.everything()
    assert "fixed gave 10.244.1.2, which is in use" in pods.call("ADD", "b").error(11)
    assert pods.everything() == before
    assert (tmp_path / "calls").read_text().split()[-1] == "DEL"


def test_after_three_power_cuts_with_110_pods_all_start(pods):
    pods.subnet_file.write_text(SUBNET_ENV)
    pods.config["delegate"]["ipMasq"] = False
    names = []
    for boot in range(3):
        kill(pods, *names)
        names = [f"boot{boot}-{number}" for number in range(110)]
        assert len(set(add(pods, *names))) == 110
    assert set(reservations(pods.store).values()) == set(os.listdir(pods.saved)) == set(names)


def test_a_full_range_is_reclaimed_by_parallel_adds_and_status_agrees(pods):
    by_hand = reserve_by_hand(pods, "printer")
    add(pods, "live")
    before = pods.everything()
    add(pods, "a", "b", "c")
    pods.call("STATUS", "live").error(50)
    kill(pods, "a", "b", "c")
    (pods.saved / "a").write_bytes(b"")
    pods.call("STATUS", "live").ok()
    for name in "def":
        pods.netns(name)
    with ThreadPoolExecutor() as pool:
        given = {address for (address,) in pool.map(lambda name: add(pods, name), "def")}
    assert len(given) == 3
    assert "no IP addresses" in pods.call("ADD", "g").error(11)
    for name in "def":
        pods.call("DEL", name).ok()
    assert pods.everything() == before
    assert reservations(pods.store)[by_hand] == "printer"


def test_a_pod_without_our_mark_is_reclaimed_once_its_add_must_have_ended(pods):
    """Go's plugins hold no lock between reserving an address and using it."""
    *_, address = add(pods, "a", "b", "c", "d", "by-go")
    kill(pods, "by-go")
    forget(pods, "pod.*")
    pods.call("ADD", "e").error(11)
    for path in (pods.store / address, pods.saved / "by-go"):
        os.utime(path, (0, 0))
    assert add(pods, "e") == [address]


@on_hns
def test_an_endpoint_of_the_same_name_on_another_network_stays(pods):
    pods.subnet_file.write_text(SUBNET_ENV)
    pods.sim.add_endpoint("a_cbr0", pods.sim.add_network("other", "NAT"), "10.244.1.99")
    before = pods.objects()
    for ending in ("DEL", "GC"):
        add(pods, "a")
        pods.call(ending, "a").ok()
        assert pods.objects() == before
