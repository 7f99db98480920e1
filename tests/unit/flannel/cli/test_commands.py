"""pyflannel wait, kube-proxy-config, selftest and config, and flanneld's log file."""

import io
import json
import logging
import re
from unittest.mock import Mock

import pytest
import yaml

from flannel.cli import pyflannel
from flannel.daemon import logs
from flannel.tools.selftest.plugins import win_overlay
from hns.testing.host import METADATA, Route
from tests.simulator import model
from tests.support.calls import SUBNET_ENV, reservations
from tests.support.hosts import run
from tests.support.tools import ROOT, program
from tests.support.windows_node import BRIDGE

KEYS = {"networkName": "flannel.4096", "sourceVip": "10.244.1.2"}
KIND = "kind: KubeProxyConfiguration"


@pytest.fixture
def command(client, tmp_path, capsys):
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    paths = {
        "wait": [f"--subnet-file={tmp_path}/subnet.env", "--timeout=0.01"],
        "kube-proxy-config": [f"--subnet-file={tmp_path}/subnet.env", f"--ipam-dir={tmp_path}"],
    }

    def call(name, *flags):
        code = pyflannel.main([name, *paths.get(name, []), *flags], client=client)
        return code, *capsys.readouterr()

    return call


def test_wait_trusts_hns_and_not_the_file_that_survived_a_reboot(command, start, sim, tmp_path):
    (tmp_path / "subnet.status.json").write_text('{"error": "no podCIDR"}')
    sim.add_network("old", "Overlay", "10.244.9.0/24")
    code, _, said = command("wait")
    assert code == 1
    assert "no network for 10.244.1.0/24; flanneld last reported: no podCIDR" in said
    start().reconcile()
    assert command("wait")[:2] == (0, "ready: 10.244.1.0/24 on flannel.4096\n")
    assert "no network other for" in command("wait", "--network-name=other")[2]


def test_wait_blocks_until_the_bridge_has_its_gateway(command, start, sim):
    sim.add_network("cbr0", "L2Bridge")
    sim.before("HcnEnumerateNetworks", lambda: start(BRIDGE).reconcile(), skip=1)
    code, _, said = command("wait", "--timeout=30")
    assert (code, said) == (0, "waiting: the gateway cbr0_ep is not attached to the host\n")


def test_on_linux_wait_does_not_trust_an_old_subnet_env(tmp_path, capsys):
    arguments = ["wait", f"--subnet-file={tmp_path}/env", "--timeout=0.01s"]
    assert pyflannel.main(arguments) == 1
    (tmp_path / "env").write_text(SUBNET_ENV)
    assert pyflannel.main(arguments) == 1
    assert "no flanneld is running" in capsys.readouterr().err
    assert pyflannel.main(["kube-proxy-config"]) == pyflannel.main(["selftest"]) == 1
    assert capsys.readouterr().err.count("is for Windows nodes") == 2


def test_kube_proxy_config_reserves_the_vip_if_the_daemon_has_not(command, sim, tmp_path):
    assert "Run `pyflannel wait` first" in command("kube-proxy-config")[2]
    sim.add_network("flannel.4096", "Overlay")
    assert yaml.safe_load(command("kube-proxy-config")[1]) == {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "kernelspace",
        "winkernel": KEYS,
    }
    assert reservations(tmp_path / "flannel.4096") == {"10.244.1.2": "kube-proxy"}


def test_a_bridge_needs_no_source_vip(command, start):
    start(BRIDGE).reconcile()
    assert yaml.safe_load(command("kube-proxy-config")[1])["winkernel"] == {"networkName": "cbr0"}


