import time
from functools import partial

import pytest

from hns.testing import behaviour
from tests.support.calls import environment, in_process
from tests.support.windows_node import Node


@pytest.fixture(params=[behaviour.USUAL, behaviour.OTHER], ids=["usual-hns", "other-hns"])
def sim(sim, request):
    """Each test runs on both of the ways in which a real HNS may behave."""
    sim.behaviour = request.param
    return sim


@pytest.fixture
def on_hns(sim, client):
    """Calls a plugin on the simulator, giving each container a namespace of its own."""
    namespaces = {}

    def call(command, config, container="pod1", **env):
        if container not in namespaces:
            namespaces[container] = sim.add_namespace()
        env = environment(command, container, namespaces[container]) | env
        return in_process(config["type"], env, config, client)

    return call


@pytest.fixture
def start(sim, client, tmp_path):
    """Starts the Windows daemon's backend, on an HNS whose networks come up at once."""
    sim.queries_until_up = 0
    return partial(Node, client, tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` moves the monotonic clock on."""
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    return skipped.append


@pytest.fixture(autouse=True)
def no_addresses_of_this_machine(monkeypatch):
    """host-local skips the addresses that its machine has."""
    monkeypatch.setattr("vxlan.veths.addresses_in_use", lambda *_: set())
