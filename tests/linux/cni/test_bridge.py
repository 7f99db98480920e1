"""The flannel plugin and its built-in bridge delegate, on the real kernel."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import SUBNET_ENV, keeping, stock_conflist
from tests.support.hosts import source_seen
from tests.support.tools import GO_PLUGINS, program

STOCK = {"cniVersion": "1.1.0", "name": "cbr0", **stock_conflist()["plugins"][0]}
FOR_GO = STOCK | {"cniVersion": "1.0.0"}
DUAL_STACK = "FLANNEL_IPV6_NETWORK=fd00::/48\nFLANNEL_IPV6_SUBNET=fd00:0:0:1::1/64\n"


@pytest.fixture(autouse=True)
def lease(node, both_paths):
    node.write_subnet_env()


def with_delegate(config=STOCK, **keys):
    return config | {"delegate": config["delegate"] | keys}


def test_the_stock_conflist_gives_upstreams_result_and_state(node):
    pod = node.pod("pod1")
    result = node.plugin("ADD", STOCK, pod).ok()
    links, eth0 = node.links(), pod.links()["eth0"]
    veth = links[result["interfaces"][1]["name"]]
    assert result == {
        "cniVersion": "1.1.0",
        "interfaces": [
            {"name": "cni0", "mac": links["cni0"]["address"]},
            {"name": veth["ifname"], "mac": veth["address"]},
            {"name": "eth0", "mac": eth0["address"], "sandbox": pod.netns},
        ],
        "ips": [{"address": "10.244.1.2/24", "gateway": "10.244.1.1", "interface": 2}],
        "routes": [{"dst": "10.244.0.0/16"}, {"dst": "0.0.0.0/0", "gw": "10.244.1.1"}],
    }
    gateway = "10.244.1.1"
    assert pod.routes() == {"default": gateway, "10.244.0.0/16": gateway, "10.244.1.0/24": None}
    assert (eth0["mtu"], veth["mtu"], links["cni0"]["mtu"]) == (1450, 1450, 1450)
    assert veth["linkinfo"]["info_slave_data"]["hairpin"]
    assert (node.directory / "lib/cni/flannel/pod1").read_text() == (
        '{"cniVersion":"1.1.0","hairpinMode":true,"ipMasq":false,"ipam":{"ranges":[[{"subnet":'
        '"10.244.1.0/24"}]],"routes":[{"dst":"10.244.0.0/16"}],"type":"host-local"},'
        '"isDefaultGateway":true,"isGateway":true,"mtu":1450,"name":"cbr0","type":"bridge"}'
    )
    assert pod.pings(gateway, 1450)
    assert node.rules() == ""
    assert node.plugin("ADD", STOCK, pod).ok() == result
    for _ in range(2):
        node.plugin("DEL", STOCK, pod).ok()
    assert (node.leftovers(), list(pod.links())) == ([], ["lo"])


def test_portmap_chains_after_it(node, make_host):
    pod, outside = node.pod("pod1"), make_host("outside", 100)
    ports = {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}
    pod.address = node.cnitool("add", stock_conflist("1.0.0"), pod, ports).address()
    assert source_seen(outside, pod, via=(node.address, 8080), port=80) == outside.address
    node.cnitool("check", stock_conflist("1.0.0"), pod).ok()
    node.cnitool("del", stock_conflist("1.0.0"), pod, ports).ok()
    assert node.leftovers() == []


def test_dual_stack(node):
    node.write_subnet_env(SUBNET_ENV + DUAL_STACK)
    first, second = node.attach("pod1", STOCK), node.pod("pod2")
    second.run("sh -c 'echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6'")
    node.plugin("ADD", STOCK, second).ok()
    assert second.addresses("eth0") == {"10.244.1.3/24", "fd00:0:0:1::3/64"}
    assert first.routes("-6")["default"] == "fd00:0:0:1::1"
    assert first.pings("fd00:0:0:1::3")
    assert first.pings("fd00:0:0:1::1")


def test_it_masquerades_when_flanneld_does_not(node, make_host):
    node.write_subnet_env(SUBNET_ENV.replace("true", "false"))
    first, second = node.attach("pod1", STOCK), node.attach("pod2", STOCK)
    assert source_seen(first, make_host("outside", 100)) == node.address
    assert source_seen(first, second) == first.address


def test_a_node_that_moved_has_its_bridge_readdressed(node):
    old = node.attach("old", STOCK)
    node.write_subnet_env(SUBNET_ENV.replace("10.244.1.", "10.244.7."))
    assert "eth0 has 10.244.1.2/24" in node.plugin("ADD", STOCK, old).error(7)
    assert (node.reservations(), old.pings("10.244.1.1")) == ({old.address: "old"}, True)
    pod = node.attach("new", STOCK)
    assert (pod.address, node.addresses("cni0")) == ("10.244.7.3", {"10.244.7.1/24"})
    assert pod.pings("10.244.7.1")


def test_a_reused_address_is_reachable_at_once(node):
    config = STOCK | {"runtimeConfig": {"ips": ["10.244.1.9"]}}
    for name in ("first", "second"):
        pod = node.attach(name, config)
        assert node.pings("10.244.1.9")
        node.plugin("DEL", config, pod).ok()


def test_route_options_and_a_requested_mac_reach_the_kernel(node):
    route = {"dst": "10.9.0.0/16", "priority": 7, "table": 1000, "mtu": 1300}
    keys = {"ipam": {"routes": [route]}, "runtimeConfig": {"mac": "02:00:00:00:00:09"}}
    pod = node.attach("pod1", STOCK | keys)
    (held,) = pod.ip("route show table 1000")
    assert (held["gateway"], held["metric"], held["metrics"]) == ("10.244.1.1", 7, [{"mtu": 1300}])
    assert pod.links()["eth0"]["address"] == "02:00:00:00:00:09"


def test_a_second_interface_follows_the_previous_result(node):
    pod = node.pod("pod1")
    previous = node.plugin("ADD", STOCK, pod).ok()
    result = node.plugin("ADD", STOCK | {"prevResult": previous}, pod, CNI_IFNAME="eth1").ok()
    assert [result["interfaces"][ip["interface"]]["name"] for ip in result["ips"]] == [
        "eth0",
        "eth1",
    ]
    node.plugin("CHECK", STOCK | {"prevResult": result}, pod, CNI_IFNAME="eth1").ok()


def test_parallel_adds_share_one_bridge_and_no_address(node):
    pods = [node.pod(f"pod{n}") for n in range(12)]
    with ThreadPoolExecutor(len(pods)) as pool:
        given = set(pool.map(lambda pod: node.plugin("ADD", STOCK, pod).address(), pods))
    assert len(given) == len(pods)
    assert all(map(node.pings, given))


@pytest.mark.parametrize(
    ("netns", "reason"),
    [
        ("/run/netns/nope", "No such file"),
        ("/dev/null", "not a network namespace"),
        ("/proc/self/ns/net", "the node's own"),
    ],
)
def test_an_unusable_namespace_changes_nothing(node, netns, reason):
    assert reason in node.plugin("ADD", STOCK, CNI_NETNS=netns).error(4)
    node.plugin("DEL", STOCK, CNI_NETNS=netns).ok()
    assert (node.leftovers(), list(node.links())) == ([], ["lo", "eth0"])


def test_a_name_clash_and_the_del_after_it_leave_the_other_pod_alone(node):
    pod = node.attach("pod1", STOCK)
    assert "eth0 already exists" in node.plugin("ADD", STOCK, pod, CNI_CONTAINERID="x").error(4)
    node.plugin("DEL", STOCK, pod, CNI_CONTAINERID="x").ok()
    assert "in another one" in node.plugin(
        "ADD", STOCK, node.pod("y"), CNI_CONTAINERID="pod1"
    ).error(4)
    assert node.reservations() == {pod.address: "pod1"}
    assert node.pings(pod.address)


def test_a_failed_add_undoes_its_own_work_and_no_other(node):
    pod = node.pod("pod1")
    broken = STOCK | {"ipam": {"routes": [{"dst": "10.9.0.0/16", "gw": "203.0.113.1"}]}}
    assert "cannot add route 10.9.0.0/16 via 203.0.113.1" in node.plugin("ADD", broken, pod).error(
        5
    )
    assert node.leftovers() == []
    address = node.plugin("ADD", STOCK, pod).address()
    node.plugin("ADD", broken, pod).error(5)
    assert node.reservations() == {address: "pod1"}
    assert node.pings(address)


@pytest.mark.parametrize(
    ("inside", "drift", "named"),
    [
        (True, "ip link del eth0", "no veth named eth0"),
        (True, "ip link set eth0 down", "eth0 is down"),
        (True, "ip addr flush dev eth0", "lost its address 10.244.1.2/24"),
        (True, "ip route del default", "lost its route to 0.0.0.0/0"),
        (False, "ip link del cni0", "not on the bridge cni0"),
        (False, "ip addr flush dev cni0", "lost the gateway address 10.244.1.1/24"),
        (False, "nft flush table inet pyflannel-pods", "rules are gone"),
        (False, "rm /var/lib/cni/networks/cbr0/10.244.1.2", "holds no address"),
    ],
)
def test_check_names_the_drift(node, inside, drift, named):
    pod, config = node.pod("pod1"), with_delegate(ipMasq=True)
    config["prevResult"] = node.plugin("ADD", config, pod).ok()
    node.plugin("CHECK", config, pod).ok()
    (pod if inside else node).run(drift)
    assert named in node.plugin("CHECK", config, pod).error(100)


def test_del_needs_neither_the_namespace_nor_subnet_env(node):
    pod = node.attach("pod1", with_delegate(ipMasq=True))
    node.subnet_file.unlink()
    node.plugin("DEL", STOCK, pod, CNI_NETNS="").ok()
    assert node.leftovers() == []
    assert "chain" not in node.rules()


def test_gc_removes_the_stale_pods_of_this_network_alone(node):
    config = with_delegate(ipMasq=True)
    live, dead = node.attach("live", config), node.attach("dead", config)
    ipam = {"type": "host-local", "subnet": "10.9.0.0/24"}
    other = node.attach("other", {"name": "b", "type": "win-bridge", "ipMasq": True, "ipam": ipam})
    node.plugin("GC", config | keeping("live")).ok()
    assert node.reservations() == {live.address: "live"}
    assert list(dead.links()) == ["lo"]
    for pod in (live, other):
        assert node.pings(pod.address)
        assert f"saddr {pod.address} masquerade" in node.rules()
    assert dead.address not in node.rules()


def test_keys_that_it_lacks_go_to_upstreams_bridge(node):
    program(GO_PLUGINS / "bridge")
    config = with_delegate(FOR_GO, hairpinMode=False, promiscMode=True)
    pod = node.attach("pod1", config)
    assert "PROMISC" in node.links()["cni0"]["flags"]
    node.plugin("DEL", config, pod).ok()
    assert node.leftovers() == []


def test_it_checks_and_deletes_a_pod_that_go_added(node):
    program(GO_PLUGINS / "bridge")
    node.attach("ours", FOR_GO)
    saved, pod = node.directory / "lib/cni/flannel", node.pod("pod1")
    shutil.copy(saved / "ours", saved / "pod1")
    result = node.plugin("ADD", json.loads((saved / "pod1").read_text()), pod, GO_PLUGINS).ok()
    node.plugin("CHECK", FOR_GO | {"prevResult": result}, pod).ok()
    node.plugin("DEL", FOR_GO, pod).ok()
    assert (list(pod.links()), node.reservations()) == (["lo"], {"10.244.1.2": "ours"})


def test_go_and_python_share_one_host_local_store(node):
    program(GO_PLUGINS / "host-local")
    ipam = {"subnet": "10.244.1.0/24"}
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "host-local", "ipam": ipam}

    def call(command, number):
        directory = (node.bin, GO_PLUGINS)[(number + (command == "DEL")) % 2]
        return node.plugin(command, config, directory=directory, CNI_CONTAINERID=f"c{number}")

    with ThreadPoolExecutor(20) as pool:
        given = list(pool.map(lambda number: call("ADD", number).address(), range(40)))
        assert node.reservations() == {address: f"c{n}" for n, address in enumerate(given)}
        assert len(set(given)) == 40
        list(pool.map(lambda number: call("DEL", number).ok(), range(40)))
    assert node.reservations() == {}


def test_torn_reservations_are_reclaimed_once_the_range_is_full_unless_a_pod_has_them(node):
    node.write_subnet_env(SUBNET_ENV.replace("/24", "/29"))
    config = {"cniVersion": "1.1.0", "name": "cbr0", "type": "flannel"}
    assert node.attach("live", config).address == "10.244.1.2"
    for last in range(2, 7):
        (node.directory / f"lib/cni/networks/cbr0/10.244.1.{last}").write_bytes(b"\0" * (last % 2))
    node.plugin("STATUS", config).ok()
    given = {node.attach(name, config).address for name in "abcd"}
    assert given == {f"10.244.1.{last}" for last in range(3, 7)}
    assert "no IP addresses" in node.plugin("ADD", config, node.pod("e")).error(11)
