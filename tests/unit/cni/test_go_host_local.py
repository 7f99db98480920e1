"""The situations that Go's host-local is tested in, as inputs and outcomes.

Each row runs on ours, and on Go's program too, which shows that the row is right.
"""

import re

import pytest

from cni.result import VERSIONS
from tests.support import calls
from tests.support.hosts import run
from tests.support.tools import GO_PLUGINS, program

FULL = "no IP addresses available in range set"
SMALL, LAN, V6 = "10.7.0.0/29", "10.7.0.0/24", "fd07::/64"
TINY = ["10.7.0.0/30", "10.7.1.0/30", "10.7.2.0/30"]


def span(subnet, start=None, end=None, gateway=None):
    keys = {"subnet": subnet, "rangeStart": start, "rangeEnd": end, "gateway": gateway}
    return {key: value for key, value in keys.items() if value}


def sets(*groups):
    return {"ranges": [[span(s) if isinstance(s, str) else s for s in each] for each in groups]}


NARROW = span(LAN, "10.7.0.40", "10.7.0.50", "10.7.0.254")
NARROW_V6 = span(V6, "fd07::40", "fd07::50")


@pytest.fixture(params=["ours", "go"])
def call(request, tmp_path):
    def call(command, ipam, container="pod", keys=None, **env):
        ipam = {"type": "host-local", "dataDir": str(tmp_path), **ipam}
        config = {"cniVersion": "1.0.0", "name": "net", "ipam": ipam, **(keys or {})}
        env = calls.environment(command, container, CNI_PATH="/none") | env
        if request.param == "ours":
            return calls.in_process("host-local", env, config)
        go = [program(GO_PLUGINS / "host-local")]
        done = run(go, env=env, input=calls.encode(config), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    call.is_ours, call.store = request.param == "ours", tmp_path / "net"
    call.store.mkdir()
    return call


def given(answer):
    return [ip["address"].partition("/")[0] for ip in answer.ok()["ips"]]


def check_refused(call, answer, reason):
    assert answer.exit_code == 1
    assert not call.is_ours or re.search(reason, answer.stdout.decode())
    assert "pod" not in calls.reservations(call.store).values()


@pytest.mark.parametrize(
    ("subnets", "taken", "last", "outcome"),
    [
        ([SMALL], "", "", "10.7.0.2"),
        ([V6], "", "", "fd07::2"),
        (TINY[:1], "", "", "10.7.0.2"),
        ([SMALL], "0.2", "", "10.7.0.3"),
        ([SMALL], "", "10.7.0.5", "10.7.0.6"),
        ([SMALL], "", "10.7.0.6", "10.7.0.2"),
        ([SMALL], "0.4 0.5", "10.7.0.3", "10.7.0.6"),
        ([SMALL], "0.6", "10.7.0.5", "10.7.0.2"),
        ([SMALL], "0.2", "10.7.0.200", "10.7.0.3"),
        ([SMALL], "0.2 0.4 0.5 0.6", "10.7.0.3", "10.7.0.3"),
        (["10.7.0.0/25"], "", "10.7.0.125", "10.7.0.126"),
        (["10.7.0.0/25"], "", "10.7.0.126", "10.7.0.2"),
        ([V6], "", "fd07::ffff:ffff:ffff:fffe", "fd07::ffff:ffff:ffff:ffff"),
        (TINY, "", "", "10.7.0.2"),
        (TINY, "", "10.7.0.2", "10.7.1.2"),
        (TINY, "", "10.7.2.2", "10.7.0.2"),
        ([span(t, t[:-3], f"{t[:-4]}3") for t in TINY], "", "", "10.7.0.0"),
        ([span(t, t[:-3], f"{t[:-4]}3") for t in TINY], "0.3", "10.7.0.3", "10.7.1.0"),
        (TINY[:1], "0.2", "", FULL),
        ([SMALL], "0.2 0.3 0.4 0.5 0.6", "", FULL),
        (TINY[:2], "0.2 1.2", "", FULL),
    ],
)
def test_the_next_address(call, subnets, taken, last, outcome):
    for each in taken.split():
        (call.store / f"10.7.{each}").write_bytes(b"other\r\neth0")
    if last:
        (call.store / "last_reserved_ip.0").write_text(last)
    answer = call("ADD", sets(subnets))
    if outcome == FULL:
        check_refused(call, answer, FULL)
    else:
        assert given(answer) == [outcome]


@pytest.mark.parametrize(
    ("ipam", "keys", "args", "outcome"),
    [
        (NARROW, {}, "", ["10.7.0.40"]),
        (sets([NARROW, "10.8.0.0/24"], ["10.9.0.0/24"]), {}, "", ["10.7.0.40", "10.9.0.2"]),
        (
            NARROW | sets(["10.8.0.0/24"]),
            {"runtimeConfig": {"ipRanges": [[span("10.9.0.0/24")]], "other": 1}},
            "",
            ["10.9.0.2", "10.7.0.40", "10.8.0.2"],
        ),
        (
            sets([span(LAN, end="10.7.0.99")], [span(LAN, "10.7.0.100")]),
            {},
            "",
            ["10.7.0.2", "10.7.0.100"],
        ),
        (sets([LAN], [V6]), {}, "", ["10.7.0.2", "fd07::2"]),
        (NARROW, {}, "IP=10.7.0.40", ["10.7.0.40"]),
        (NARROW, {}, "IP=10.7.0.50/24", ["10.7.0.50"]),
        (NARROW_V6, {}, "IP=fd07::50", ["fd07::50"]),
        (NARROW, {"runtimeConfig": {"ips": ["10.7.0.44/24"]}}, "", ["10.7.0.44"]),
        (
            sets([LAN], ["10.8.0.0/24", "10.9.0.0/24"], [V6]),
            {"args": {"cni": {"ips": ["fd07::99/64", "10.9.0.77"]}}},
            "IP=10.7.0.88",
            ["10.7.0.88", "10.9.0.77", "fd07::99"],
        ),
        (NARROW, {}, "IP=10.7.0.39", "in none of the ranges"),
        (NARROW, {}, "IP=10.7.0.51", "in none of the ranges"),
        (NARROW_V6, {}, "IP=fd07::3f", "in none of the ranges"),
        (NARROW_V6, {}, "IP=fd07::51", "in none of the ranges"),
        (span(LAN), {}, "IP=10.7.0.1", "is the gateway"),
        (span(LAN), {"args": {"cni": {"ips": ["10.7.0.8", "10.7.0.9"]}}}, "", "same range set"),
        (span(LAN), {"args": {"cni": {"ips": ["10.7.0.8", "10.8.0.8"]}}}, "", "in none of the"),
        (span("10.7.0.9/24"), {}, "", "the network is 10.7.0.0/24"),
        (span("10.7.1.0/23"), {}, "", "the network is 10.7.0.0/23"),
        (span("fd07::9/64"), {}, "", "the network is fd07::/64"),
        (span("fd07:0:0:1::/63"), {}, "", "the network is fd07::/63"),
        (span("10.7.0.0/31"), {}, "", "too small"),
        (span(LAN, "10.7.1.0"), {}, "", "rangeStart: .* outside"),
        (span(LAN, end="10.7.1.0"), {}, "", "rangeEnd: .* outside"),
        (span(LAN, "10.7.0.50", "10.7.0.40"), {}, "", "comes before"),
        (sets([LAN, V6]), {}, "", "cannot mix"),
        (sets(["10.7.0.0/20", "10.7.2.0/24"]), {}, "", "overlap"),
        (sets(["10.7.0.0/20"], ["10.7.2.0/24"]), {}, "", "overlap"),
        (sets([LAN, "10.8.0.0/24"], ["10.9.0.0/24", LAN]), {}, "", "overlap"),
        (sets([span(LAN, end="10.7.0.99")], [span(LAN, "10.7.0.99")]), {}, "", "overlap"),
        (sets([LAN], ["10.8.0.0/24"]), {"cniVersion": "0.2.0"}, "", "need cniVersion 0.3.0"),
    ],
)
def test_ranges_and_requests(call, ipam, keys, args, outcome):
    answer = call("ADD", ipam, keys=keys, CNI_ARGS=args)
    if isinstance(outcome, str):
        check_refused(call, answer, outcome)
    else:
        assert given(answer) == outcome


@pytest.mark.parametrize("version", VERSIONS[:-1])
def test_the_result_and_the_files_in_each_version(call, version):
    routes = [{"dst": "0.0.0.0/0"}, {"dst": "fd08::/64", "gw": "fd07::9"}]
    ipam, keys = sets([NARROW], [V6]) | {"routes": routes}, {"cniVersion": version}
    answer = call("ADD", ipam, keys=keys)
    result, expected = answer.ok(), [("10.7.0.40/24", "10.7.0.254"), ("fd07::2/64", "fd07::1")]
    if version < "0.3.0":
        assert [(result[ip]["ip"], result[ip]["gateway"]) for ip in ("ip4", "ip6")] == expected
        assert result["ip4"]["routes"] + result["ip6"]["routes"] == routes
    else:
        assert [(ip["address"], ip["gateway"]) for ip in result["ips"]] == expected
        assert result["routes"] == routes
    assert answer.stderr == b""
    for index, name in enumerate(["10.7.0.40", "fd07::2"]):
        assert (call.store / name).read_bytes() == b"pod\r\neth0"
        assert (call.store / f"last_reserved_ip.{index}").read_text() == name
    call("DEL", ipam, keys=keys).ok()
    assert calls.reservations(call.store) == {}


@pytest.mark.parametrize(
    ("content", "is_released"),
    [
        (b"pod\r\neth0", True),
        (b"pod", True),
        (b"  pod\r\neth0\n ", True),
        (b" pod\n", True),
        (b"pod\r\neth1", False),
        (b"other\r\neth0", False),
    ],
)
def test_what_del_releases(call, content, is_released):
    (held := call.store / "10.7.0.2").write_bytes(content)
    call("DEL", span(LAN)).ok()
    assert held.exists() != is_released


def test_a_freed_address_rests_and_a_held_one_cannot_be_requested(call):
    assert given(call("ADD", span(LAN))) == ["10.7.0.2"]
    assert given(call("ADD", span(LAN), CNI_IFNAME="eth1")) == ["10.7.0.3"]
    call("DEL", span(LAN)).ok()
    assert given(call("ADD", span(LAN), "next")) == ["10.7.0.4"]
    assert call("ADD", span(LAN), "late", CNI_ARGS="IP=10.7.0.3").exit_code == 1
    assert calls.reservations(call.store) == {"10.7.0.3": "pod", "10.7.0.4": "next"}


def test_a_repeated_add_differs_on_purpose(call):
    first, again = call("ADD", span(LAN)), call("ADD", span(LAN))
    assert again == first if call.is_ours else again.exit_code == 1


def test_resolv_conf(call, tmp_path):
    (tmp_path / "resolv").write_text(
        "  nameserver 192.0.2.53\n;nameserver a\n#nameserver b\n\tnameserver 192.0.2.54\n"
        "domain a.test\nsearch b.test c.test\nsearch d.test\noptions rotate\noptions ndots:2 edns0"
    )
    assert call("ADD", span(LAN) | {"resolvConf": f"{tmp_path}/resolv"}).ok()["dns"] == {
        "nameservers": ["192.0.2.53", "192.0.2.54"],
        "domain": "a.test",
        "search": ["b.test", "c.test", "d.test"],
        "options": ["rotate", "ndots:2", "edns0"],
    }
