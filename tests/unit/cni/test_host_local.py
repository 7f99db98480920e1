import errno
import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import environment, in_process, keeping, reservations
from tests.support.locks import is_awaited
from tests.support.tools import corpus_files, eventually

V4, V6 = [{"subnet": "10.244.1.0/24"}], [{"subnet": "fd00:10:244::/64"}]
SMALL = {"subnet": "10.244.1.0/29"}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "cbr0"


@pytest.fixture
def call(tmp_path):
    def call(command, ipam, container="pod1", env=None, **top):
        ipam = {"dataDir": str(tmp_path), **ipam}
        config = {"cniVersion": "1.1.0", "name": "cbr0", "ipam": ipam, **top}
        return in_process("host-local", environment(command, container) | (env or {}), config)

    return call


def addresses(answer):
    return [ip["address"] for ip in answer.ok()["ips"]]


def test_the_files_are_upstreams(call, store):
    assert addresses(call("ADD", {"ranges": [V4, V6]})) == ["10.244.1.2/24", "fd00:10:244::2/64"]
    assert {file.name: file.read_bytes() for file in store.iterdir()} == {
        "10.244.1.2": b"pod1\r\neth0",
        "fd00:10:244::2": b"pod1\r\neth0",
        "last_reserved_ip.0": b"10.244.1.2",
        "last_reserved_ip.1": b"fd00:10:244::2",
        "lock": b"",
    }
    assert (store / "10.244.1.2").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("path", corpus_files("recorded/linux/*/host-local-results.json"))
def test_recorded_results(path, tmp_path):
    for case in json.loads(path.read_text()):
        case["stdin"]["ipam"]["dataDir"] = str(tmp_path / case["case"])
        assert in_process("host-local", case["env"], case["stdin"]).ok() == case["stdout"]


