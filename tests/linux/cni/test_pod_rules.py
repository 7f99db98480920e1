"""Pods' rules and flows: never inherited, never shared, and restored when they are lost."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_interface
from pathlib import Path

import pytest

import cni
from cni.attach import linux_rules
from cni.attach.linux_records import Record
from cni.attach.linux_table import locked
from flannel.backends.linux.pod_rules import PodRules
from tests.support import calls
from tests.support.calls import policies, v2
from tests.support.hosts import source_seen
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually, program
from vxlan.firewall import conntrack
from vxlan.firewall.pod_nat import PodNat
from vxlan.port_mapping import PortMapping

UDP = socket.SOCK_DGRAM
FIRST = "10.244.1.2"
SPARING = v2("OutBoundNAT", Exceptions=["192.0.2.100/32"])


def config(*bodies, ports=(), subnet="10.244.1.0/24", at=None, **keys):
    mappings = [{"hostPort": 8080, "containerPort": 80, **each} for each in ports]
    return {
        "cniVersion": "1.0.0",
        "name": "net",
        "type": "win-overlay",
        "ipam": {"type": "host-local", "subnet": subnet},
        "policies": policies(*bodies),
        "runtimeConfig": {"portMappings": mappings, "ips": [at] if at else []},
    } | keys


def start_daemon(node):
    nodes = node.directory / "nodes.yaml"
    nodes.write_text(f"nodes: [{{name: n1, publicIP: {node.address}, podCIDR: 10.244.1.0/24}}]\n")
    return node.flanneld(f"--nodes-file={nodes}", "--ip-masq").ready()


def kill(node, pod):
    """The pod dies, and no DEL follows."""
    before = len(node.links())
    node.run(f"ip netns del {pod.name}")
    eventually(lambda: len(node.links()) < before)


def reaches(client, pod, host, port=8080):
    try:
        return bool(source_seen(client, pod, via=(host, port), port=80))
    except ConnectionRefusedError:
        return False


def flows(node, *options):
    return node.text([program("conntrack"), "-L", *options]).splitlines()


def keep_tracking(node):
    """As kube-proxy's rules do."""
    hook = "{ type nat hook postrouting priority 100; }"
    node.run(["nft", f"add table inet other; add chain inet other nat {hook}"])
    node.run("nft add rule inet other nat meta mark 0x4000 masquerade")


@pytest.mark.parametrize("freed_by", ["ipam release", "rm"])
def test_a_stock_pod_inherits_nothing_from_one_that_died(node, outside, freed_by):
    node.write_subnet_env()
    node.attach("bystander", config(SPARING, at="10.244.1.9"))
    kill(node, node.attach("dead", config(SPARING, ports=[{}], at=FIRST)))
    if freed_by == "rm":
        node.run(f"rm /var/lib/cni/networks/net/{FIRST}")
    else:
        node.run([OUR_BIN / "pyflannel", "ipam", "release", "--min-age=0", "--network=net"])
    hook = "{ type nat hook postrouting priority 100; }"
    node.run(["nft", f"add table ip node; add chain ip node nat {hook}"])
    node.run("nft add rule ip node nat ip saddr 10.244.1.0/24 masquerade")
    heir = node.attach("heir", config(at=FIRST))
    assert not reaches(outside, heir, node.address)
    assert source_seen(heir, outside) == node.address
    assert FIRST not in node.rules()
    assert "10.244.1.9" in node.rules()


@pytest.mark.parametrize("added_by", [None, GO_PLUGINS], ids=["ours", "go"])
def test_rules_that_gos_del_leaves_spare_the_next_pod(node, outside, added_by):
    program(GO_PLUGINS / "bridge")
    bridge = config(at=FIRST, type="bridge", isDefaultGateway=True)
    node.write_subnet_env(calls.SUBNET_ENV.replace("true", "false"))
    stock = {"cniVersion": "1.0.0", "name": "net", **calls.stock_conflist()["plugins"][0]}
    old = node.attach("old", stock)
    assert source_seen(old, outside) == node.address
    assert old.pings(outside.address, size=1400)
    saved = json.loads((node.directory / "lib/cni/flannel/old").read_text())
    # Debian's version fails if it looks for its own chain and finds none.
    node.plugin("DEL", saved | {"ipMasq": False}, old, GO_PLUGINS).ok()
    later = node.pod("later")
    if added_by:
        later.address = node.plugin("ADD", bridge, later, GO_PLUGINS).address()
    else:
        later.address = node.plugin("ADD", config(at=FIRST), later).address()
    assert source_seen(later, pod_of(outside, node)) == later.address == old.address
    if added_by:  # The rules are still there, until our next ADD or our daemon removes them.
        node.attach("next", stock)
    assert source_seen(later, outside) == later.address