@pytest.mark.parametrize(
    "content",
    [
        f"# ours\n{KIND}\nmode: ''  # why\n",
        f"{KIND}\nwinkernel:\n# ours\nmode: ''",
        f"{KIND}\r\nwinkernel:\r\n  # ours\r\n  enableDSR: true\r\n  sourceVip: ''  # why\r\n",
        f"---\n{KIND}  # é ours\nwinkernel: {{}}\n",
        f"{KIND}\nwinkernel:\n  networkName:\n  sourceVip: 10.0.0.9\n",
        '{"kind": "KubeProxyConfiguration", "winkernel": {"enableDSR": true}}',
        '{\n\t"kind": "KubeProxyConfiguration"\n}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_update_changes_only_the_two_keys(command, start, tmp_path, content, encoding):
    start().reconcile()
    path, load = tmp_path / "proxy.yaml", json.loads if content[0] == "{" else yaml.safe_load
    path.write_bytes(content.encode(encoding))
    assert command("kube-proxy-config", f"--update={path}")[0] == 0
    before, after = load(content), path.read_bytes().decode()
    assert load(after) == before | {"winkernel": (before.get("winkernel") or {}) | KEYS}
    assert after.count("#") == content.count("#")
    assert "up to date" in command("kube-proxy-config", f"--update={path}")[1]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("kind: Pod", "'Pod' must be KubeProxyConfiguration"),
        (f"{KIND}\nwinkernel: [1]", "winkernel: [1] is not an object"),
        (f"{KIND}\n  x: y", "not valid YAML at line 2"),
        (f"{KIND}\nother: &a {{b: c}}\nwinkernel: *a", "without anchors"),
    ],
)
def test_a_file_that_cannot_be_updated_is_left_alone(command, start, tmp_path, content, named):
    start().reconcile()
    (path := tmp_path / "proxy.yaml").write_text(content)
    code, _, said = command("kube-proxy-config", f"--update={path}")
    assert (code, path.read_text()) == (1, content)
    assert named in said


def verdicts(output):
    return {each["check"]: each["verdict"] for each in json.loads(output)["checks"]}


def test_the_simulator_passes_the_selftest_and_is_left_as_it_was(
    command, sim, tmp_path, monkeypatch
):
    monkeypatch.setenv("CONTAINER_SANDBOX_MOUNT_POINT", str(tmp_path))
    sim.host.routes.append(Route(2, METADATA, "0.0.0.0"))
    before = sorted(sim.host.routes), dict(sim.host.adapters)
    code, output, _ = command("selftest", "--yes", "--json")
    assert (code, set(verdicts(output).values())) == (0, {"held"}), output
    assert not any(sim.objects.values())
    assert (sorted(sim.host.routes), sim.host.adapters) == before


@pytest.mark.parametrize(("typed", "is_terminal"), [("y\n", True), ("\n", True), ("y\n", False)])
def test_selftest_asks_before_touching_the_link(command, sim, monkeypatch, typed, is_terminal):
    monkeypatch.setattr("sys.stdin", stdin := io.StringIO(typed))
    monkeypatch.setattr(stdin, "isatty", lambda: is_terminal)
    made = []
    sim.before("HcnDeleteNetwork", lambda: made.append(sim.all("Network")[0]["Type"]), times=9)
    code, output, said = command("selftest")
    assert (code, "cut the host off" in said) == (0, True)
    agreed = typed == "y\n" and is_terminal
    assert made == ["NAT", *["Overlay", "Overlay", "L2Bridge", "L2Bridge"] * agreed]
    assert ("not checked  Overlay/policy_batch" in output) != agreed


def test_selftest_names_an_assumption_that_fails(command, sim):
    sim.shorten_batch = lambda policies: policies[:1]
    sim.add_network("flannel.4096", "Overlay")
    sim.follow()
    code, output, _ = command("selftest", "--yes", "--json")
    found = verdicts(output)
    assert (code, [name for name in found if found[name] == "failed"]) == (
        1,
        ["Overlay/policy_batch"],
    )
    assert found["L2Bridge/host_gateway"] == "not checked"
    assert [network["Name"] for network in sim.all("Network")] == ["flannel.4096"]


def test_selftest_cleans_up_when_interrupted_and_says_when_it_cannot(command, sim, monkeypatch):
    def interrupt(scratch):
        scratch.client.create_endpoint(scratch.new_endpoint())
        raise KeyboardInterrupt

    monkeypatch.setattr("flannel.tools.selftest.checks.BY_NETWORK_TYPE", {"NAT": [interrupt]})
    assert command("selftest")[0] == 130
    assert not any(sim.objects.values())
    sim.fail("HcnDeleteNetwork", model.RPC_UNAVAILABLE)
    assert "failed       NAT/clean_up" in command("selftest")[1]
    assert "which this needs" in command("selftest")[2]


