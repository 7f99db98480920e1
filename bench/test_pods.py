"""Attaching pods with flannel's stock delegate, beside Debian's bridge and host-local."""

import ctypes
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_network
from statistics import median

import pytest

import cni
from tests.support.calls import SUBNET_ENV, encode, environment, reservations, stock_conflist
from tests.support.hosts import CLONE_NEWNET, end, run, start
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually

BURST = 110
SUBNET = ip_network("10.244.16.0/20")


class Side:
    """A node, with its files where this process and the plugins that it starts can see them."""

    def __init__(self, host, is_ours):
        self.host, self._numbers, state = host, itertools.count(), host.directory
        self.store, self._pods = state / "networks/cbr0", []
        host.cleanup.callback(lambda: list(map(os.close, self._pods)))
        ipam = {"type": "host-local", "dataDir": str(self.store.parent)}
        config, stock = (
            {"cniVersion": "1.0.0", "name": "cbr0", "ipam": ipam},
            stock_conflist()["plugins"][0],
        )
        if is_ours:
            host.write_subnet_env(SUBNET_ENV.replace("10.244.1.1/24", f"{SUBNET[1]}/20"))
            config |= stock | {"subnetFile": str(host.subnet_file), "dataDir": str(state / "saved")}
            self._flag = f"--subnet-file={host.subnet_file}"
            run(
                [OUR_BIN / "pyflannel", "install", "--plugins-only", "--bin-dir", state, self._flag]
            )
        else:
            config |= stock["delegate"] | {"type": "bridge", "mtu": 1450}
            ipam |= {"subnet": str(SUBNET), "routes": [{"dst": "10.244.0.0/16"}]}
        self.executable = state / "flannel" if is_ours else GO_PLUGINS / "bridge"
        self.config, self._config = config, encode(config)

    def serve(self):
        self.log = self.host.directory / "server.log"
        with self.host.entered(), self.log.open("w") as log:
            self.host.cleanup.callback(
                end, start([OUR_BIN / "pyflannel", "serve", self._flag], stderr=log)
            )
        eventually(lambda: "serving" in self.log.read_text())

    def new_pod(self):
        with self.host.entered():  # Which also brings this thread back.
            assert not ctypes.CDLL(None).unshare(CLONE_NEWNET)
            self._pods.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        return f"pod{next(self._numbers)}", f"/proc/{os.getpid()}/fd/{self._pods[-1]}"

    def call(self, command, pod):
        env = environment(command, *pod, CNI_PATH=str(GO_PLUGINS))
        with self.host.entered():
            subprocess.run(
                [self.executable], env=env, input=self._config, capture_output=True, check=True
            )

    def call_library(self, pod):
        with self.host.entered():
            assert cni.run("flannel", environment("ADD", *pod), self._config).exit_code == 0

    def next_add(self, in_library=False):
        """The last pod goes first, so that every round finds the node the same."""
        self._empty()
        self._last = [self.new_pod()]
        add = self.call_library if in_library else partial(self.call, "ADD")
        return partial(add, *self._last)

    def next_del(self):
        self.call("ADD", pod := self.new_pod())
        return partial(self.call, "DEL", pod)

    def next_burst(self):
        self._empty()
        self._last = [self.new_pod() for _ in range(BURST)]
        return partial(self._together, "ADD", self._last)

    def fill(self, count):
        """Reservations for others, and one real pod, which keeps the bridge up."""
        self.store.mkdir(parents=True)
        for number in range(count - 1):
            (self.store / str(SUBNET[-2 - number])).write_text(f"{number:064x}\r\neth0")
        self.call("ADD", self.new_pod())
        return self

    def _empty(self):
        self._together("DEL", getattr(self, "_last", []))

    def _together(self, command, pods):
        with ThreadPoolExecutor(BURST) as pool:
            list(pool.map(partial(self.call, command), pods))


@pytest.fixture
def sides(make_host):
    def make(in_use=10, server=True):
        ours, go = Side(make_host("n1", 11), True), Side(make_host("n2", 12), False)
        if server:
            ours.serve()
            served.append(ours)
        return ours.fill(in_use), go.fill(in_use)

    served = []
    yield make
    for ours in served:
        assert "left a call" not in ours.log.read_text()


def p99(times):
    return sorted(times)[len(times) * 99 // 100]


def test_add_with_the_server(sides, paired, report):
    ours, go = sides()
    times = paired(ours.next_add, go.next_add, 400)
    report("ADD, server running", *map(median, times), 1.2)
    report("  its p99", *map(p99, times), 1.5)
    assert len(reservations(ours.store)) == len(reservations(go.store)) == 11


def test_add_with_2500_addresses_in_use(sides, paired, report):
    ours, go = sides(2500)
    report(
        "  with 2,500 addresses in use, not 10",
        *map(median, paired(ours.next_add, go.next_add, 60)),
    )
    assert len(reservations(ours.store)) == 2501


@pytest.mark.parametrize(("by", "target"), [("a launcher", 4), ("pip's script", 6)])
def test_add_with_no_server(sides, paired, report, by, target):
    ours, go = sides(server=False)
    if by == "pip's script":
        ours.executable = OUR_BIN / "flannel"
    times = paired(ours.next_add, go.next_add, 60)
    report(f"ADD, no server, by {by}", *map(median, times), target)
    assert len(reservations(ours.store)) == 11


def test_add_as_a_library_call(sides, paired, report):
    ours, go = sides()
    times = paired(partial(ours.next_add, in_library=True), go.next_add, 100)
    report("ADD, library call", *map(median, times), 0.25)
    assert len(reservations(ours.store)) == 11


def test_del(sides, paired, report):
    ours, go = sides()
    report("DEL, server running", *map(median, paired(ours.next_del, go.next_del, 100)), 1.2)
    assert len(reservations(ours.store)) == 10


def test_burst(sides, paired, report):
    ours, go = sides()
    times = paired(ours.next_burst, go.next_burst, 5)
    report(f"{BURST} ADDs at once, server running", *map(median, times), 1.2)
    assert len(reservations(ours.store)) == 10 + BURST
