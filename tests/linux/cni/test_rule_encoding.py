"""Pods' rules are written by netlink, and `nft` is the judge of what they mean."""

import errno
import re
import socket
from ipaddress import ip_address, ip_interface, ip_network

import pytest

from cni.attach import linux_rules, linux_table
from cni.attach.linux_records import Record, Records
from cni.attach.linux_table import PodTable, locked
from flannel.backends.linux.pod_rules import PodRules
from tests.support.hosts import run, source_seen
from tests.support.tools import OUR_BIN, program
from vxlan.firewall import expressions
from vxlan.firewall.nftables_batch import Batch
from vxlan.firewall.pod_nat import POD_TABLE, PodNat
from vxlan.netlink import NETFILTER, Socket
from vxlan.port_mapping import PortMapping

POD = PodNat(
    "a",
    [ip_interface("10.244.1.2/23"), ip_interface("fd00:1::2/61")],
    [ip_network(each) for each in ("10.96.0.0/12", "192.0.2.7/32", "0.0.0.0/0", "fd00:96::/108")],
    [PortMapping(6, 8080, 80, None), PortMapping(17, 5353, 53, ip_address("2001:db8::11"))],
    bytes.fromhex("0a580af40102"),
    [ip_network("10.244.0.0/16")],
    serves_localhost=True,
)
HAIRPIN = "ct status dnat masquerade"
EXPECTED = f"""
table inet pyflannel-pods {{
    map pods4 {{ type ipv4_addr : verdict; elements = {{ 10.244.1.2 : jump pod-a-snat }}; }}
    map masqueraded4 {{
        type ipv4_addr : verdict; elements = {{ 10.244.1.2 : jump pod-a-masquerade }}
    }}
    map ports4 {{
        type inet_proto . inet_service : verdict; elements = {{ tcp . 8080 : jump pod-a-dnat }}
    }}
    map bound-ports4 {{ type ipv4_addr . inet_proto . inet_service : verdict; }}
    map pods6 {{ type ipv6_addr : verdict; elements = {{ fd00:1::2 : jump pod-a-snat }}; }}
    map masqueraded6 {{
        type ipv6_addr : verdict; elements = {{ fd00:1::2 : jump pod-a-masquerade }}
    }}
    map ports6 {{
        type inet_proto . inet_service : verdict; elements = {{ tcp . 8080 : jump pod-a-dnat }}
    }}
    map bound-ports6 {{
        type ipv6_addr . inet_proto . inet_service : verdict
        elements = {{ 2001:db8::11 . udp . 5353 : jump pod-a-dnat }}
    }}
    chain host-ports {{
        ip daddr . meta l4proto . th dport vmap @bound-ports4
        meta nfproto ipv4 meta l4proto . th dport vmap @ports4
        ip6 daddr . meta l4proto . th dport vmap @bound-ports6
        meta nfproto ipv6 meta l4proto . th dport vmap @ports6
    }}
    chain loopback-guard {{
        type filter hook prerouting priority -300
        ip daddr 127.0.0.0/8 meta iifkind "bridge" drop
        ip saddr 127.0.0.0/8 meta iifkind "bridge" drop
    }}
    chain prerouting {{
        type nat hook prerouting priority -90
        ip daddr 127.0.0.0/8 return
        fib daddr type local jump host-ports
    }}
    chain output {{
        type nat hook output priority -90
        ip6 daddr ::1 return
        fib daddr type local jump host-ports
    }}
    chain postrouting {{
        type nat hook postrouting priority 90
        ct status dnat ip daddr vmap @pods4
        ip saddr vmap @pods4
        ct status dnat ip6 daddr vmap @pods6
        ip6 saddr vmap @pods6
    }}
    chain postrouting-last {{
        type nat hook postrouting priority 110
        ip saddr vmap @masqueraded4
        ip6 saddr vmap @masqueraded6
    }}
    chain pod-a-dnat {{
        meta nfproto ipv6 tcp dport 8080 dnat ip6 to [fd00:1::2]:80
        ip6 daddr 2001:db8::11 udp dport 5353 dnat ip6 to [fd00:1::2]:53
        meta nfproto ipv4 tcp dport 8080 dnat ip to 10.244.1.2:80
    }}
    chain pod-a-snat {{
        ip6 saddr fd00:1::/61 ip6 daddr fd00:1::2 meta l4proto 6 ct original proto-dst 8080 {HAIRPIN}
        ip6 saddr fd00:1::/61 ip6 daddr fd00:1::2 meta l4proto 17 ct original proto-dst 5353 {HAIRPIN}
        ip saddr 10.244.0.0/23 ip daddr 10.244.1.2 meta l4proto 6 ct original proto-dst 8080 {HAIRPIN}
        ip saddr 127.0.0.0/8 ip daddr 10.244.1.2 meta l4proto 6 ct original proto-dst 8080 {HAIRPIN}
        meta mark & 0x4000 == 0x4000 return
        ip saddr 10.244.1.2 ip daddr 10.244.0.0/23 return
        ip saddr 10.244.1.2 ip daddr 224.0.0.0/4 return
        ip saddr 10.244.1.2 ip daddr 10.96.0.0/12 snat ip to 10.244.1.2
        ip saddr 10.244.1.2 ip daddr 192.0.2.7 snat ip to 10.244.1.2
        ip saddr 10.244.1.2 ip daddr 0.0.0.0/0 snat ip to 10.244.1.2
        ip6 saddr fd00:1::2 ip6 daddr fd00:1::/61 return
        ip6 saddr fd00:1::2 ip6 daddr ff00::/8 return
        ip6 saddr fd00:1::2 ip6 daddr fd00:96::/108 snat ip6 to fd00:1::2
    }}
    chain pod-a-masquerade {{
        ip daddr 10.244.0.0/16 @ll,48,48 != 0x0a580af40102 return
        ip saddr 10.244.1.2 ip daddr 10.244.0.0/23 return
        ip saddr 10.244.1.2 ip daddr 224.0.0.0/4 return
        ip saddr 10.244.1.2 masquerade fully-random
        ip6 saddr fd00:1::2 ip6 daddr fd00:1::/61 return
        ip6 saddr fd00:1::2 ip6 daddr ff00::/8 return
        ip6 saddr fd00:1::2 masquerade fully-random
    }}
}}
"""  # noqa: E501