def test_selftest_times_the_plugins_and_removes_their_state(command, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    checks = json.loads(command("selftest", "--yes", "--json")[1])["checks"]
    assert {
        each["check"]: list(each["milliseconds"]) for each in checks if each["milliseconds"]
    } == {
        "Overlay/win_overlay": ["ADD", "DEL"],
        "L2Bridge/win_bridge": ["ADD", "DEL"],
    }
    times = re.findall(
        r"/(\w+): .*\n +ADD [\d.]+ ms, DEL [\d.]+ ms", command("selftest", "--yes")[1]
    )
    assert (times, list(scratch.iterdir())) == (["win_overlay", "win_bridge"], [])


def test_selftest_cleans_up_after_a_plugin_that_fails(command, sim, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr("flannel.tools.selftest.checks.BY_NETWORK_TYPE", {"Overlay": [win_overlay]})
    sim.queries_until_up = 0
    sim.fail("HcnDeleteEndpoint")
    code, output, _ = command("selftest", "--yes")
    assert (code, "DEL failed" in output, " ms" in output) == (1, True, False)
    assert (any(sim.objects.values()), list(scratch.iterdir())) == (False, [])


def test_the_workflow_passes_actionlint():
    workflow = ROOT / ".github/workflows/selftest.yml"
    assert run([program("actionlint"), workflow]).stdout == b""
    assert "pyflannel selftest --yes" in workflow.read_text()


def test_selftest_does_not_call_a_host_clean_that_has_lost_a_route(
    command, sim, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    sim.host.routes.append(Route(2, METADATA, "0.0.0.0"))
    sim.fail("CreateIpForwardEntry2", 87, times=99)
    assert verdicts(command("selftest", "--yes", "--json")[1])["Overlay/clean_up"] == "failed"
    assert any(METADATA in path.read_text() for path in tmp_path.glob("*.routes.json"))
    sim.host.routes.clear()
    assert (
        verdicts(command("selftest", "--yes", "--json")[1])["Overlay/host_route"] == "not checked"
    )


def test_two_networks_with_the_lease_need_a_name(command, sim):
    for name in ("flannel.4096", "flannel.4097"):
        sim.add_network(name, "Overlay")
    assert "pass --network-name" in command("kube-proxy-config")[2]


def test_a_log_that_cannot_be_rotated_goes_on_growing(tmp_path, monkeypatch):
    handler = logs.RotatingFile(tmp_path / "log", maxBytes=5, backupCount=2)
    (tmp_path / "log.1").write_text("old")
    with monkeypatch.context() as held_open:
        held_open.setattr("os.replace", Mock(side_effect=PermissionError))
        for text in ("one", "two", "three"):
            handler.emit(logging.makeLogRecord({"msg": text}))
    handler.emit(logging.makeLogRecord({"msg": "four"}))
    handler.close()
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"log": "four\n", "log.1": "one\ntwo\nthree\n", "log.2": "old"}


def test_config_check_names_the_file_that_wins(command, tmp_path):
    assert "has no file" in command("config", "check", str(tmp_path))[1]
    (tmp_path / "10-flannel.conf").write_text('{"name": "cbr0", "type": "flannel"}')
    for content, named in [
        ('{"plugins": [{"type": "nat"}]}', "wins, being first by name.*shadows 10-flannel.conf"),
        ("{", "is not valid JSON"),
    ]:
        (shadow := tmp_path / "0-containerd-nat.json").write_text(content)
        code, said, _ = command("config", "check", str(tmp_path))
        assert code == 1
        assert re.search(f"0-containerd-nat.json {named}", said)
    shadow.rename(tmp_path / "0-containerd-nat.json.off")
    code, said, _ = command("config", "check", str(tmp_path))
    assert code == 0
    assert f"the runtime uses {tmp_path}/10-flannel.conf\n" in said


@pytest.mark.parametrize("words", [("status", "--cluster"), ("explain", "x/a", "x/b:80")])
def test_a_command_asks_only_the_cluster_that_kubeconfig_names(
    command, monkeypatch, tmp_path, words
):
    (other := tmp_path / "other.conf").touch()
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/misspelt.conf")
    assert "misspelt.conf" in command(*words)[2]
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/misspelt.conf:{other}")
    assert "choose one with --kubeconfig" in command(*words)[2]
