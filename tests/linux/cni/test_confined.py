"""Plugins and tools that have only a part of the node: of its files, or of root's privileges."""

import pytest

from tests.support import calls
from tests.support.tools import OUR_BIN

PLUGIN = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": {}}


def make_read_only(node, directory):
    node.run(["mkdir", "-p", directory])
    node.run(["mount", "--bind", directory, directory])
    node.run(["mount", "-o", "remount,bind,ro", directory])


@pytest.mark.parametrize("delegate", [{}, {"promiscMode": True}], ids=["ours", "gos"])
def test_subnet_env_may_be_in_a_read_only_directory(node, delegate):
    node.write_subnet_env()
    make_read_only(node, "/run/flannel")
    config = PLUGIN | {"delegate": delegate}
    pod = node.attach("pod", config)
    assert node.pings(pod.address)
    node.plugin("DEL", config, pod).ok()
    assert node.reservations() == {}


def test_the_default_directory_may_be_read_only_if_the_config_has_its_own(node):
    node.write_subnet_env()
    make_read_only(node, "/var/lib/cni")
    config = PLUGIN | {"dataDir": "/run/saved", "ipam": {"dataDir": "/run/stores"}}
    assert node.pings(node.attach("pod", config).address)


def test_host_local_needs_no_privilege_beside_a_pod(node):
    node.write_subnet_env()
    node.attach("pod", PLUGIN)
    config = {"cniVersion": "1.0.0", "name": "plain", "ipam": {"subnet": "10.9.0.0/24"}}
    command = ["setpriv", "--bounding-set=-net_admin,-sys_admin", OUR_BIN / "host-local"]
    node.run(command, env=calls.environment("ADD"), input=calls.encode(config))
    assert node.reservations("plain") == {"10.9.0.2": "pod1"}


@pytest.mark.parametrize("note", ["as written", "missing", "of an earlier boot"])
def test_release_frees_nothing_from_a_container_that_has_only_the_store(node, note):
    node.write_subnet_env()
    container = node.attach("container", PLUGIN)
    node.attach("live", PLUGIN)
    path = node.directory / "lib/cni/networks/cbr0/netns"
    if note == "missing":
        path.unlink()
    elif note == "of an earlier boot":
        path.write_text("earlier 4026531840")
    release = f"mount -t tmpfs none /run; {OUR_BIN}/pyflannel ipam release --min-age=0"
    assert container.text(["unshare", "-m", "sh", "-ec", release]) == "released 0\n"
    assert len(node.reservations()) == 2
