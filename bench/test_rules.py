"""What pods' rules and tracked flows cost other pods."""

import itertools
import socket
from functools import partial
from ipaddress import ip_address
from statistics import median

import pytest

import cni
from tests.support import calls
from tests.support.hosts import source_seen
from tests.support.tools import program

FLOWS_A_ROUND = 500


class Node:
    """Attaches pods by `cni.run`, each with a host port and a NAT exception unless it is plain."""

    def __init__(self, host):
        self.host, self._numbers = host, itertools.count(1)
        host.cleanup.callback(host.run, [program("conntrack"), "-F"])  # The machine has one table.

    def call(self, command, pod, number=None, at=None):
        ipam = {"type": "host-local", "subnet": "10.244.16.0/20"}
        ipam["dataDir"] = str(self.host.directory / "networks")
        config = {"cniVersion": "1.0.0", "name": "net", "type": "win-overlay", "ipam": ipam}
        config["runtimeConfig"] = {"ips": [at] if at else []}
        if number:
            mapping = {"hostPort": 10000 + number, "containerPort": 80}
            config["runtimeConfig"]["portMappings"] = [mapping]
            config["policies"] = calls.policies(
                calls.v2("OutBoundNAT", Exceptions=["10.96.0.0/12"])
            )
            config["bridge"] = f"cni{number // 1000}"  # A bridge has at most 1,023 ports.
            ipam["subnet"] = f"10.244.{16 + 16 * (number // 1000)}.0/20"
        env = calls.environment(command, pod.name, f"/proc/{self.host.pid}/root{pod.netns}")
        with self.host.entered():
            return calls.Answer(*cni.run("win-overlay", env, calls.encode(config)))

    def attach(self):
        number = next(self._numbers)
        pod = self.host.pod(f"pod{number}")
        pod.address = self.call("ADD", pod, number).address()
        return pod


def test_a_new_flow_beside_250_pods_with_rules(make_host, paired, report):
    outside, ports = make_host("outside", 100), itertools.cycle(range(1024, 65000))

    def side(name, last_byte, others):
        node = Node(make_host(name, last_byte))
        *_, pod = (node.attach() for _ in range(others + 1))
        assert source_seen(pod, outside) == node.host.address
        client = node.host.cleanup.enter_context(pod.socket(socket.SOCK_DGRAM))

        def send():  # The kernel takes each packet through the node before the call returns.
            for port in itertools.islice(ports, FLOWS_A_ROUND):
                client.sendto(b"", (outside.address, port))

        return lambda: send

    times = paired(side("n1", 11, 250), side("n2", 12, 0), 40)
    report(
        f"{FLOWS_A_ROUND} new flows beside 250 pods with rules, and alone", *map(median, times), 1.3
    )


def test_1100_pods_with_rules_attach(make_host, paired, report):
    outside, full, empty = (
        make_host("outside", 100),
        *(Node(make_host(f"n{n}", n)) for n in (11, 12)),
    )
    first, *_, last = (full.attach() for _ in range(1100))
    for pod, port in ((first, 10001), (last, 11100)):
        assert source_seen(outside, pod, via=(full.host.address, port), port=80) == outside.address
        assert source_seen(pod, outside) == full.host.address

    def next_add(node, numbers=itertools.count(1101)):  # noqa: B008
        pod = node.host.pod(f"more{(number := next(numbers))}")
        return lambda: node.call("ADD", pod, number).ok()

    times = paired(partial(next_add, full), partial(next_add, empty), 10)
    report("ADD with rules beside 1,100 such pods, and beside few", *map(median, times))


@pytest.mark.parametrize("flows", [100, 200_000])
def test_add_that_must_flush_flows(make_host, paired, report, flows):
    """Both sides are on one node, since all network namespaces share the kernel's table."""
    node, numbers = Node(make_host("n1", 11)), itertools.count(10)
    node.attach()
    node.host.run("sysctl -w net.netfilter.nf_conntrack_udp_timeout=300")
    with node.host.socket(socket.SOCK_DGRAM) as client:
        for number in range(flows):
            client.sendto(b"", (str(ip_address("127.1.0.0") + number), 9))

    def next_add(*before):
        pod = node.host.pod(f"plain{(number := next(numbers))}")
        address = f"10.244.16.{number}"
        for command in before:
            node.call(command, pod, at=address).ok()
        return lambda: node.call("ADD", pod, at=address).ok()

    times = paired(next_add, partial(next_add, "ADD", "DEL"), 15)
    report(f"ADD that flushes, and one after a DEL; {flows:,} flows", *map(median, times))
