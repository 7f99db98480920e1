import json

import pytest

from tests.simulator.kernel import KernelHost
from tests.simulator.server import serving
from tests.support.hosts import Daemon, Host, end
from tests.support.wine import KUBERNETES, LAUNCHERS, SCRIPTS, Windows


@pytest.fixture(scope="session")
def booted(lan, wheel, tmp_path_factory):
    host = Host("win1", "192.0.2.10", tmp_path_factory.mktemp("windows"))
    with host.cleanup:
        yield Windows(host, wheel)


@pytest.fixture
def windows(booted, sim):
    with serving(sim, booted.host):
        yield booted
    booted.forget_state()


@pytest.fixture
def launching(windows, monkeypatch):
    """Has plugin calls go through launchers, which are installed once."""
    if not windows.path(LAUNCHERS.replace("\\", "/")).exists():
        install = ["install", "--plugins-only", f"--bin-dir={LAUNCHERS}"]
        windows.run(rf"{SCRIPTS}\pyflannel.exe", *install)
    monkeypatch.setattr(windows, "bin", LAUNCHERS)


@pytest.fixture
def server(windows, launching):
    daemon = Daemon(windows.command(rf"{SCRIPTS}\pyflannel.exe", "serve"), windows.env)
    yield daemon.says("serving")
    windows.kill(daemon)
    assert "Traceback" not in daemon.log()


@pytest.fixture(params=["launching", "server"], ids=["alone", "served"])
def both_paths(request, windows):
    request.getfixturevalue(request.param)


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
                sim.kills += 1
                end(daemons[-1].process)
                daemons[-1].until(daemons.pop().has_closed_its_output)

    start.kill = kill
    yield start
    kill()
