"""The situations that Go's bridge is tested in, as inputs and outcomes.

Rows that take `call` run on ours and on Go's program, which shows that the row is right.
"""

import json

import pytest

from cni.config import Field
from cni.plugins import bridge
from tests.support import calls
from tests.support.tools import GO_PLUGINS, OUR_BIN, program

OURS = """import os, sys, cni
code, out, err = cni.run("bridge", os.environ, sys.stdin.buffer.read())
sys.stdout.buffer.write(out); sys.stderr.buffer.write(err); sys.exit(code)"""
V4, V6 = "10.7.0.0/24", "fd07::/64"
MAC, OTHER_MAC = "02:00:00:00:07:01", "02:00:00:00:07:02"


def config_for(*subnets, ipam=None, **keys):
    ipam = {"type": "host-local", "ranges": [[{"subnet": s}] for s in subnets], **(ipam or {})}
    base = {"cniVersion": "1.0.0", "name": "cbr0", "type": "bridge", "isDefaultGateway": True}
    return base | {"ipam": ipam} | keys


def caller(node, command):
    def call(verb, config, pod, **env):
        env = calls.environment(verb, pod.name, pod.netns, CNI_PATH=str(GO_PLUGINS)) | env
        done = node.run(command, env=env, input=calls.encode(config), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    return call


@pytest.fixture
def ours(node):
    return caller(node, [OUR_BIN / "python", "-c", OURS])


@pytest.fixture(params=["ours", "go"])
def call(request, node, ours):
    node.run("sysctl -w net.ipv6.conf.default.accept_dad=0")
    return ours if request.param == "ours" else caller(node, [program(GO_PLUGINS / "bridge")])


@pytest.mark.parametrize(
    ("version", "subnets", "gateways"),
    [
        ("0.1.0", [V4], ["10.7.0.1/24"]),
        ("0.2.0", [V4, V6], ["10.7.0.1/24", "fd07::1/64"]),
        ("0.3.1", [V6], ["fd07::1/64"]),
        ("0.4.0", [V4, V6], ["10.7.0.1/24", "fd07::1/64"]),
        ("1.0.0", [V4, V6, "fd08::/64"], ["10.7.0.1/24", "fd07::1/64", "fd08::1/64"]),
    ],
)
def test_add_check_and_del(node, call, version, subnets, gateways):
    config, pod = config_for(*subnets, cniVersion=version, mtu=5000), node.pod("pod")
    call("DEL", config, pod).ok()
    result = call("ADD", config, pod).ok()
    links, eth0 = node.links(), pod.links()["eth0"]
    (veth,) = (link for link in links.values() if link.get("master") == "cni0")
    assert [link["mtu"] for link in (links["cni0"], veth, eth0)] == [5000] * 3
    assert (node.addresses("cni0"), "PROMISC" in links["cni0"]["flags"]) == ({*gateways}, False)
    assert not veth["linkinfo"]["info_slave_data"]["isolated"]
    assert pod.addresses("eth0") == {each.replace("1/", "2/") for each in gateways}
    for family, subnet, gateway in (("-4", V4, "10.7.0.1"), ("-6", V6, "fd07::1")):
        assert pod.routes(family).get("default") == (gateway if subnet in subnets else None)
    if version >= "0.3.0":
        reported = [(each["name"], each["mac"]) for each in result["interfaces"]]
        assert reported == [
            (each["ifname"], each["address"]) for each in (links["cni0"], veth, eth0)
        ]
    if version >= "0.4.0":
        call("CHECK", config | {"prevResult": result}, pod).ok()
    call("DEL", config, pod).ok()
    assert (node.leftovers(), list(pod.links())) == ([], ["lo"])
    assert node.links()["cni0"]["address"] == links["cni0"]["address"]


@pytest.mark.parametrize(
    ("setup", "config"),
    [
        ("true", config_for(V4, "10.8.0.0/24", cniVersion="0.2.0")),
        ("true", config_for(V4, ipam={"routes": [{"dst": "10.9.0.0/16", "gw": "10.8.0.1"}]})),
        ("ip link add cni0 type veth peer other", config_for(V4)),
        ("true", config_for(V4, runtimeConfig={"mac": "nonsense"})),
    ],
)
def test_a_failed_add_holds_no_address(node, call, setup, config):
    node.run(setup)
    assert call("ADD", config, node.pod("pod")).exit_code == 1
    assert node.reservations() == {}


@pytest.mark.parametrize("keys", [{}, {"runtimeConfig": {"mac": OTHER_MAC}}])
def test_a_requested_mac(node, call, keys):
    call(
        "ADD", config_for(V4, **keys), pod := node.pod("pod"), CNI_ARGS=f"IgnoreUnknown=1;MAC={MAC}"
    ).ok()
    assert pod.links()["eth0"]["address"] == (OTHER_MAC if keys else MAC)


def test_dns_comes_from_ipam_unless_the_config_has_it(node, ours):
    (resolv := node.directory / "resolv").write_text("nameserver 192.0.2.53\nsearch a.test\n")
    config = config_for(V4, ipam={"resolvConf": str(resolv)})
    own = {"nameservers": ["192.0.2.54"], "search": ["b.test"]}
    assert ours("ADD", config | {"dns": own}, node.pod("a")).ok()["dns"] == own
    from_ipam = {"nameservers": ["192.0.2.53"], "search": ["a.test"]}
    assert ours("ADD", config, node.pod("b")).ok()["dns"] == from_ipam


def test_masquerade_comes_and_goes(node, call, make_host):
    config, pod, outside = config_for(V4, ipMasq=True), node.pod("pod"), make_host("outside", 100)
    call("ADD", config, pod).ok()
    assert pod.pings(outside.address)  # Which has no route back to the pod.
    call("DEL", config, pod).ok()
    assert "10.7.0.2" not in node.rules()


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ("10.0.0.0/8", "10.7.0.0/16", []),
        ("fd07::/48", "fd07:0:0:2::/64", []),
        (V6, "fd08::/64", ["fd07::1/64"]),
    ],
)
def test_a_new_gateway_replaces_only_one_that_is_in_its_way(node, call, first, second, kept):
    call("ADD", config_for(first), node.pod("a")).ok()
    result = call("ADD", config_for(second, forceAddress=True), node.pod("b")).ok()
    gateway = f"{result['ips'][0]['gateway']}/{second.partition('/')[2]}"
    assert node.addresses("cni0") == {gateway, *kept}


