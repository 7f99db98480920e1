import json
import sys

import pytest

from cni import subnet_env
from tests.support.calls import SUBNET_ENV, keeping, reservations, v2

# Logs each call beside itself, and answers with what the config's "answer" holds.
RECORDER = f"""#!{sys.executable}
import json, os, sys
config, command = json.load(sys.stdin), os.environ["CNI_COMMAND"]
with open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps([command, config]), file=log)
print("a remark", file=sys.stderr)
if command == "ADD":
    print(json.dumps(config["answer"]))
    sys.exit("code" in config["answer"])
"""


@pytest.fixture
def config(sim, tmp_path):
    sim.add_network("net", "Overlay")
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    return {
        "cniVersion": "1.1.0",
        "name": "net",
        "type": "flannel",
        "subnetFile": str(tmp_path / "subnet.env"),
        "dataDir": str(tmp_path / "saved"),
        "ipam": {"dataDir": str(tmp_path)},
        "delegate": {"Type": "win-overlay", "IPMasq": False},
    }


@pytest.fixture
def recorded(tmp_path):
    (tmp_path / "recorder").write_text(RECORDER)
    (tmp_path / "recorder").chmod(0o755)
    return lambda: list(map(json.loads, (tmp_path / "recorder.log").read_text().splitlines()))


def left_behind(sim, tmp_path):
    return [*sim.all("Endpoint"), *reservations(tmp_path / "net"), *tmp_path.glob("saved/*")]


def test_the_saved_config_is_upstreams_and_nat_spares_the_cluster(on_hns, sim, config, tmp_path):
    config["ipam"]["rangeStart"] = "10.244.1.10"
    assert on_hns("ADD", config).address() == "10.244.1.10"
    assert json.loads((tmp_path / "saved/pod1").read_text()) == {
        "cniVersion": "1.1.0",
        "name": "net",
        "type": "win-overlay",
        "ipMasq": True,
        "ipMasqNetwork": "10.244.0.0/16",
        "ipam": {"type": "host-local", "subnet": "10.244.1.0/24", **config["ipam"]},
    }
    assert sim.all("Endpoint")[0]["Policies"][0] == v2("OutBoundNAT", Exceptions=["10.244.0.0/16"])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("true", "false", []),
        ("/16", "/16,10.9.0.0/16", [{"Exceptions": ["10.9.0.0/16", "10.244.0.0/16"]}]),
    ],
)
def test_nat_follows_subnet_env(on_hns, sim, config, tmp_path, old, new, expected):
    (tmp_path / "subnet.env").write_text(SUBNET_ENV.replace(old, new))
    on_hns("ADD", config).ok()
    sent = sim.all("Endpoint")[0]["Policies"]
    assert [policy["Settings"] for policy in sent if policy["Type"] == "OutBoundNAT"] == expected


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        ("", "FLANNEL_SUBNET are missing"),
        (SUBNET_ENV.replace("FLANNEL_SUBNET", "OTHER"), "FLANNEL_SUBNET is missing"),
        (SUBNET_ENV.replace("1450", "large"), "FLANNEL_MTU: 'large'"),
        (SUBNET_ENV.replace("10.244.0.0/16", "fd00::/48"), "fd00::/48 is not IPv4"),
        (SUBNET_ENV + "stray words", "line 5"),
    ],
)
def test_without_a_usable_subnet_env(on_hns, sim, config, tmp_path, content, reason):
    on_hns("ADD", config).ok()
    path = tmp_path / "subnet.env"
    path.unlink() if content is None else path.write_text(content)
    message = on_hns("ADD", config, "pod2").error(11)
    assert str(path) in message
    assert reason in message
    assert str(path) in on_hns("STATUS", config).error(50)
    for pod in ("pod1", "pod2"):
        on_hns("DEL", config, pod).ok()
    assert left_behind(sim, tmp_path) == []


def test_subnet_env_is_written_as_upstream_does_and_read_as_people_do():
    lease = subnet_env.parse(SUBNET_ENV)
    assert lease.render().decode() == SUBNET_ENV
    edited = "# note\r\n\r\n" + SUBNET_ENV.replace("=", ' = "').replace("\n", '" # why\r\n')
    assert subnet_env.parse(edited.replace("FLANNEL_MTU", "export flannel_mtu")) == lease


@pytest.mark.parametrize("content", [None, b"", b"{}", b'{"name": "net", "ty'])
def test_del_releases_everything_without_its_record(on_hns, sim, config, tmp_path, content):
    on_hns("ADD", config).ok()
    record = tmp_path / "saved/pod1"
    record.unlink() if content is None else record.write_bytes(content)
    for _ in range(2):
        on_hns("DEL", config).ok()
        assert left_behind(sim, tmp_path) == []