def pod_of(other, node):
    """A pod on another node."""
    node.run(f"ip route add 10.244.2.0/24 via {other.address}")
    return other.attach("remote", config(subnet="10.244.2.0/24"))


def change_mac(node, pod):
    """As a chained `tuning` does."""
    pod.run("ip link set eth0 address 02:11:22:33:44:55")
    node.run("ip neigh flush all")


def test_a_pod_whose_mac_changes_keeps_its_masquerade(node, outside):
    node.write_subnet_env(calls.SUBNET_ENV.replace("true", "false"))
    stock = {"cniVersion": "1.0.0", "name": "net", **calls.stock_conflist()["plugins"][0]}
    change_mac(node, pod := node.attach("pod1", stock))
    assert source_seen(pod, outside) == node.address
    assert source_seen(pod, pod_of(outside, node)) == pod.address


def test_a_pod_whose_mac_changes_keeps_its_nat_exceptions(node, outside):
    node.run("iptables -t nat -A POSTROUTING -j MASQUERADE")
    change_mac(node, pod := node.attach("pod1", config(SPARING)))
    assert source_seen(pod, outside) == pod.address


@pytest.mark.parametrize("system", ["iptables-nft", "iptables-legacy"])
def test_a_pod_inherits_no_host_port_from_gos_portmap(node, outside, system):
    real, default = (Path(program(each)).resolve() for each in (system, "iptables"))
    node.run(["mount", "--bind", real, default])
    node.write_previous_lease("10.244.1.0/29")

    def add(name, *ports):
        pod = node.pod(name)
        wanted = {
            "portMappings": [{"hostPort": p, "containerPort": 80, "protocol": "tcp"} for p in ports]
        }
        pod.address = node.cnitool("add", calls.stock_conflist(), pod, wanted).address()
        return pod

    dead, live = add("dead", 8080), add("live", 8081)
    assert reaches(outside, dead, node.address)
    kill(node, dead)
    node.run(f"sh -c 'cd /var/lib/cni/networks/cbr0; rm {dead.address} last_reserved_ip.0'")
    heir = add("heir")
    assert heir.address == dead.address
    assert not reaches(outside, heir, node.address)
    assert reaches(outside, live, node.address, 8081)


def test_nor_one_that_portmap_wrote_with_nftables(node):
    node.run("nft 'add table ip cni_hostport; add chain ip cni_hostport hostports'")
    for port, address in ((8080, FIRST), (8081, f"{FIRST}0")):
        rule = f'tcp dport {port} dnat to {address}:80 comment "pod{port}"'
        node.run(["nft", f"add rule ip cni_hostport hostports {rule}"])
    node.attach("heir", config(at=FIRST))
    assert ("dport 8080" in node.rules(), "dport 8081" in node.rules()) == (False, True)


@pytest.mark.parametrize("held", [{}, {"hostIP": "192.0.2.11"}], ids=["any address", "hostIP"])
def test_a_host_port_stays_held_when_the_records_are_lost(node, outside, held):
    first = node.attach("first", config(ports=[held]))
    node.run("rm -r /run/flannel/pods")
    answer = node.plugin("ADD", config(ports=[{}]), node.pod("second"))
    assert f"8080/tcp is held by the pod at {first.address}" in answer.error(11)
    assert reaches(outside, first, node.address)
    node.attach("third", config(ports=[{"protocol": "udp"}]))


def test_two_interfaces_of_one_pod_may_ask_for_one_host_port(node, outside):
    pod, one = node.pod("pod1"), config(ports=[{}])
    two = config(ports=[{}], subnet="10.245.1.0/24", name="two", bridge="br2")
    one["prevResult"] = (added := node.plugin("ADD", one, pod)).ok()
    two["prevResult"] = node.plugin("ADD", two, pod, CNI_IFNAME="net1").ok()
    node.plugin("CHECK", one, pod).ok()
    node.plugin("CHECK", two, pod, CNI_IFNAME="net1").ok()
    node.plugin("DEL", two, pod, CNI_IFNAME="net1").ok()
    pod.address = added.address()
    assert reaches(outside, pod, node.address)


