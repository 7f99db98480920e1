"""flanneld's sweep for pods that ended with no DEL."""

import json
from pathlib import Path

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import source_seen
from tests.support.tools import GO_PLUGINS, OUR_BIN, program

PLUGIN = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": {"ipMasq": True}}
RANGE = {"type": "host-local", "subnet": "10.244.1.0/24"}
BY_GO = {"cniVersion": "1.0.0", "name": "cbr0", "type": "bridge", "ipam": RANGE}


@pytest.fixture
def start(node, tmp_path):
    path = tmp_path / "nodes.yaml"
    path.write_text("nodes:\n- {name: n1, podCIDR: 10.244.1.0/24, publicIP: 192.0.2.11}\n")
    return lambda: node.flanneld(f"--nodes-file={path}", "--sweep-interval=1").ready()


def saved(node, directory="lib/cni/flannel"):
    return {path.name for path in (node.directory / directory).iterdir()}


def add_as_go(node, name, config=BY_GO):
    """Go's flannel plugin saves the config, and runs Go's delegate."""
    (node.directory / "lib/cni/flannel").mkdir(parents=True, exist_ok=True)
    (node.directory / "lib/cni/flannel" / name).write_text(json.dumps(config))
    pod = node.pod(name)
    pod.address = node.plugin("ADD", config, pod, GO_PLUGINS).address()
    return pod


def wait_for_two_sweeps(node, daemon, name="canary"):
    node.attach(name, PLUGIN)
    node.run(f"ip netns del {name}")
    daemon.says(f"which {name} held")


def test_dead_pods_go_whole_and_nothing_else_does(node, start):
    daemon = start()
    live, live_by_go = node.attach("live", PLUGIN), add_as_go(node, "live-by-go")
    node.plugin("ADD", BY_GO | {"type": "host-local"}, CNI_CONTAINERID="printer").ok()
    (node.directory / "lib/cni/networks/cbr0/10.244.1.99").touch()
    before = node.reservations(), saved(node), node.rules()
    node.attach("dead", PLUGIN)
    add_as_go(node, "dead-by-go", BY_GO | {"ipMasq": True})
    direct = {"cniVersion": "1.0.0", "name": "cbr0", "type": "win-bridge", "ipam": RANGE}
    node.attach("direct", direct)
    unreserved = node.attach("unreserved", PLUGIN)
    (node.directory / "lib/cni/networks/cbr0" / unreserved.address).unlink()
    for name in ("dead", "dead-by-go", "direct", "unreserved"):
        node.run(f"ip netns del {name}")
    daemon.until(lambda: (node.reservations(), saved(node)) == before[:2])
    for address in ("10.244.1.5", "10.244.1.6", unreserved.address):
        assert address not in node.rules()
    assert source_seen(live, live_by_go) == live.address


def test_it_follows_the_configs_own_name_and_directories(node, start):
    daemon = start()
    paths = {"dataDir": "/var/lib/saved", "ipam": {"dataDir": "/var/lib/cni/networks/../other"}}
    node.attach("live", PLUGIN | paths | {"name": "mine"})
    node.attach("dead", PLUGIN | paths | {"name": "mine"})
    node.run("ip netns del dead")
    daemon.says("freed 10.244.1.3, which dead held")
    assert node.reservations("../other/mine") == {"10.244.1.2": "live"}
    assert saved(node, "lib/saved") == {"live"}


def test_pods_that_are_hard_to_see_stay(node, start):
    daemon = start()
    for pod in (node.attach("gvisor", PLUGIN), add_as_go(node, "gvisor-by-go")):
        pod.run("ip addr flush dev eth0")
    forgotten = add_as_go(node, "forgotten")
    add_as_go(node, "macvlan", BY_GO | {"type": "macvlan", "master": "eth0"})
    (node.directory / "lib/cni/networks/cbr0" / forgotten.address).unlink()
    second = node.plugin("ADD", PLUGIN, node.pod("net1"), CNI_IFNAME="net1").address()
    for path in (node.directory / "lib/cni/networks/cbr0").iterdir():
        if path.name == second or path.name.startswith("pod."):
            path.unlink()
    before = node.reservations(), saved(node)
    wait_for_two_sweeps(node, daemon)
    assert (node.reservations(), saved(node)) == before


