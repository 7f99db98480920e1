import sys
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.support")

import hns  # noqa: E402
from hns.testing.dll import loader  # noqa: E402
from tests.simulator.model import Hns  # noqa: E402
from tests.support import hosts, kubernetes, tools  # noqa: E402
from tests.support.etcd import Etcd  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker, and so do all that need Wine, which is slow to boot."""
    for item in items:
        is_wine = "booted" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("wine" if is_wine else item.path.stem))


@pytest.fixture
def sim():
    """The HNS simulator. Any bad request, open handle or unfreed string fails the test."""
    model = Hns()
    yield model
    assert model.leaks() == []


@pytest.fixture
def client(sim):
    return hns.Client(loader(sim))


@pytest.fixture(scope="session")
def lan():
    hosts.enter_private_lan()


@pytest.fixture
def make_host(lan, tmp_path):
    with ExitStack() as cleanup:

        def make(name, last_byte, kind=hosts.Host):
            host = kind(name, f"192.0.2.{last_byte}", tmp_path / name)
            cleanup.enter_context(host.cleanup)
            return host

        yield make


@pytest.fixture
def node(make_host):
    return make_host("n1", 11)


@pytest.fixture
def outside(node, make_host):
    """A host that can answer a pod whether or not it is masqueraded."""
    host = make_host("outside", 100)
    host.run(f"ip route add 10.244.0.0/16 via {node.address}")
    return host


@pytest.fixture(scope="session")
def launchers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bin")
    hosts.run([tools.OUR_BIN / "pyflannel", "install", "--plugins-only", f"--bin-dir={directory}"])
    return directory


@pytest.fixture(params=["alone", "served"])
def both_paths(request, node, launchers):
    """Has the node's plugin calls go through launchers, with and without the server."""
    node.bin = launchers
    server = node.serve() if request.param == "served" else None
    yield server
    if server:
        assert server.stop() == 0
        assert "Traceback" not in server.log()


@pytest.fixture(scope="session")
def running_cluster(lan, tmp_path_factory):
    with ExitStack() as cleanup:
        yield kubernetes.Cluster(tmp_path_factory.mktemp("cluster"), cleanup)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.request("DELETE", "/api/v1/nodes")


@pytest.fixture
def etcd(lan, tmp_path):
    with ExitStack() as cleanup:
        yield Etcd(tmp_path, cleanup)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    offline = ["--no-index", "--find-links", tools.installed("wheels")]
    build = ["wheel", "--no-deps", "--wheel-dir", directory, *offline, tools.ROOT]
    hosts.run([sys.executable, "-m", "pip", *build])
    (built,) = directory.glob("*.whl")
    return built
