"""Pods that Go's bridge plugin attaches for our flannel plugin are as safe as our own."""

import socket

import pytest

from tests.linux.cni.test_pod_rules import config, flows, keep_tracking, kill
from tests.support.calls import keeping, stock_conflist
from tests.support.hosts import source_seen

OURS = {
    "cniVersion": "1.1.0",
    "name": "cbr0",
    "type": "flannel",
    "delegate": {"isDefaultGateway": True},
}
GOS = OURS | {"cniVersion": "1.0.0", "delegate": {"isDefaultGateway": True, "promiscMode": True}}


def test_a_second_interface_gets_no_live_pods_address(node):
    node.write_subnet_env()
    first, pod = node.attach("first", OURS), node.attach("pod", OURS)
    pod.run("ip route flush root 10.244.0.0/16")
    second = GOS | {"name": "second", "delegate": {"promiscMode": True}}
    refusal = node.plugin("ADD", second, pod, CNI_IFNAME="net1").error(11)
    assert f"{first.address}, which is in use" in refusal
    assert sorted(pod.links()) == ["eth0", "lo"]
    assert node.reservations("second") == {}


def test_a_repeated_add_leaves_the_pod_attached(node):
    node.write_subnet_env()
    pod = node.attach("pod", GOS)
    node.plugin("ADD", GOS, pod)
    assert node.pings(pod.address)


def test_the_node_keeps_hearing_routers(node):
    node.add_ipv6()
    node.write_previous_lease("10.244.1.0/24", "fd00:10:244:1::/64")
    node.plugin("ADD", GOS, node.pod("pod")).ok()
    settings = ("all.forwarding", "eth0.accept_ra", "cni0.accept_ra")
    found = node.text(["sysctl", "-n", *(f"net.ipv6.conf.{each}" for each in settings)])
    assert found.split() == ["1", "2", "0"]


@pytest.mark.parametrize("heir", [GOS, OURS], ids=["gos", "ours"])
def test_the_next_pod_inherits_no_flow(node, make_host, heir):
    outside = make_host("outside", 100)
    outside.run(f"ip route add 10.244.1.0/24 via {node.address}")
    node.write_previous_lease("10.244.1.0/30")
    keep_tracking(node)
    node.plugin("DEL", OURS, node.attach("first", OURS)).ok()
    old = node.attach("old", GOS)
    source_seen(old, outside, kind=socket.SOCK_DGRAM, port=7777)
    node.plugin("DEL", GOS, old).ok()
    assert any("=7777" in flow for flow in flows(node))
    node.attach("heir", heir)
    assert not any("=7777" in flow for flow in flows(node))


def test_a_pod_inherits_no_rule(node):
    node.write_previous_lease("10.244.1.0/30")
    kill(node, node.attach("dead", config(ports=[{}], subnet="10.244.1.0/30")))
    assert "8080" in node.rules()
    assert node.attach("heir", GOS).address == "10.244.1.2"
    assert "8080" not in node.rules()


@pytest.mark.parametrize("collector", [GOS, OURS], ids=["gos", "ours"])
def test_gc_removes_a_dead_pod_whole(node, collector, tmp_path):
    # The pinned `bridge` predates GC. This one accepts GC, and removes nothing.
    (tmp_path / "bridge").write_text("#!/bin/sh\n")
    (tmp_path / "bridge").chmod(0o755)
    node.write_subnet_env()
    conflist, pods = stock_conflist(), {}
    conflist["plugins"][0]["delegate"] = GOS["delegate"] | {"ipMasq": True}
    for name, port in (("live", 8080), ("dead", 8081)):
        pods[name] = node.pod(name)
        mapping = {"hostPort": port, "containerPort": 80, "protocol": "tcp"}
        node.cnitool("add", conflist, pods[name], {"portMappings": [mapping]}).ok()
    live, dead = (node.reservations()[f"10.244.1.{last}"] for last in (2, 3))
    kill(node, pods["dead"])
    assert dead in node.text("iptables-save")
    # The live pod stays even though the runtime has forgotten it, since it still has its address.
    node.plugin("GC", collector | {"cniVersion": "1.1.0"} | keeping(), CNI_PATH=str(tmp_path)).ok()
    rules = node.text("iptables-save")
    assert dead not in rules
    assert "10.244.1.3" not in rules
    assert "--dport 8080" in rules
    assert node.reservations() == {"10.244.1.2": live}
    assert [path.name for path in (node.directory / "lib/cni/flannel").iterdir()] == [live]
