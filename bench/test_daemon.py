"""flanneld in a large cluster: starting, following a change, and how both grow."""

import json
import os
import re
import socket
import time
from pathlib import Path
from statistics import median

import pytest

from bench.clusters import NET_CONF, add_nodes, peers
from tests.support.hosts import end, start
from tests.support.tools import OUR_BIN, eventually

GO = os.environ.get("PYFLANNEL_PEER_BIN")
PEERS = 4999  # And this node. Go flanneld v0.20.2 does not start with one more.
ROUTE_EVENTS, SO_RCVBUFFORCE, NEWROUTE, RTPROT_KERNEL = 0x40, 33, 24, 2
CPUCLOCK_SCHED = 2


class Routes:
    """Counts new routes as the kernel announces them, which costs far less than listing them."""

    def __init__(self, host):
        with host.entered():
            self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
        host.cleanup.enter_context(self._socket)
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**28)
        self._socket.bind((0, ROUTE_EVENTS))
        self._socket.settimeout(300)

    def wait(self, count):
        while count:
            event = self._socket.recv(256)
            count -= event[4] == NEWROUTE and event[21] != RTPROT_KERNEL


class Starts:
    """Starts a daemon on a bare node, round after round, and notes each one's peak memory."""

    def __init__(self, host, directory, flags, count):
        self._host, self._count, self._process, self.peaks = host, count, None, []
        self.own_seconds = []
        (path := host.directory / "net-conf.json").write_text(json.dumps(NET_CONF))
        self._command = [*host.prefix, f"{directory}/flanneld", f"--net-config-path={path}", *flags]
        host.cleanup.callback(self.finish)

    def next(self):
        self._host.run("ip link del flannel.4096", check=False)
        routes = Routes(self._host)

        def run():
            with (self._host.directory / "log").open("w") as log:
                self._process = start(self._command, {"NODE_NAME": self._host.name}, stderr=log)
            routes.wait(self._count)

        return run

    def settle(self):
        """Until it has used no processor time for a while."""
        eventually(lambda: self._used() == (time.sleep(0.3) or self._used()), 600)

    def _used(self):
        """Clock ticks in its own code, and in the kernel."""
        return Path(f"/proc/{self._process.pid}/stat").read_text().split()[13:15]

    def processor_seconds(self):
        """Its own, to the nanosecond, and that of the programs that it has run, to the tick."""
        pid = self._process.pid
        own = time.clock_gettime(~pid << 3 | CPUCLOCK_SCHED)  # As clock_getcpuclockid names it.
        ticks = Path(f"/proc/{pid}/stat").read_text().split()[15:17]
        return own + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def finish(self):
        if self._process:
            self.settle()
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            self.peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
            self.own_seconds.append(int(self._used()[0]) / os.sysconf("SC_CLK_TCK"))
            end(self._process)
            self._process = None


def by_iproute2(host, wanted):
    """The same entries, with no daemon."""
    host.run("ip link del flannel.4096", check=False)
    host.run("ip link add flannel.4096 up type vxlan id 4096 dstport 4789 dev eth0 nolearning")
    by_ip, by_bridge = [], []
    for subnet, public_ip, mac in wanted:
        by_ip.append(f"neigh add {subnet[0]} lladdr {mac.hex(':')} dev flannel.4096")
        by_ip.append(f"route add {subnet} via {subnet[0]} dev flannel.4096 onlink")
        by_bridge.append(f"fdb add {mac.hex(':')} dev flannel.4096 dst {public_ip} self")

    def run():
        for program, lines in (("ip", by_ip), ("bridge", by_bridge)):
            host.run(f"{program} -batch -", input="\n".join(lines).encode(), timeout=600)

    return run


def in_turn(first, *sides):
    """Prepares a round, with no other daemon running."""
    return lambda: [*(side.finish() for side in sides), first()][-1]


def test_5000_nodes(cluster, make_host, paired, report, benchmark):
    host, wanted = make_host("n1", 11), peers(PEERS)
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    cluster.add_node("n1", "10.0.0.0/24")
    changes = []
    for first, count in ((0, 50), (50, PEERS)):
        add_nodes(cluster, wanted[first:count], first)
        ours = Starts(host, OUR_BIN, flags, count)
        ours.next()()
        ours.settle()
        changes.append(median(changes_to_routes(cluster, host, 60 if benchmark.enabled else 1)))
        if count == PEERS:
            rounds = 20 if benchmark.enabled else 1
            during = changes_to_routes(cluster, host, rounds, start_a_comparison)
        ours.finish()
    report("A new lease to its route: 5,000 peers, beside 50", *reversed(changes), 2)
    report("The same during a comparison, beside none", median(during), changes[-1])

    if GO:
        go = Starts(host, GO, flags, PEERS)
        times = paired(in_turn(ours.next, ours, go), in_turn(go.next, ours, go), 9)
    else:

        def without_go():
            program = by_iproute2(host, wanted)
            return lambda: (cluster.fetch("/api/v1/nodes?resourceVersion=0"), program())

        times = paired(in_turn(ours.next, ours), in_turn(without_go, ours), 5)
    assert list(map(len, host.peers())) == [PEERS] * 3
    ours.finish()
    beside = "Go flanneld" if GO else "a listing and ip -batch"
    report(f"Start to last route, 5,000 Nodes, beside {beside}", *map(median, times), GO and 0.5)
    if GO:
        report("  its peak memory", median(ours.peaks), median(go.peaks), 0.45, "MiB")


def start_a_comparison(host, number):
    time.sleep(0.6)  # The last one has ended, and so has flanneld's pause between two repairs.
    host.run(f"ip link set flannel.4096 txqueuelen {1001 + number}")
    time.sleep(number % 10 / 100)  # So that leases meet each of its steps.


def changes_to_routes(cluster, host, rounds, before=lambda host, number: None):
    routes, times = Routes(host), []
    for number in range(rounds):
        before(host, number)
        began = time.perf_counter()
        cluster.add_peer("new", f"10.255.{number}.0/24", "172.31.0.1", "02:ff:00:00:00:01")
        routes.wait(1)
        times.append(time.perf_counter() - began)
        cluster.delete_node("new")
    eventually(lambda: not host.text("ip route show root 10.255.0.0/16"))
    return times


@pytest.mark.parametrize("count", [500, 5000, 50000])
def test_growth_on_the_file_store(make_host, paired, report, count):
    host, wanted = make_host("n1", 11), peers(count)
    lines = ["nodes:", f"- {{name: n1, podCIDR: 10.0.0.0/24, publicIP: {host.address}}}"]
    lines += [
        f"- {{name: p{n}, podCIDR: {p.subnet}, publicIP: {p.public_ip}}}"
        for n, p in enumerate(wanted)
    ]
    (path := host.directory / "nodes.yaml").write_text("\n".join(lines))
    ours = Starts(host, OUR_BIN, [f"--nodes-file={path}"], count)
    baseline = in_turn(lambda: by_iproute2(host, wanted), ours)
    times = paired(in_turn(ours.next, ours), baseline, 3 if count < 50000 else 1)
    report(f"Start to last route, {count:,} in a file, beside ip -batch", *map(median, times))
    ours.finish()
    own = (median(ours.own_seconds), median(times[0]))
    report("  processor time outside the kernel, beside that", *own)
    assert list(map(len, host.peers())) == [count] * 3
