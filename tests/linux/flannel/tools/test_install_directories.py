"""install and doctor in the runtime's own directories, which can move."""

import json

import pytest

from tests.support.systemd import UnbootedHost

CONTAINERD = """version = 3
[plugins.'io.containerd.cri.v1.runtime'.cni]
bin_dirs = ['/opt/first', '/opt/second']
conf_dir = '/etc/other.d'
"""
RKE2 = "/var/lib/rancher/rke2"
CONFLIST = "/etc/cni/net.d/05-pyflannel.conflist"


@pytest.fixture
def node(make_host):
    return make_host("n1", 11, UnbootedHost)


def exists(node, path):
    return node.run(["test", "-e", path], check=False).returncode == 0


@pytest.mark.parametrize("was_installed", [False, True])
def test_containerds_directories_are_used(node, was_installed):
    if was_installed:
        node.pyflannel("install", "--no-discovery", "--no-service")
    node.put("/etc/containerd/config.toml", CONTAINERD)
    node.put("/opt/second/portmap", "")
    said = node.pyflannel("install", "--no-discovery", "--no-service").stderr
    assert b"no pod can start" not in said
    assert exists(node, "/etc/other.d/10-flannel.conflist")
    assert exists(node, "/opt/cni") == was_installed
    node.put("/opt/first/sdnbridge", "overwritten")
    report = json.loads(node.pyflannel("doctor", "--json", check=False).stdout)
    found = {each["code"]: each for each in report["findings"]}
    assert "portmap" not in found["plugin-missing"]["cause"]
    assert "overwritten our sdnbridge in /opt/first" in found["launcher"]["cause"]
    node.pyflannel("uninstall")
    assert node.text("ls -A /opt/first").split() == ["sdnbridge"]
    assert not any(exists(node, path) for path in ("/opt/cni", "/etc/other.d"))


def test_a_config_that_cannot_be_read_is_named(node):
    node.put("/etc/containerd/config.toml", "version = ")
    assert b"not valid TOML" in node.pyflannel("install", "--no-discovery", check=False).stderr
    assert not exists(node, "/opt/cni")
    report = json.loads(node.pyflannel("doctor", "--json", check=False).stdout)
    verdicts = {each["code"]: each["verdict"] for each in report["findings"]}
    assert verdicts["runtime-config"] == "not checked"


@pytest.mark.parametrize("is_from_first_release", [False, True])
def test_the_record_outlives_an_upgrade_of_rke2(node, is_from_first_release):
    def start_rke2(version):
        node.run(f"rm -rf {RKE2}/data {RKE2}/bin")
        node.put(f"{RKE2}/data/{version}/bin/flannel", version)
        node.run(f"ln -s {RKE2}/data/{version}/bin {RKE2}/bin")

    where = f"--bin-dir={RKE2}/bin"
    install = ("install", "--preset=rke2", "--no-discovery", where)
    start_rke2("v1")
    node.put("/etc/cni/net.d/0-containerd-nat.conf", "{}")
    node.pyflannel(*install)
    if is_from_first_release:
        node.run(["sh", "-ec", f"mv {RKE2}/.pyflannel/* {RKE2}/bin/.pyflannel; rm {CONFLIST}"])
        node.run(f"rmdir {RKE2}/.pyflannel")
        node.pyflannel(*install)
    start_rke2("v2")
    assert exists(node, CONFLIST)
    node.pyflannel("uninstall", where)
    assert node.text("ls /etc/cni/net.d").split() == ["0-containerd-nat.conf"]
    assert node.text(f"ls -A {RKE2}/bin/").split() == ["flannel"]
    assert node.text(f"cat {RKE2}/bin/flannel") == "v2"