@pytest.mark.parametrize(
    "key",
    [
        {"vlan": 100},
        {"vlan": -1},
        {"vlan": 100, "preserveDefaultVlan": False},
        {"vlanTrunk": [{"id": 7}]},
        {"promiscMode": True},
        {"macspoofchk": True},
        {"portIsolation": True},
        {"disableContainerInterface": True},
        {"ipMasqBackend": "iptables"},
        {"args": {"cni": {"mac": MAC}}},
    ],
    ids=json.dumps,
)
def test_the_other_cases_are_left_to_gos_program(key):
    assert bridge.can_serve(Field(config_for(V4)))
    assert not bridge.can_serve(Field(config_for(V4) | key))


def test_without_ipam_it_differs_on_purpose(node, ours):
    assert "ipam.type is missing" in ours("ADD", config_for() | {"ipam": {}}, node.pod("a")).error(
        7
    )


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "addr add 10.7.0.1/24 dev cni0",
        "link add old address fe:ff:ff:ff:ff:ff master cni0 type veth peer old-peer",
    ],
)
def test_a_bridge_that_was_there_keeps_its_mac_as_pods_come_and_go(node, ours, setup):
    node.run("ip -batch -", input=f"link add cni0 type bridge\n{setup}\n".encode())
    mac, pods = node.links()["cni0"]["address"], [node.pod(name) for name in "ab"]
    assert ours("ADD", config_for(V4), pods[0]).ok()["interfaces"][0]["mac"] == mac
    node.run("ip link del old", check=False)
    node.run(f"ip neigh add 10.7.0.99 lladdr {MAC} dev cni0")
    for verb, pod in (("ADD", pods[1]), ("DEL", pods[0]), ("DEL", pods[1])):
        ours(verb, config_for(V4), pod).ok()
        assert node.links()["cni0"]["address"] == mac
    assert MAC in node.text("ip neigh show dev cni0")  # Pinning it again would have flushed this.


