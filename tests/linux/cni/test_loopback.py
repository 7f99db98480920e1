"""The loopback plugin as containerd calls it, and where `install` places it."""

from pathlib import Path

import pytest

from tests.support.systemd import UnbootedHost
from tests.support.tools import GO_PLUGINS

CONFIG = {"cniVersion": "0.3.1", "name": "cni-loopback", "type": "loopback"}


@pytest.fixture
def node(make_host):
    return make_host("n1", 11, UnbootedHost)


def test_it_is_served_and_answers_as_gos_does(node):
    node.pyflannel("install", "--plugins-only")
    server, pod = node.serve(), node.pod("pod1")

    def call(command, config=CONFIG, directory=Path(node.bin), **env):
        return node.plugin(command, config, pod, directory, CNI_IFNAME="lo", **env)

    result = call("ADD").ok()
    assert "UP" in pod.links()["lo"]["flags"]
    gos = call("ADD", directory=GO_PLUGINS).ok()
    for ip in gos["ips"]:  # CNI 0.3.1 requires this key, and Go's plugin may leave it out.
        ip.setdefault("version", "6" if ":" in ip["address"] else "4")
    assert result == gos
    checked = CONFIG | {"cniVersion": "1.0.0", "prevResult": result}
    call("CHECK", checked).ok()
    call("DEL").ok()
    assert "UP" not in pod.links()["lo"]["flags"]
    assert b"lo is down" in call("CHECK", checked).stdout
    assert "left a call" not in server.log()
    for gone in ("", "/run/netns/gone"):
        call("DEL", CNI_NETNS=gone).ok()
    node.pyflannel("uninstall")
    assert node.run(f"test -e {node.bin}/loopback", check=False).returncode


def test_the_nodes_own_is_left_alone(node):
    node.put(path := f"{node.bin}/loopback", "theirs")
    for command in (["install", "--plugins-only"], ["uninstall"]):
        node.pyflannel(*command)
        assert node.text(f"cat {path}") == "theirs"