def test_a_pod_whose_veth_is_renamed_keeps_its_rules(node, outside):
    pod = node.attach("pod1", config(ports=[{}]))
    (veth,) = (name for name in node.links() if name.startswith("veth"))
    node.run(f"sh -ec 'ip link set {veth} down; ip link set {veth} name veth-web up'")
    kill(node, node.attach("dead", config(ports=[{"hostPort": 8081}])))
    start_daemon(node).until(lambda: "8081" not in node.rules())
    assert reaches(outside, pod, node.address)


def test_fragments_are_masqueraded_too(node, outside):
    pod = node.attach("pod1", config(v2("OutBoundNAT")))
    with outside.socket(UDP) as server, pod.socket(UDP) as client:
        server.bind((outside.address, 53))
        client.sendto(bytes(5000), (outside.address, 53))
        assert server.recvfrom(5000)[1][0] == node.address


def test_the_daemon_removes_a_dead_pods_rules(node):
    daemon = start_daemon(node)
    node.attach("live", config(ports=[{"hostPort": 8081}]))
    kill(node, node.attach("dead", config(SPARING, ports=[{}])))
    daemon.until(lambda: "8080" not in node.rules(), 5)
    assert "8081" in node.rules()


@pytest.mark.parametrize("ending", ["DEL", "DEL with no namespace", "no DEL"])
@pytest.mark.parametrize("version", [4, 6])
def test_no_flow_of_the_last_holder_reaches_a_new_pod(node, outside, version, ending):
    family, subnet, address = socket.AF_INET, "10.244.1.0/24", FIRST
    if version == 6:
        family, subnet, address = socket.AF_INET6, "fd00::/64", "fd00::2"
        for host in (node, outside):
            host.add_ipv6()
            host.address = host.addresses_by_family[6]
    keep_tracking(node)
    wanted = config(v2("OutBoundNAT"), ports=[{"protocol": "udp"}], subnet=subnet, at=address)
    old = node.attach("old", wanted)
    eventually(lambda: old.pings(outside.address))
    source_seen(old, outside)
    source_seen(outside, node, kind=UDP, port=7777)
    with outside.socket(UDP, family) as client:
        with old.socket(UDP, family) as server:
            server.bind((address, 80))
            client.sendto(b"old", (node.address, 8080))
            assert server.recv(9) == b"old"
        if ending == "no DEL":
            kill(node, old)
            node.run(f"rm /var/lib/cni/networks/net/{address}")
        else:
            node.plugin("DEL", wanted, old, CNI_NETNS=old.netns if ending == "DEL" else "").ok()
        client.sendto(b"between", (node.address, 8080))
        new = node.attach("new", config(subnet=subnet, at=address))
        tracked = flows(node, "-f", f"ipv{version}")
        assert [flow for flow in tracked if f"={address} " in flow] == []
        assert any("dport=7777" in flow for flow in tracked)
        with new.socket(UDP, family) as server:
            server.bind((address, 80))
            client.sendto(b"stale", (node.address, 8080))
            with node.socket(UDP, family) as marker:
                marker.sendto(b"last", (address, 80))
            assert server.recv(9) == b"last"


def test_a_kernel_that_cannot_filter_flows_loses_only_that_address(node, outside, monkeypatch):
    monkeypatch.setattr(conntrack, "_flush_by_source", lambda _: False)
    gone, kept = (node.attach(name, config(v2("OutBoundNAT"))) for name in ("gone", "kept"))
    for pod in (gone, kept):
        source_seen(pod, outside), source_seen(outside, pod, kind=UDP)
    with node.entered():
        conntrack.forget_address(ip_address(gone.address))
    counts = [sum(f"={pod.address} " in flow for flow in flows(node)) for pod in (gone, kept)]
    assert counts == [0, 2]


def test_a_repeated_add_keeps_the_pods_flows(node, outside):
    pod = node.attach("pod1", wanted := config(v2("OutBoundNAT"), ports=[{}]))
    source_seen(pod, outside)
    node.plugin("ADD", wanted, pod).ok()
    assert any(pod.address in flow for flow in flows(node))