def write(node, pod=POD):
    with node.entered(), locked() as table:
        table.change(write=[Record(pod, "a pod")])


def with_ports(*mappings):
    ports = {"portMappings": mappings}
    return {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "runtimeConfig": ports}


def test_nft_lists_our_rules_as_it_lists_those_that_it_compiled(make_host):
    ours, compiled = make_host("n1", 11), make_host("n2", 12)
    write(ours)
    compiled.run("nft -f -", input=EXPECTED.encode())
    assert ours.rules() == compiled.rules()


def test_a_saved_ruleset_loads_again_and_can_be_changed(node):
    write(node)
    saved = node.rules()
    node.run("nft -f -", input=f"flush ruleset\n{saved}".encode())
    assert node.rules() == saved
    write(node, POD._replace(forwards=[PortMapping(6, 9090, 80, None)]))
    assert set(re.findall("8080|9090", node.rules())) == {"9090"}
    with node.entered():
        table = PodTable()
        assert (table.damaged([table.record("a")]), table.stale_shared_chains()) == ([], {})


def test_a_refused_rule_changes_nothing_and_says_what_may_be_missing(node):
    batch = Batch(POD_TABLE)
    batch.add_table()
    batch.replace_chains({"any": [expressions.RETURN, expressions._expression("absent")]}, {})
    with node.entered(), pytest.raises(OSError, match=r"chain any: .* an nft_ module") as got:
        batch.commit()
    assert (got.value.errno, node.rules()) == (errno.ENOENT, "")


