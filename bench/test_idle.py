"""flanneld's processor time at 5,000 peers, while no lease changes."""

import time

from bench.clusters import add_nodes, peers
from bench.test_daemon import GO, PEERS, Starts
from tests.support.tools import OUR_BIN


def microseconds_a_second(daemon, seconds, each_second=lambda second: None):
    before, began = daemon.processor_seconds(), time.monotonic()
    for second in range(seconds):
        each_second(second)
        time.sleep(1)
    return 1e6 * (daemon.processor_seconds() - before) / (time.monotonic() - began)


def test_idle(cluster, make_host, report, benchmark):
    host, seconds = make_host("n1", 11), 60 if benchmark.enabled else 5
    host.run("ip link add other up type bridge")
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    cluster.add_node("n1", "10.0.0.0/24")
    add_nodes(cluster, peers(PEERS), 0)

    def started(directory):
        daemon = Starts(host, directory, flags, PEERS)
        daemon.next()()
        daemon.settle()
        time.sleep(5)  # The first check of the rules is part of the start.
        return daemon

    def add_address(second):
        host.run(f"ip addr add 198.18.0.{second + 1}/32 dev other")

    ours = started(OUR_BIN)
    idle = benchmark.pedantic(microseconds_a_second, (ours, seconds))
    busy = microseconds_a_second(ours, seconds, add_address)
    ours.finish()
    assert list(map(len, host.peers())) == [PEERS] * 3
    report("Processor time with an address a second, beside idle", busy, idle, 1.5, "µs/s")
    if GO:
        theirs = microseconds_a_second(started(GO), seconds)
        report("Processor time when idle, beside Go flanneld", idle, theirs, 1, "µs/s")