@pytest.mark.parametrize("mode", ["iptables-nft", "iptables-legacy", "nftables", "ipvs"])
def test_a_service_wins_over_a_host_port(node, outside, mode):
    holder = "kube-ipvs0" if mode == "ipvs" else "services"
    node.run(f"ip link add {holder} type bridge")
    outside.run(f"ip route add 10.96.0.0/12 via {node.address}")
    backend, neighbour = node.attach("backend", config()), node.attach("neighbour", config())
    target, rule = f"{backend.address}:443", "-t nat -d 10.96.0.1 -p tcp --dport 443"
    for hook in ("prerouting", "output"):
        if mode == "nftables":
            chain = f"chain {hook} {{ type nat hook {hook} priority -100;"
            dnat = f"ip daddr 10.96.0.1 tcp dport 443 dnat to {target};"
            node.run(["nft", f"table ip kube-proxy {{ {chain} {dnat} }}; }}"])
        elif mode != "ipvs":
            node.run(f"{program(mode)} -A {hook.upper()} {rule} -j DNAT --to {target}")
    pod = node.attach("pod1", config(ports=[{"hostPort": 443}]))
    node.run(f"ip addr add 10.96.0.1/32 dev {holder}")  # The Service is newer than the pod.
    clients = [outside, node]
    if mode == "ipvs":  # It takes its packets where a local socket does, after NAT.
        backend, clients = node, [*clients, neighbour]
    with backend.socket(socket.SOCK_STREAM) as service:
        service.bind(("", 443))
        service.listen()
        for client in clients:
            with client.socket(socket.SOCK_STREAM) as caller:
                caller.connect(("10.96.0.1", 443))
                service.accept()[0].close()
    assert all(reaches(client, pod, node.address, 443) for client in (outside, node, neighbour))


def test_an_operators_snat_wins_over_a_pods_masquerade(node, outside):
    node.run("ip addr add 192.0.2.111/24 dev eth0")
    node.run("iptables -t nat -I POSTROUTING -s 10.244.0.0/16 -j SNAT --to 192.0.2.111")
    assert source_seen(node.attach("pod1", config(v2("OutBoundNAT"))), outside) == "192.0.2.111"


@pytest.mark.parametrize(
    ("first", "second", "refusal"),
    [
        ({}, {}, "8080/tcp"),
        ({"protocol": "udp"}, {"protocol": "udp", "hostIP": "0.0.0.0"}, "8080/udp"),
        ({}, {"hostIP": "192.0.2.11"}, "8080/tcp on 192.0.2.11"),
        ({"hostIP": "192.0.2.11"}, {}, "8080/tcp"),
        ({"hostIP": "192.0.2.11"}, {"hostIP": "192.0.2.11"}, "8080/tcp on 192.0.2.11"),
        ({"hostIP": "192.0.2.11"}, {"hostIP": "192.0.2.111"}, None),
        ({}, {"protocol": "udp"}, None),
        ({}, {"hostIP": "::"}, None),
    ],
)
def test_a_host_port_that_a_live_pod_holds_is_refused(node, first, second, refusal):
    node.attach("holder", config(ports=[first]))
    before = node.rules(), node.leftovers(), node.reservations("net")
    answer = node.plugin("ADD", config(ports=[second]), node.pod("rival"))
    if refusal:
        assert f"host port {refusal} is held by container holder" in answer.error(11)
        assert (node.rules(), node.leftovers(), node.reservations("net")) == before
    else:
        answer.ok()


def test_one_of_several_parallel_adds_gets_a_host_port(node, outside):
    pods = [node.pod(f"pod{number}") for number in range(6)]
    with ThreadPoolExecutor(len(pods)) as pool:
        answers = list(pool.map(lambda pod: node.plugin("ADD", config(ports=[{}]), pod), pods))
    ((winner, won),) = (each for each in zip(pods, answers, strict=True) if not each[1].exit_code)
    winner.address = won.address()
    assert all(winner.name in answer.error(11) for answer in answers if answer is not won)
    assert reaches(outside, winner, node.address)


def test_a_dead_pods_host_port_is_taken_over(node, outside):
    kill(node, dead := node.attach("dead", config(ports=[{}])))
    pod = node.attach("next", config(ports=[{"hostIP": node.address}]))
    assert dead.address not in node.rules()
    node.plugin("DEL", config(), dead).ok()
    assert reaches(outside, pod, node.address)


