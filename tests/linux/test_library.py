"""The documented examples that need a node."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import flannel
from tests.support.hosts import MIXED_NET_CONF
from tests.support.tools import eventually


def test_it_stops_when_told_and_can_then_run_again(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    options = flannel.Options(subnet_file=str(node.subnet_file), healthz_port=8081)
    store = flannel.KubernetesStore(str(cluster.kubeconfig))

    def run(net_conf, stop):
        with node.entered():
            flannel.run(store, "n1", net_conf, options, stop)

    with pytest.raises(flannel.SetupError, match=r"net_conf: Backend\.Type"):
        run({}, None)
    for _ in range(2):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(run, MIXED_NET_CONF, stop := threading.Event())
            try:
                eventually(node.subnet_file.exists)
            finally:
                stop.set()
        running.result()
        assert node.status()["error"] == "stopped"
        node.subnet_file.unlink()
    eventually(
        lambda: not {"reconcile", "drift", "probes"} & {t.name for t in threading.enumerate()}
    )


def test_every_public_name_is_there():
    assert all(getattr(flannel, name).__name__ == name for name in flannel.__all__)
