"""`pyflannel status --cluster` in a large cluster."""

import os
from statistics import median

from bench.clusters import add_nodes, peers
from tests.support.hosts import run
from tests.support.tools import OUR_BIN

NODES, TARGET_SECONDS = 5000, 10


def test_status_of_5000_nodes(cluster, paired, report):
    def status():
        command = [OUR_BIN / "pyflannel", "status", "--cluster", "--kubeconfig", cluster.kubeconfig]
        before = sum(os.times()[2:4])
        assert run(command).stdout.count(b"\nnode-") == NODES
        processor_seconds.append(sum(os.times()[2:4]) - before)

    processor_seconds = []
    add_nodes(cluster, peers(NODES))
    times = paired(lambda: status, lambda: lambda: cluster.fetch("/api/v1/nodes"), 5)
    ours, listing = map(median, times)
    report("status --cluster, 5,000 Nodes, beside a bare listing", ours, listing)
    report("  beside its limit", ours, TARGET_SECONDS, 1)
    report("  its processor time, beside the time that passed", median(processor_seconds), ours)
    for _ in range(NODES // 500):  # One request for all can time out on a busy machine.
        cluster.request("DELETE", "/api/v1/nodes?limit=500")