def test_a_pod_gets_its_rules_on_a_node_without_nft(node):
    node.write_subnet_env()
    node.run(["mount", "--bind", "/dev/null", program("nft")])  # In this host's mounts alone.
    config = with_ports({"hostPort": 8080, "containerPort": 80})
    pod = node.attach("pod1", config)
    assert source_seen(node, pod, via=("127.0.0.1", 8080), port=80) == "10.244.1.1"
    node.plugin("DEL", config, pod).ok()
    with node.entered():
        assert not POD_TABLE.exists()


def test_a_range_of_host_ports_on_an_ipv4_mapped_address(node):
    node.write_subnet_env()
    udp = {"protocol": "udp", "hostIP": "::ffff:127.0.0.1"}
    ports = (udp | {"hostPort": port, "containerPort": port} for port in range(9000, 9500))
    pod = node.attach("pod1", with_ports(*ports))
    seen = source_seen(node, pod, via=("127.0.0.1", 9499), port=9499, kind=socket.SOCK_DGRAM)
    assert seen == "10.244.1.1"


def test_a_large_batch_in_a_user_namespace(lan):
    script = """
from vxlan.firewall import expressions, nftables, nftables_batch
batch = nftables_batch.Batch(table := nftables.Table("any"))
batch.add_table()
batch.replace_chains({"any": [expressions.RETURN] * 1500}, {})
batch.commit()
print(len(table.rules("any")))
"""
    assert run(["unshare", "-Urn", OUR_BIN / "python", "-c", script]).stdout == b"1500\n"


def test_the_first_of_many_refusals_is_told_and_the_socket_goes_on(node):
    with node.entered(), Socket(NETFILTER) as kept:
        refused, accepted = (Batch(POD_TABLE._replace(socket=kept)) for _ in range(2))
        refused.add_table()
        refused.replace_chains({"any": [expressions._expression("cmp")] * 2000}, {})
        with pytest.raises(OSError, match="chain any: Invalid argument"):
            refused.commit()
        accepted.add_table()
        accepted.commit()
        assert POD_TABLE.exists()


OTHER = PodNat("b", [ip_interface("10.244.1.3/23")], None, [PortMapping(6, 8081, 80, None)])
JUMP_TO_A = "add chain {0} theirs; add rule {0} theirs jump pod-a-dnat"
RETYPED = "flush chain {0} host-ports; delete map {0} ports4; add set {0} ports4 {{ type mark; }}"


@pytest.fixture
def two_pods(node, monkeypatch):
    monkeypatch.setattr(linux_table, "dead_among", lambda keys: set())
    with node.entered():
        Records().remove_all()  # An earlier namespace may have had this one's number.
    write(node, OTHER)
    alone = node.rules()
    write(node)
    yield alone
    with node.entered():
        Records().remove_all()


@pytest.mark.parametrize(
    ("damage", "mend"),
    [
        (JUMP_TO_A, lambda: linux_rules.delete("a")),
        (RETYPED, lambda: linux_rules.add(POD, "a pod")),
        (RETYPED, lambda: PodRules().ensure()),
    ],
    ids=["DEL", "ADD", "flanneld"],
)
def test_nothing_in_the_table_blocks_a_change(node, two_pods, damage, mend):
    def words(rules):
        return sorted(re.findall(r"[^\s,]+", rules))

    expected = two_pods if damage == JUMP_TO_A else node.rules()
    node.run(["nft", damage.format(POD_TABLE)])
    with node.entered():
        mend()
        assert linux_rules.are_in_place(OTHER)
    assert words(node.rules()) == words(expected)


def test_a_blocked_change_spares_a_pod_that_has_no_record(node, two_pods):
    node.run(["nft", JUMP_TO_A.format(POD_TABLE)])
    before = node.rules()
    with node.entered():
        Records().remove("b")
        with pytest.raises(OSError, match="pod-a-dnat"):
            linux_rules.delete("a")
    assert node.rules() == before