def test_it_waits_for_upstreams_flock(call, store):
    store.mkdir()
    with ThreadPoolExecutor() as pool, (store / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        adding = pool.submit(call, "ADD", SMALL)
        eventually(lambda: adding.done() or is_awaited(store / "lock"))
        assert reservations(store) == {}
    assert adding.result().address() == "10.244.1.2"


def test_a_freed_address_rests_until_the_range_wraps(call):
    assert call("ADD", SMALL, "first").address() == "10.244.1.2"
    call("DEL", SMALL, "first").ok()
    given = [call("ADD", SMALL, f"pod{n}").address()[-1] for n in range(5)]
    assert given == ["3", "4", "5", "6", "2"]
    assert "10.244.1.1-10.244.1.6" in call("ADD", SMALL, "extra").error(11)
    assert "no IP addresses" in call("STATUS", SMALL).error(50)
    call("DEL", SMALL, "pod2").ok()
    assert call("STATUS", SMALL).ok() is None


def test_a_set_runs_through_its_ranges_each_with_its_own_gateway(call):
    one = {**V4[0], "rangeStart": "10.244.1.8", "rangeEnd": "10.244.1.9", "gateway": "10.244.1.8"}
    ipam = {"ranges": [[one, {"subnet": "10.244.2.0/30"}]]}
    assert [call("ADD", ipam, pod).ok()["ips"] for pod in "ab"] == [
        [{"address": "10.244.1.9/24", "gateway": "10.244.1.8"}],
        [{"address": "10.244.2.2/30", "gateway": "10.244.2.1"}],
    ]


def test_runtime_ranges_come_first_and_then_the_bare_subnet(call):
    runtime = {"ipRanges": [[{"subnet": "10.0.0.0/24"}]]}
    answer = call("ADD", {**V4[0], "ranges": [V6]}, runtimeConfig=runtime)
    assert addresses(answer) == ["10.0.0.2/24", "10.244.1.2/24", "fd00:10:244::2/64"]


def test_a_repeated_add_gives_the_same_result_and_another_interface_does_not(call):
    assert call("ADD", SMALL).ok() == call("ADD", SMALL).ok()
    assert call("ADD", SMALL, env={"CNI_IFNAME": "eth1"}).address() == "10.244.1.3"


def test_a_node_that_moved_gives_no_old_address(call):
    call("ADD", SMALL).ok()
    assert call("ADD", {"subnet": "10.244.7.0/24"}).address() == "10.244.7.2"


@pytest.mark.parametrize(
    "asking",
    [
        {"env": {"CNI_ARGS": "IgnoreUnknown=1;K8S_POD_NAME=web;IP=10.244.1.77"}},
        {"args": {"cni": {"ips": ["10.244.1.77"]}}},
        {"runtimeConfig": {"ips": ["10.244.1.77/24"]}},
    ],
)
def test_requested_addresses(call, store, asking):
    ipam = {"ranges": [V6, V4]}
    assert addresses(call("ADD", ipam, **asking)) == ["fd00:10:244::2/64", "10.244.1.77/24"]
    assert "10.244.1.77 is in use" in call("ADD", ipam, "pod2", **asking).error(11)
    assert set(reservations(store).values()) == {"pod1"}


@pytest.mark.parametrize(
    ("ips", "problem"),
    [
        (["10.244.1.1"], "is the gateway"),
        (["10.9.9.9"], "none of the ranges"),
        (["10.244.1.3", "10.244.1.4"], "same range set"),
        (["10.244.1.3"], "already has 10.244.1.2"),
    ],
)
def test_impossible_requests(call, store, ips, problem):
    call("ADD", SMALL).ok()
    assert problem in call("ADD", SMALL, runtimeConfig={"ips": ips}).error(7)
    assert reservations(store) == {"10.244.1.2": "pod1"}


@pytest.mark.parametrize(
    ("ipam", "problem"),
    [
        ({}, 'give a "subnet"'),
        ({"subnet": "10.244.1.1/24"}, "ipam.subnet: 10.244.1.1/24 has host bits"),
        ({"subnet": "10.244.1.0/31"}, "too small"),
        ({"subnet": "fd00:10:244::/127"}, "too small"),
        ({"subnet": "fd00:10:244::%../64"}, "is not an address"),
        ({**SMALL, "rangeStart": "10.244.2.1"}, "ipam.rangeStart: 10.244.2.1 is outside"),
        ({**SMALL, "rangeStart": "10.244.1.5", "rangeEnd": "10.244.1.4"}, "comes before"),
        ({**SMALL, "gateway": "fd00:10:244::1"}, "same family"),
        ({**SMALL, "ranges": [V4]}, "overlap"),
        ({"ranges": [V4 + V6]}, "ipam.ranges[0]: a range set cannot mix"),
        ({"ranges": [[]]}, "cannot be empty"),
        ({**SMALL, "routes": [{"dst": "everywhere"}]}, "ipam.routes[0].dst"),
        ({**SMALL, "dataDir": "a\0b"}, "ipam.dataDir"),
        ({**SMALL, "resolvConf": "\ud800"}, "ipam.resolvConf"),
        ({**SMALL, "resolvConf": "/no/such/file"}, "ipam.resolvConf: cannot read /no/such/file"),
    ],
)
def test_bad_configs_name_the_field(call, store, ipam, problem):
    assert problem in call("ADD", ipam).error(7)
    assert not store.exists()


def test_old_results_cannot_hold_two_addresses_of_a_family(call):
    ipam = {"ranges": [V4, [{"subnet": "10.0.0.0/24"}]]}
    assert "0.3.0" in call("ADD", ipam, cniVersion="0.2.0").error(7)


def test_resolv_conf(call, tmp_path):
    path = tmp_path / "resolv.conf"
    path.write_text("# nameserver 1\nnameserver 10.0.0.1\ndomain d\nsearch a b\noptions ndots:5\n")
    dns = {"nameservers": ["10.0.0.1"], "domain": "d", "search": ["a", "b"], "options": ["ndots:5"]}
    assert call("ADD", {**SMALL, "resolvConf": str(path)}).ok()["dns"] == dns


def test_a_full_disk_at_the_second_address_leaves_neither(call, store, monkeypatch):
    real_open = os.open

    def full_for_ipv6(path, *args):
        descriptor = real_open(path, *args)
        if path.endswith("last_reserved_ip.1"):
            full = real_open("/dev/full", os.O_WRONLY)
            os.dup2(full, descriptor)
            os.close(full)
        return descriptor

    monkeypatch.setattr(os, "open", full_for_ipv6)
    assert os.strerror(errno.ENOSPC) in call("ADD", {"ranges": [V4, V6]}).error(5)
    assert reservations(store) == {}


def test_del_and_check_know_old_files_and_del_needs_no_ranges(call, store):
    store.mkdir()
    (store / "10.244.1.5").write_text("pod1\n")
    (store / "last_reserved_ip.0").write_bytes(b"\xff garbage")
    assert call("ADD", SMALL, "pod2").address() == "10.244.1.2"
    assert call("CHECK", SMALL).ok() is None
    call("DEL", {"subnet": "broken"}).ok()
    call("DEL", {}).ok()
    assert reservations(store) == {"10.244.1.2": "pod2"}
    assert "pod1 holds no address" in call("CHECK", SMALL).error(100)


def test_gc_frees_all_but_the_valid_attachments_and_the_source_vip(call, store):
    call("ADD", SMALL, "kube-proxy", {"CNI_IFNAME": "source-vip"}).ok()
    for pod in "abcd":
        call("ADD", SMALL, pod).ok()
    assert b"nothing was collected" in call("GC", SMALL).stderr
    assert len(reservations(store)) == 5
    call("GC", SMALL, **keeping("b")).ok()
    assert reservations(store) == {"10.244.1.2": "kube-proxy", "10.244.1.4": "b"}
    (store / "10.244.1.2").write_text("kube-proxy")
    call("GC", SMALL, **{"cni.dev/valid-attachments": None}).ok()
    assert reservations(store) == {"10.244.1.2": "kube-proxy"}