def test_a_daemon_that_has_the_files_and_not_the_pods_removes_nothing(node):
    node.write_subnet_env()
    container, ours = node.attach("container", PLUGIN), node.attach("live", PLUGIN)
    release = [OUR_BIN / "pyflannel", "ipam", "release", "--min-age=0"]
    assert ours.text(release) == "released 0\n"
    sweep = "from flannel import Options; from flannel.backends.sweep import Sweeper"
    sweep += "; print(Sweeper(Options(), None).sweep())"
    assert container.text([OUR_BIN / "python", "-c", sweep]) == "[]\n"


def test_a_full_range_is_reclaimed_for_a_delegate_of_gos(node):
    node.write_previous_lease("10.244.1.0/30")
    config = PLUGIN | {"delegate": {"promiscMode": True}}
    node.cnitool("add", config, node.pod("dead")).ok()
    node.run("ip -n dead link del eth0")
    node.run("ip netns del dead")
    assert node.cnitool("add", config, node.pod("next")).address() == "10.244.1.2"
    assert saved(node) == set(node.reservations().values())


def test_an_address_in_use_from_gos_bridge_and_host_local_is_refused(node):
    node.write_subnet_env()
    first, pod = node.attach("first", PLUGIN), node.pod("second")
    config = PLUGIN | {"name": "second", "delegate": {"promiscMode": True}}
    assert f"{first.address}, which is in use" in node.plugin("ADD", config, pod).error(11)
    assert (node.reservations("second"), "eth0" in pod.links()) == ({}, False)
    assert node.plugin("ADD", config, pod).address() == "10.244.1.3"


def release(node):
    return node.text([OUR_BIN / "pyflannel", "ipam", "release", "--min-age=0"])


def test_the_host_port_that_gos_portmap_gave_a_dead_pod_goes_with_it(node, make_host):
    node.write_subnet_env()
    live, dead, client = node.pod("live"), node.pod("dead"), make_host("client", 50)
    for pod, port in ((live, 8080), (dead, 8081)):
        mapping = {"hostPort": port, "containerPort": 80, "protocol": "tcp"}
        added = node.cnitool("add", stock_conflist(), pod, {"portMappings": [mapping]})
        pod.address = added.address()
    assert "8081" in node.text("iptables-save")
    node.run("ip -n dead link del eth0")
    node.run("ip netns del dead")
    assert release(node).endswith("released 1\n")
    assert "8081" not in node.text("iptables-save")
    assert source_seen(client, live, via=(node.address, 8080), port=80) == client.address


def test_so_does_one_in_legacy_iptables_that_is_newer_than_the_last_sweep(node, start):
    legacy, default = (Path(program(each)).resolve() for each in ("iptables-legacy", "iptables"))
    node.run(["mount", "--bind", legacy, default])
    daemon = start()
    wait_for_two_sweeps(node, daemon)
    mapping = {"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}
    node.cnitool("add", stock_conflist(), node.pod("dead"), {"portMappings": [mapping]}).ok()
    assert "dport 8080" in node.text("iptables-legacy-save")
    node.run("ip netns del dead")
    daemon.until(lambda: not node.reservations())
    assert "dport 8080" not in node.text("iptables-legacy-save")


def test_so_does_one_that_portmap_wrote_with_nftables(node):
    node.write_subnet_env()
    node.run("nft 'add table ip cni_hostport; add chain ip cni_hostport hostports'")
    for name, port in (("live", 8080), ("dead", 8081)):
        rule = f'tcp dport {port} dnat to {node.attach(name, PLUGIN).address} comment "{name}"'
        node.run(["nft", f"add rule ip cni_hostport hostports {rule}"])
    node.run("ip -n dead link del eth0")
    release(node)
    assert ("dport 8080" in node.rules(), "dport 8081" in node.rules()) == (True, False)
