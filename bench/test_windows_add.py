"""A Windows ADD's own processor time in a large cluster, on the simulator in this process."""

import itertools
import time
from contextlib import contextmanager
from ipaddress import ip_address
from statistics import median

import pytest

import cni
from cni.attach import windows
from hns import document
from hns.listing import EndpointListing
from hns.testing.dll import InProcessDll
from tests.support.pods import HnsPods

REMOTE_ENDPOINTS = 5000


class DecodedListing:
    """The baseline: as in the first release, every endpoint becomes an object."""

    def __init__(self, v1):
        self._endpoints = EndpointListing(v1).every()

    def named(self, name):
        return [each for each in self._endpoints if each.name == name]

    def addresses(self):
        return {address for each in self._endpoints for address in each.addresses}


@contextmanager
def decoding_every_endpoint():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "EndpointListing", DecodedListing)
        patch.setattr(document, "_fields_by_key", document._fields_by_key.__wrapped__)  # No cache.
        yield


@pytest.fixture
def own_clock(monkeypatch):
    """This thread's processor time, less what it has spent inside the simulator."""
    simulated, call = 0.0, InProcessDll._call

    def timed(*arguments):
        nonlocal simulated
        began = time.thread_time()
        result = call(*arguments)
        simulated += time.thread_time() - began
        return result

    monkeypatch.setattr(InProcessDll, "_call", timed)
    return lambda: time.thread_time() - simulated


def test_add_beside_remote_endpoints(sim, client, tmp_path, own_clock, benchmark, report):
    pods, names = HnsPods(tmp_path, sim, client), (f"pod{n}" for n in itertools.count())
    (network,) = sim.all("Network")
    remote = {}
    for number in range(REMOTE_ENDPOINTS):
        address = ip_address("10.244.2.0") + number
        mac = f"02-11-{address.packed.hex('-')}"
        sim.add_endpoint("Ethernet", network, str(address), Flags=1, MacAddress=mac)
        remote.update([sim.objects["Endpoint"].popitem()])  # Or each is compared with all others.
    sim.objects["Endpoint"].update(remote)
    ours, baseline = [], []

    def add():
        name = next(names)
        env, stdin = pods.request("ADD", name)
        sim.calls.clear()
        began = own_clock()
        answer = cni.run("flannel", env, stdin, hns_client=client)
        spent = own_clock() - began
        assert (answer.exit_code, len(sim.calls) <= 14) == (0, True)
        pods.call("DEL", name).ok()
        return spent

    def both():
        ours.append(add())
        with decoding_every_endpoint():
            baseline.append(add())

    add()  # Imports the plugin.
    benchmark.pedantic(both, rounds=15)
    what = "Windows ADD's processor time at 5,000 remote endpoints, beside decoding them all"
    report(what, median(ours), median(baseline), 0.25)
