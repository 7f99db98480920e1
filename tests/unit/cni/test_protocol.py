import codecs
import json

import pytest

import cni
from cni import result
from cni.config import Field
from cni.ipam.host_local import HostLocal
from tests.support.calls import environment, in_process, reservations

VERSIONS = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]


@pytest.fixture
def config(tmp_path):
    routes = [{"dst": "10.244.0.0/16", "priority": 5}]
    ipam = {"subnet": "10.244.1.0/24", "routes": routes, "dataDir": str(tmp_path)}
    return {"cniVersion": "1.1.0", "name": "cbr0", "ipam": ipam}


def add(config, **env):
    return in_process("host-local", environment("ADD") | env, config)


def test_version_lists_every_spec_version():
    answer = in_process("host-local", {"CNI_COMMAND": "VERSION"}, b"")
    assert answer.ok() == {"cniVersion": "1.1.0", "supportedVersions": VERSIONS}


def test_with_no_command_there_is_only_a_banner():
    reply = cni.run("flannel", {}, b"")
    assert (reply.exit_code, reply.stdout) == (0, b"")
    assert b"CNI flannel plugin" in reply.stderr


@pytest.mark.parametrize("version", [None, *VERSIONS])
def test_each_version_gets_its_own_format(config, version):
    ip, route = {"address": "10.244.1.2/24", "gateway": "10.244.1.1"}, {"dst": "10.244.0.0/16"}
    legacy = {"ip4": {"ip": ip["address"], "gateway": ip["gateway"], "routes": [route]}, "dns": {}}
    versioned = {"ips": [ip | {"version": "4"}], "routes": [route], "dns": {}}
    expected = {
        **dict.fromkeys([None, "0.1.0", "0.2.0"], legacy),
        **dict.fromkeys(["0.3.0", "0.3.1", "0.4.0"], versioned),
        "1.0.0": {"ips": [ip], "routes": [route]},
        "1.1.0": {"ips": [ip], "routes": [route | {"priority": 5}]},
    }[version]
    assert (
        add(config | {"cniVersion": version}).ok() == {"cniVersion": version or "0.1.0"} | expected
    )


def test_a_result_keeps_every_field_of_the_spec():
    interface = {"name": "a", "mac": "m", "mtu": 9, "sandbox": "s", "socketPath": "p", "pciID": "i"}
    document = {
        "cniVersion": "1.1.0",
        "interfaces": [interface],
        "ips": [{"address": "fd00::2/64", "gateway": "fd00::1", "interface": 0}],
        "routes": [{"dst": "::/0", "gw": "fd00::1", "mtu": 1, "advmss": 2, "table": 3, "scope": 0}],
        "dns": {"nameservers": ["fd00::a"], "domain": "d", "search": ["s"], "options": ["o"]},
    }
    assert result.parse(Field(document)).to_json("1.1.0") == document


@pytest.mark.parametrize(
    ("env", "change", "code", "named"),
    [
        ({}, {"cniVersion": "9.9.9"}, 1, "0.1.0, 0.2.0"),
        ({"CNI_COMMAND": "CHECK"}, {"cniVersion": "0.3.1"}, 1, "CHECK needs cniVersion 0.4.0"),
        ({"CNI_COMMAND": "GC"}, {"cniVersion": "1.0.0"}, 1, "GC needs cniVersion 1.1.0"),
        ({"CNI_COMMAND": "FOO"}, {}, 4, "CNI_COMMAND 'FOO'"),
        ({"CNI_CONTAINERID": "", "CNI_NETNS": ""}, {}, 4, "CNI_CONTAINERID and CNI_NETNS"),
        ({"CNI_CONTAINERID": "../etc"}, {}, 4, "CNI_CONTAINERID"),
        ({"CNI_CONTAINERID": "pod\n"}, {}, 4, "CNI_CONTAINERID"),
        ({"CNI_IFNAME": "x" * 16}, {}, 4, "CNI_IFNAME"),
        ({"CNI_IFNAME": "eth%d"}, {}, 4, "CNI_IFNAME"),
        ({"CNI_ARGS": "FOO=1"}, {}, 4, "unknown keys FOO"),
        ({"CNI_ARGS": "IgnoreUnknown"}, {}, 4, "not KEY=value"),
        ({}, {"name": None}, 7, "name is missing"),
        ({}, {"name": "a/b"}, 7, "name: 'a/b'"),
        ({}, {"ipam": []}, 7, "ipam: [] is not an object"),
    ],
)
def test_a_bad_call_gets_the_specs_code_and_changes_nothing(
    config, tmp_path, env, change, code, named
):
    assert named in add(config | change, **env).error(code)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stdin", [b"", b"{", b"[]", b'{"a":1,}', b"\xff\xff", b"[" * 100_000])
def test_undecodable_input_is_code_6(stdin):
    assert "the network config" in add(stdin).error(6)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("  ", "\u00a0").encode(),
        lambda text: text.replace("ipam", "IPAM").replace("subnet", "Subnet").encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(config, save):
    assert add(save(json.dumps(config, indent=2))).address() == "10.244.1.2"


def test_a_bug_is_json_on_stdout_and_a_traceback_on_stderr(config, monkeypatch):
    monkeypatch.setattr(HostLocal, "add", lambda *_: 1 / 0)
    answer = add(config)
    assert "ZeroDivisionError" in answer.error(999)
    assert b"Traceback" in answer.stderr
    assert b"Traceback" not in answer.stdout


def test_an_unusable_directory_is_code_5(config, tmp_path):
    (tmp_path / "cbr0").write_text("a file")
    assert "cbr0" in add(config).error(5)


def test_ipam_does_not_echo_its_callers_previous_result(config, tmp_path):
    previous = {"ips": [{"address": "192.0.2.9/24"}]}
    assert len(add(config | {"prevResult": previous}).ok()["ips"]) == 1
    assert reservations(tmp_path / "cbr0") == {"10.244.1.2": "pod1"}