def test_a_container_on_two_networks_loses_only_the_one_named(on_hns, sim, config, tmp_path):
    sim.add_network("second", "Overlay")
    on_hns("ADD", config).ok()
    on_hns("ADD", config | {"name": "second"}).ok()
    on_hns("DEL", config).ok()
    assert [endpoint["Name"] for endpoint in sim.all("Endpoint")] == ["pod1_second"]
    assert (tmp_path / "saved/pod1").exists()


def test_a_failed_add_leaves_the_record_as_it_was(on_hns, sim, config, tmp_path):
    broken = config | {"delegate": {"type": "win-overlay", "endpointMacPrefix": "x"}}
    on_hns("ADD", broken).error(7)
    assert left_behind(sim, tmp_path) == []
    on_hns("ADD", config).ok()
    before = (tmp_path / "saved/pod1").read_bytes()
    on_hns("ADD", broken).error(7)
    assert (tmp_path / "saved/pod1").read_bytes() == before


@pytest.mark.parametrize("key", ["name", "ipam"])
def test_the_delegate_may_not_set(on_hns, config, key):
    assert f"delegate.{key}" in on_hns("ADD", config | {"delegate": {key: "x"}}).error(7)


def test_check_gc_and_status_reach_the_delegate(on_hns, sim, config, tmp_path):
    results = {pod: on_hns("ADD", config, pod).ok() for pod in ("live", "dead")}
    (tmp_path / "saved/foreign").write_text('{"name": "other", "type": "bridge"}')
    on_hns("GC", config | keeping("live")).ok()
    assert sorted(path.name for path in tmp_path.glob("saved/*")) == ["foreign", "live"]
    on_hns("CHECK", config | {"prevResult": results["live"]}, "live").ok()
    on_hns("CHECK", config | {"prevResult": results["dead"]}, "dead").error(100)
    sim.objects["Network"].clear()
    assert "no network" in on_hns("STATUS", config).error(50)


def test_any_other_delegate_is_executed_for_every_verb(on_hns, config, recorded, tmp_path):
    config["delegate"] = {"type": "recorder", "answer": {"ip4": {"ip": "10.244.1.9/24"}}}
    answer = on_hns("ADD", config, CNI_PATH=f"/nowhere:{tmp_path}")
    assert (answer.address(), answer.stderr) == ("10.244.1.9", b"a remark\n")
    later = config | keeping("pod1") | {"prevResult": answer.ok()}
    for command in ("CHECK", "STATUS", "GC", "DEL"):
        on_hns(command, later, CNI_PATH=str(tmp_path)).ok()
    calls = dict(recorded())
    assert list(calls) == ["ADD", "CHECK", "STATUS", "GC", "DEL"]
    assert calls["DEL"] == calls["ADD"]
    assert calls["CHECK"]["prevResult"] == answer.ok()
    assert calls["GC"].items() >= keeping("pod1").items()


def test_an_executed_delegate_gets_its_del_without_a_record(on_hns, config, recorded, tmp_path):
    config["delegate"] = {"type": "recorder"}
    assert b"no plugin 'recorder'" in on_hns("DEL", config).stderr
    on_hns("DEL", config, CNI_PATH=str(tmp_path)).ok()
    assert [command for command, _ in recorded()] == ["DEL"]


@pytest.mark.parametrize("role", ["delegate", "ipam"])
def test_an_executed_plugins_failure_is_relayed_and_undone(
    on_hns, sim, config, recorded, tmp_path, role
):
    config["delegate"]["answer"] = {"code": 123, "msg": "no luck", "details": "at all"}
    config[role]["Type"] = "recorder"
    message = on_hns("ADD", config, CNI_PATH=str(tmp_path)).error(123)
    assert message == "recorder: no luck at all"
    assert [command for command, _ in recorded()] == ["ADD", "DEL"]
    assert left_behind(sim, tmp_path) == []


def test_a_subnet_env_from_before_a_reboot_gives_no_address(on_hns, sim, tmp_path):
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    here = {"dataDir": str(tmp_path / "state")}
    config = {"cniVersion": "1.1.0", "name": "net", "type": "flannel", "ipam": here, **here}
    config["subnetFile"] = str(tmp_path / "subnet.env")
    assert "no network named 'net'" in on_hns("STATUS", config).error(50)
    sim.add_network("net", "L2Bridge", "10.244.7.0/24")
    for command, code in (("ADD", 11), ("STATUS", 50)):
        assert "has 10.244.1.0/24, and the HNS network 10.244.7.0/24" in on_hns(
            command, config
        ).error(code)
    assert (sim.writes(), (tmp_path / "state/net").exists()) == ([], False)


@pytest.mark.parametrize(
    ("status", "said"),
    [('{"error": "no podCIDR"}', "flanneld last reported: no podCIDR"), ("{", "see its log")],
)
def test_a_missing_subnet_env_comes_with_the_daemons_last_error(on_hns, tmp_path, status, said):
    (tmp_path / "subnet.status.json").write_text(status)
    config = {"name": "net", "type": "flannel", "subnetFile": str(tmp_path / "subnet.env")}
    assert said in on_hns("ADD", config).error(11)