def test_memory_stays_flat_with_200000_flows(node, launchers):
    node.bin, server = launchers, node.serve()
    node.attach("first", config(ports=[{"protocol": "udp", "hostPort": 53}]))
    node.run("sysctl -w net.netfilter.nf_conntrack_udp_timeout=300")
    node.cleanup.callback(node.run, [program("conntrack"), "-F"])  # The table is the machine's.
    with node.socket(UDP) as client:
        for number in range(200_000):  # All to the host port, so the kernel filters none out.
            host = node.address if number == 0 else str(ip_address("127.1.0.0") + number)
            client.sendto(b"", (host, 8080))

    def count():
        return int(node.text("sysctl -n net.netfilter.nf_conntrack_count"))

    def peak_kib():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1])

    flows_before, peak_before = count(), peak_kib()
    node.attach("pod1", config(ports=[{"protocol": "udp"}]))
    assert "left a call" not in server.log()
    assert peak_kib() - peak_before < 4096
    assert count() >= flows_before - 1 > 190_000
    assert flows(node, "-d", node.address) == []


DAMAGE = {
    "flushed": "nft flush ruleset",
    "dormant": "nft 'add table inet pyflannel-pods { flags dormant; }'",
    "a deleted element": "nft 'delete element inet pyflannel-pods ports4 { tcp . 8080 }'",
    "a shared rule": "nft insert rule inet pyflannel-pods prerouting return",
    "an edited rule": "(echo flush ruleset; nft list ruleset | sed s/:80$/:81/) | nft -f -",
    "another subnet": "(echo flush ruleset; nft list ruleset | sed s/244.1/244.7/g) | nft -f -",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_check_finds_damage_by_content(node, damage):
    pod, wanted = node.pod("pod1"), config(SPARING, ports=[{}])
    wanted["prevResult"] = node.plugin("ADD", wanted, pod).ok()
    node.plugin("CHECK", wanted, pod).ok()
    node.run(["sh", "-ec", DAMAGE[damage]])
    assert "rules are gone or changed" in node.plugin("CHECK", wanted, pod).error(100)


def test_the_daemon_restores_pods_rules(node, outside):
    daemon = start_daemon(node)
    pod = node.attach("pod1", config(SPARING, ports=[{}]))
    node.plugin("DEL", config(), node.attach("deleted", config(ports=[{"hostPort": 8081}]))).ok()

    def rules():
        listing = node.run("nft list table inet pyflannel-pods", check=False).stdout
        return sorted(listing.splitlines())

    before = rules()
    for damage in DAMAGE.values():
        node.run(["sh", "-ec", damage])
        daemon.until(lambda: rules() == before, 5)
        assert reaches(outside, pod, node.address)
        assert source_seen(pod, outside) == pod.address


def test_a_repair_never_brings_a_deleted_pod_back(node, tmp_path, monkeypatch):
    monkeypatch.setattr("cni.subnet_env.DEFAULT_PATH", str(node.subnet_file))
    wanted = config(ports=[{}])
    wanted["ipam"]["dataDir"] = str(tmp_path / "networks")
    env = calls.environment("ADD", "pod1", f"/proc/{node.pid}/root{node.pod('pod1').netns}")
    rules = PodRules()

    def call(command):
        with node.entered():
            answer = cni.run("win-overlay", env | {"CNI_COMMAND": command}, calls.encode(wanted))
        calls.Answer(*answer).ok()

    def repair():
        with node.entered():
            return rules.have_drifted() and rules.ensure()

    with ThreadPoolExecutor(2) as pool:
        for _ in range(15):
            call("ADD")
            assert not repair()
            node.run("nft flush ruleset")
            for done in [pool.submit(repair), pool.submit(call, "DEL")]:
                done.result()
            assert (node.rules(), repair()) == ("", False)


def test_over_1024_pods_have_rules(node, outside):
    def record(number):
        address = ip_interface((ip_address("10.244.16.2") + number, 20))
        nat = PodNat(f"other-{number}", [address], [], [PortMapping(6, 10000 + number, 80, None)])
        return Record(nat, f"pod{number}")

    with node.entered(), locked() as table:
        table.change(write=[record(number) for number in range(1100)])
    pod = node.attach("pod1", config(v2("OutBoundNAT"), ports=[{}]))
    assert reaches(outside, pod, node.address)
    assert source_seen(pod, outside) == node.address
    assert node.rules().count(" hook ") == 5
    with node.entered():
        linux_rules.remove_network("net")
    assert "8080" not in node.rules()
    assert node.rules().count("dnat ip to") == 1100
