from ipaddress import ip_address

import pytest

from flannel.backends.underlay import Host, Locator
from flannel.daemon import flags, secrets
from flannel.errors import FlannelError, SetupError
from flannel.model.options import Options
from vxlan.adapters import Adapter

UPSTREAMS = """
-etcd-endpoints=https://a:2379,https://b:2379 -etcd-prefix /net -etcd-keyfile=k -etcd-certfile=c
-etcd-cafile=a -etcd-username=u -etcd-password=p -iface eth0 --iface=eth1 -iface-regex=^en
-iface-can-reach=192.0.2.1 -subnet-file=s -public-ip=192.0.2.5 -public-ipv6=2001:db8::5
-subnet-lease-renew-margin=5 -ip-masq -ip-masq-fully-random-disable=T --kube-subnet-mgr
-kube-api-url=https://a -kube-annotation-prefix=a.b -kubeconfig-file=k -healthz-ip=::
-healthz-port 8081 -iptables-resync=9 --iptables-forward-rules=false -ip-blackhole-route=1
-net-config-path=n -set-node-network-unavailable=0 -v=2 -vmodule=a=1 -log_backtrace_at=a.go:1
"""


def test_every_flag_of_upstreams_is_taken_in_gos_syntax():
    given = flags.parse(UPSTREAMS.split())
    assert (given.iface, given.healthz_port, given.etcd_prefix) == (("eth0", "eth1"), 8081, "/net")
    assert (given.ip_masq, given.iptables_forward_rules) == (True, False)
    public, secret = flags.for_service(given)
    assert (public.pop(), secret) == (f"--secrets-file={secrets.PATH}", {"etcd-password": "p"})
    assert vars(flags.parse(public)).keys() == vars(given).keys()


def test_a_pattern_may_have_posix_classes():
    assert flags.parse(["--iface-regex=^eth[[:digit:]_]+$"]).iface_regex == ("^eth[0-9_]+$",)


def test_the_environment_fills_in_what_flags_do_not_give(monkeypatch):
    for name, value in {"IP_MASQ": "true", "IFACE": "eth9", "PUBLIC_IP": "192.0.2.9"}.items():
        monkeypatch.setenv(f"FLANNELD_{name}", value)
    given = flags.parse(["--ip-masq=false", "--public-ip="])
    assert (given.ip_masq, given.iface, given.public_ip) == (False, ("eth9",), None)


@pytest.mark.parametrize(
    ("arguments", "variable", "named"),
    [
        (["--kube-subnet-mgr", "--nodes-file=x"], "", "choose one lease store"),
        (["--iface-regex=("], "", "--iface-regex: '(' is not a regular expression"),
        (["-subnet-lease-renew-margin=1440"], "", "from 1 to 1439"),
        (["--secrets-file=absent"], "", "cannot read absent"),
        ([], "maybe", "FLANNELD_IP_MASQ: 'maybe' is not true or false"),
    ],
)
def test_a_bad_flag_is_named(capsys, monkeypatch, arguments, variable, named):
    monkeypatch.setenv("FLANNELD_IP_MASQ", variable)
    with pytest.raises(SystemExit, match="2"):
        flags.parse(arguments)
    assert named in capsys.readouterr().err


def adapter(name, ifindex, *addresses):
    return Adapter(name, ifindex, 1500, list(map(ip_address, addresses)))


@pytest.fixture
def present():
    return [
        adapter("Ethernet", 1),
        adapter("vEthernet (Ethernet)", 2, "192.0.2.10", "2001:db8::10"),
        adapter("以太网 2", 3, "169.254.0.1", "10.0.0.1", "10.0.0.2", "fd00::1"),
    ]


def locator(present, version=4, default=2, **options):
    return Locator(Host(lambda: present, lambda family: default), Options(**options), version)


def where(found):
    return found.ifindex, str(found.address), str(found.public_ip)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (2, "192.0.2.10", "192.0.2.10")),
        ({"iface": ["Ethernet"]}, (2, "192.0.2.10", "192.0.2.10")),
        ({"iface": ["absent", "以太网 2"]}, (3, "10.0.0.1", "10.0.0.1")),
        ({"iface": ["10.0.0.2"]}, (3, "10.0.0.2", "10.0.0.2")),
        ({"iface": ["fd00:0::1"]}, (3, "10.0.0.1", "10.0.0.1")),
        ({"iface_regex": ["bond", r"\.2$"]}, (3, "10.0.0.2", "10.0.0.2")),
        ({"iface_regex": ["网"], "iface": ["absent"]}, (3, "10.0.0.1", "10.0.0.1")),
        ({"public_ip": ip_address("10.0.0.2")}, (3, "10.0.0.2", "10.0.0.2")),
        ({"public_ip": ip_address("203.0.113.1")}, (2, "192.0.2.10", "203.0.113.1")),
        ({"version": 6}, (2, "2001:db8::10", "2001:db8::10")),
        ({"version": 6, "iface": ["10.0.0.2"]}, (3, "fd00::1", "fd00::1")),
        ({"version": 6, "public_ip": ip_address("10.0.0.2")}, (3, "fd00::1", "fd00::1")),
    ],
)
def test_choice_of_interface(present, options, expected):
    assert where(locator(present, **options).locate()) == expected


@pytest.mark.parametrize(("iface", "problem"), [(["eth9"], "eth9"), ([], "has a default route")])
def test_no_interface_lists_the_choices(present, iface, problem):
    with pytest.raises(SetupError, match=rf"{problem}.*以太网 2"):
        locator(present, default=None, iface=iface).locate()


def test_it_follows_its_address_then_its_interface_and_never_strays(present):
    found = locator(present)
    found.locate()
    present[1] = adapter("Ethernet", 7, "169.254.0.9")
    with pytest.raises(FlannelError, match=r"waiting for .* it had 192\.0\.2\.10"):
        found.locate()
    present[1] = adapter("Ethernet", 7, "192.0.2.77")
    assert where(found.locate()) == (7, "192.0.2.77", "192.0.2.77")
    present.append(adapter("bond0", 8, "192.0.2.10"))
    assert where(found.locate()) == (8, "192.0.2.10", "192.0.2.10")
