"""The doctor's reading of firewall rules, against what the kernel does with a real packet."""

import socket
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from flannel.tools.doctor.netfilter import walk
from flannel.tools.doctor.netfilter.host import Firewall
from tests.support.hosts import LAN_ADDRESS, Host
from tests.support.tools import program

ADDRESS = "192.0.2.11"
PACKET = walk.Packet("input", ip_address(LAN_ADDRESS), ip_address(ADDRESS), "udp", 4789, "eth0")
# In the manner of firewalld, and of ufw.
ZONES = """table inet zones {{
    set nodes {{ type ipv4_addr; flags interval; elements = {{ 192.0.2.0-192.0.2.9 }}; }}
    chain allow {{ tcp dport 22 accept; ip6 daddr fe80::/64 udp dport 546 accept; {rule}; }}
    chain public {{ jump allow; meta l4proto {{ icmp, ipv6-icmp }} accept; }}
    chain zones {{ iifname vmap {{ "docker0" : accept, "eth0" : goto public }}; accept; }}
    chain in {{
        type filter hook input priority 10;
        ct state vmap {{ established : accept, invalid : drop }}; ct status dnat accept
        iif lo accept; jump zones; limit rate 1/second log; reject
    }}
}}"""
USER_CHAINS = """*filter
:INPUT DROP
:not-local -
:user -
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -m comment --comment "-j ACCEPT" -m mark --mark 0x8000/0x8000 -j ACCEPT
-A INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 -j DROP
-A INPUT -j not-local
-A INPUT -g user
-A not-local -m addrtype --dst-type LOCAL -j RETURN
-A not-local -j DROP
-A user -p tcp --dport 4789 -j ACCEPT
-A user {rule}
COMMIT
"""


@pytest.fixture(scope="module")
def shared(lan, tmp_path_factory):
    host = Host("n1", ADDRESS, tmp_path_factory.mktemp("firewall") / "n1")
    with host.cleanup:
        yield host


@pytest.fixture
def host(shared):
    shared.run("nft flush ruleset")
    return shared


def is_dropped(host):
    with ExitStack() as stack:
        far = stack.enter_context(host.socket(socket.SOCK_DGRAM))
        near = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        far.bind((ADDRESS, PACKET.port))
        far.settimeout(0.1)
        near.sendto(b"hello", far.getsockname())
        try:
            return not far.recv(5)
        except TimeoutError:
            return True


def is_said_to_be_dropped(host):
    with host.entered():
        return walk.any_of(fate.drops for fate in Firewall(4).fates(PACKET).values())


@pytest.mark.parametrize(
    ("rule", "drops"),
    [
        ("udp dport 8472 accept", True),
        ("tcp dport 4789 accept", True),
        ("udp dport { 53, 4700-4800 } ct state { new, untracked } counter accept", False),
        ("ip saddr @nodes th dport 4789 accept", False),
        ("ip saddr != 192.0.2.0/24 accept", True),
        ('iifname "eth*" ip protocol udp accept', False),
        ("return; accept", True),
    ],
)
def test_nftables(host, rule, drops):
    host.run("nft -f -", input=ZONES.format(rule=rule).encode())
    assert is_said_to_be_dropped(host) == is_dropped(host) == drops


@pytest.mark.parametrize(
    ("rule", "drops"),
    [
        ("-p udp --dport 8472 -j ACCEPT", True),
        ("-p udp -m multiport --dports 53,4700:4800 -j ACCEPT", False),
        ("-i eth+ -s 192.0.2.0/24 -j ACCEPT", False),
        ("! -p udp -j ACCEPT", True),
    ],
)
def test_iptables(host, rule, drops):
    host.run([program("iptables-nft-restore")], input=USER_CHAINS.format(rule=rule).encode())
    assert is_said_to_be_dropped(host) == is_dropped(host) == drops


def test_a_rule_that_we_cannot_follow_is_neither_a_pass_nor_a_failure(host):
    host.run("nft -f -", input=ZONES.format(rule="udp length > 5 accept").encode())
    assert is_said_to_be_dropped(host) is None
    host.run("nft flush ruleset")
    host.run([program("iptables-nft"), "-A", "INPUT", "-m", "length", "--length=9", "-j", "DROP"])
    assert is_said_to_be_dropped(host) is None
