"""`pyflannel status --cluster` in a large cluster."""

from statistics import median

from bench.clusters import add_nodes, peers
from tests.support.hosts import run
from tests.support.tools import OUR_BIN

NODES, TARGET_SECONDS = 5000, 10


def test_status_of_5000_nodes(cluster, paired, report):
    def status():
        command = [OUR_BIN / "pyflannel", "status", "--cluster", "--kubeconfig", cluster.kubeconfig]
        assert run(command).stdout.count(b"\nnode-") == NODES

    add_nodes(cluster, peers(NODES))
    times = paired(lambda: status, lambda: lambda: cluster.fetch("/api/v1/nodes"), 5)
    ours, listing = map(median, times)
    report("status --cluster, 5,000 Nodes, beside a bare listing", ours, listing)
    report("  beside its limit", ours, TARGET_SECONDS, 1)