def test_a_bridge_that_lost_its_mac_with_its_last_port_gets_one(node, ours):
    setup = "link add cni0 type bridge\nlink add p0 master cni0 type veth\nlink del p0\n"
    node.run("ip -batch -", input=setup.encode())
    ours("ADD", config_for(V4), pod := node.pod("pod")).ok()
    assert pod.pings("10.7.0.1")
    assert node.links()["cni0"]["address"].startswith("02:")


@pytest.mark.parametrize(
    ("inside", "drift", "named"),
    [
        (True, f"link set eth0 address {MAC}", f"eth0 has the MAC {MAC}, and not 0a:58:"),
        (False, f"link set VETH address {MAC}", f"has the MAC {MAC}, and not fe:"),
        (False, f"link set cni0 address {MAC}", f"cni0 has the MAC {MAC}"),
        (True, "link set eth0 mtu 1400", "eth0 has the MTU 1400, and not 1450"),
        (False, "link set VETH mtu 1400", "has the MTU 1400, and not 1450"),
        (True, "route replace default via 10.7.0.9", "0.0.0.0/0 has the gateway 10.7.0.9, and"),
        (True, "route replace 10.9.0.0/16 dev eth0", "no gateway, and ADD gave it the gateway 10."),
        (True, "route replace default via fd07::9", "::/0 has the gateway fd07::9"),
    ],
)
def test_check_names_what_was_changed(node, ours, inside, drift, named):
    config = config_for(V4, V6, mtu=1450, ipam={"routes": [{"dst": "10.9.0.0/16"}]})
    config["prevResult"] = result = ours("ADD", config, pod := node.pod("pod")).ok()
    ours("CHECK", config, pod).ok()
    (pod if inside else node).run(f"ip {drift.replace('VETH', result['interfaces'][1]['name'])}")
    assert named in ours("CHECK", config, pod).error(100)


def test_check_allows_what_a_chained_tuning_changed(node):
    node.write_subnet_env()
    conflist, pod = calls.stock_conflist("1.0.0"), node.pod("pod")
    conflist["plugins"][1] = {"type": "tuning", "mtu": 1300, "mac": MAC}
    node.cnitool("add", conflist, pod).ok()
    assert (pod.links()["eth0"]["mtu"], pod.links()["eth0"]["address"]) == (1300, MAC)
    node.cnitool("check", conflist, pod).ok()


@pytest.mark.parametrize("value", ["1", "True"])
def test_the_nodes_own_namespace_is_taken_with_the_override(node, both_paths, value):
    node.write_subnet_env()
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel"}
    env = {"CNI_NETNS": "/proc/self/ns/net", "CNI_IFNAME": "own0"}
    assert "node's own" in node.plugin("ADD", config, **env, CNI_NETNS_OVERRIDE="0").error(4)
    env["CNI_NETNS_OVERRIDE"] = value
    result = node.plugin("ADD", config, **env).ok()
    assert node.addresses("own0") == {"10.244.1.2/24"}
    node.plugin("CHECK", config | {"prevResult": result}, **env).ok()
    node.plugin("DEL", config, **env).ok()
    assert (node.leftovers(), list(node.links())) == ([], ["lo", "eth0", "cni0"])


def test_flannels_ipam_narrows_the_subnet_that_holds_each_key(node):
    node.write_subnet_env(
        f"{calls.SUBNET_ENV}FLANNEL_IPV6_NETWORK=fd07::/48\nFLANNEL_IPV6_SUBNET=fd07::1/64\n"
    )
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel"}
    ipam = {"rangeStart": "10.244.1.100", "RangeEnd": "10.244.1.100", "gateway": "10.244.1.254"}
    pod = node.attach("a", config | {"ipam": ipam})
    assert pod.addresses("eth0") == {"10.244.1.100/24", "fd07::2/64"}
    assert (pod.routes()["10.244.0.0/16"], pod.pings("10.244.1.254")) == ("10.244.1.254", True)
    assert "no IP addresses" in node.plugin("ADD", config | {"ipam": ipam}, node.pod("b")).error(11)
    ipam |= {"rangeStart": "fd07::77", "RangeEnd": "10.244.2.9"}
    answer = node.plugin("ADD", config | {"ipam": ipam}, node.pod("c"))
    assert [ip["address"] for ip in answer.ok()["ips"]] == ["10.244.1.101/24", "fd07::77/64"]
    assert b"ipam.RangeEnd has no effect: 10.244.2.9 is not in this node's" in answer.stderr
