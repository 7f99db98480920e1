import json

import pytest

from tests.simulator import server
from tests.simulator.kernel import KernelHost
from tests.support.hosts import Daemon, Host, end
from tests.support.wine import KUBERNETES, SCRIPTS, Windows


@pytest.fixture(scope="session")
def booted(lan, wheel, tmp_path_factory):
    host = Host("win1", "192.0.2.10", tmp_path_factory.mktemp("windows"))
    with host.cleanup:
        yield Windows(host, wheel)


@pytest.fixture
def windows(booted, sim):
    with server.serving(sim, booted.host):
        yield booted
    booted.forget_state()


@pytest.fixture
def kernel(windows, sim):
    """Has the simulator realise its objects in the Windows host's namespace."""
    sim.host = KernelHost(windows.host)
    yield sim.host
    with sim.lock:
        sim.host.close()


@pytest.fixture
def start(windows, sim, kernel, cluster):
    """Starts flanneld.exe, on the cluster unless the flags name a store."""
    daemons = []
    windows.write("C:/etc/kubeconfig", cluster.kubeconfig.read_text())

    def start(*flags, backend=None, store=KUBERNETES, **env):
        net_conf = {"Network": "10.244.0.0/16", "Backend": backend or {"Type": "vxlan"}}
        windows.write("C:/etc/kube-flannel/net-conf.json", json.dumps(net_conf))
        command = windows.command(rf"{SCRIPTS}\flanneld.exe", *store, *flags)
        daemons.append(Daemon(command, windows.env | {"NODE_NAME": "win1", **env}))
        return daemons[-1]

    def kill():
        while daemons:
            with sim.at_rest():
                end(daemons[-1].process)
                daemons[-1].until(daemons.pop().has_closed_its_output)

    start.kill = kill
    yield start
    kill()
