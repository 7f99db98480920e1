"""The resident server must be as safe as a launcher on its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from cni import files
from cni.ipam import store
from cni.ipam.locking import Layer
from cni.resident import launcher
from flannel.build import build_id
from tests.support import calls
from tests.support.hosts import end
from tests.support.locks import is_awaited
from tests.support.tools import GO_PLUGINS, OUR_BIN, PATH, eventually

STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}
HOST_LOCAL = STOCK | {"type": "host-local", "ipam": {"subnet": "10.244.1.0/24"}}


@pytest.fixture
def server(node, launchers):
    node.write_subnet_env()
    node.bin = launchers
    return node.serve()


def begin(node, command, pod, directory=None):
    """A call that is still running."""
    env = calls.environment(command, pod.name, pod.netns, PATH=PATH)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    call = subprocess.Popen([*node.prefix, (directory or node.bin) / "flannel"], env=env, **pipes)
    node.cleanup.enter_context(call)
    node.cleanup.callback(call.kill)
    with call.stdin:
        call.stdin.write(calls.encode(STOCK))
    return call


def store_lock(node):
    (directory := node.directory / "lib/cni/networks/cbr0").mkdir(parents=True, exist_ok=True)
    return directory / "lock"


def connected(node):
    caller = socket.socket(socket.AF_UNIX)
    node.cleanup.enter_context(caller)
    caller.settimeout(20)
    with ExitStack() as stack:  # By a path that is short enough for a socket.
        stack.callback(os.close, run := os.open(node.subnet_file.parent, os.O_RDONLY))
        caller.connect(f"/proc/self/fd/{run}/subnet.sock")
    return caller


def test_it_answers_every_verb_but_gc(node, server):
    config, pod = STOCK | {"cniVersion": "1.1.0"}, node.pod("pod1")
    result = node.plugin("ADD", config, pod).ok()
    for command in ("CHECK", "STATUS", "GC", "DEL"):
        node.plugin(command, config | {"prevResult": result} | calls.keeping("pod1"), pod).ok()
    server.says("DEL pod1 served")
    assert [line.split()[4] for line in server.log().splitlines()[1:]] == [
        "ADD",
        "CHECK",
        "STATUS",
        "DEL",
    ]
    assert node.leftovers() == []


def test_flanneld_serves_too_and_a_second_server_is_refused(node, launchers):
    node.bin, nodes = launchers, node.directory / "nodes.yaml"
    nodes.write_text(f"nodes: [{{name: n1, podCIDR: 10.244.1.0/24, publicIP: {node.address}}}]")
    daemon = node.flanneld(f"--nodes-file={nodes}", "--serve-cni").ready()
    second = node.run([OUR_BIN / "pyflannel", "serve"], check=False)
    assert (second.returncode, b"another server has it" in second.stderr) == (1, True)
    node.attach("pod1", STOCK)
    assert daemon.says("flannel ADD pod1 served").stop() == 0
    assert not node.subnet_file.with_suffix(".sock").exists()


def test_the_pods_namespace_goes_as_a_descriptor(node, server):
    script = "mount -t tmpfs tmpfs /mnt; touch /mnt/pod; unshare --net=/mnt/pod true"
    script += f"; {node.bin}/flannel; nsenter --net=/mnt/pod ip -brief addr"
    env = calls.environment("ADD", netns="/mnt/pod")
    done = node.run(["unshare", "-m", "sh", "-ec", script], env=env, input=calls.encode(STOCK))
    assert b"10.244.1.2/24" in done.stdout.split(b"\n", 1)[1]
    server.says("ADD pod1 served")


def test_an_add_whose_launcher_was_killed_before_its_turn_is_not_begun(node, server):
    pod, stores = node.pod("pod1"), store_lock(node).parents[1]
    with store.attachment_lock(str(stores), "cbr0", "pod1", layer=Layer.DELEGATOR):
        add = begin(node, "ADD", pod)
        eventually(lambda: is_awaited(stores / store.ATTACHMENT_LOCKS))
        end(add)
    server.says("the launcher has gone")
    assert node.leftovers() == []


@pytest.mark.parametrize("del_is_served", [True, False])
def test_the_del_after_a_killed_launcher_waits_for_its_add(node, server, del_is_served):
    pod, lock = node.pod("pod1"), store_lock(node)
    with files.locked(str(lock)):
        add = begin(node, "ADD", pod)
        eventually(lambda: is_awaited(lock))
        end(add)
        delete = begin(node, "DEL", pod, None if del_is_served else OUR_BIN)
        eventually(lambda: is_awaited(lock.parents[1] / store.ATTACHMENT_LOCKS))
    assert delete.wait(20) == 0
    server.says("ADD pod1 served")
    assert node.leftovers() == []


def test_a_reply_that_is_lost_is_code_11_and_nothing_runs_twice(node, server):
    pod, lock = node.pod("pod1"), store_lock(node)
    with files.locked(str(lock)):
        add = begin(node, "ADD", pod)
        eventually(lambda: is_awaited(lock))
        end(server.process)
        error = json.loads(add.stdout.read())
    assert (add.wait(), error["code"], error["cniVersion"]) == (1, 11, "1.0.0")
    assert node.reservations() == {}
    node.plugin("DEL", STOCK, pod).ok()  # By the launcher, past the socket that was left.
    assert node.leftovers() == []
    node.serve()


def test_a_server_that_is_stopped_finishes_its_calls(node, server):
    pod, lock = node.pod("pod1"), store_lock(node)
    with files.locked(str(lock)):
        add = begin(node, "ADD", pod)
        eventually(lambda: is_awaited(lock))
        server.process.terminate()
        eventually(lambda: not node.subnet_file.with_suffix(".sock").exists())
    assert (add.wait(20), server.exit_code()) == (0, 0)


def test_a_frozen_server_is_given_up_on_and_does_nothing_later(node, server):
    server.process.send_signal(signal.SIGSTOP)
    pod = node.attach("pod1", STOCK)
    node.plugin("DEL", STOCK, pod, OUR_BIN).ok()
    server.process.send_signal(signal.SIGCONT)
    server.says("left a call")
    assert node.leftovers() == []


def test_a_stalled_client_and_a_slow_del_hold_up_no_other_call(node, server):
    slow, stores = node.attach("slow", STOCK), store_lock(node).parents[1]
    stalled = connected(node)
    stalled.sendall(b"\0" + launcher.pack(b"half a frame")[:8])
    with store.attachment_lock(str(stores), "cbr0", "slow"):
        delete = begin(node, "DEL", slow)
        eventually(lambda: is_awaited(stores / store.ATTACHMENT_LOCKS))
        node.attach("quick", STOCK)
        assert "left a call" not in server.says("ADD quick served").log()
    assert delete.wait(20) == 0


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        ((launcher.LARGEST_FRAME + 1).to_bytes(4), "outside the limits"),
        (bytes([0, 0, 0, 5, 0, 0, 0, 9, 1]), "runs past the end"),
        (launcher.pack(build_id().encode(), b"flannel"), "malformed"),
        (launcher.pack(build_id().encode(), b"bridge", b"{}"), "there is no plugin 'bridge'"),
    ],
)
def test_a_bad_frame_is_declined(node, server, frame, reason):
    (caller := connected(node)).sendall(b"\0" + frame)
    assert launcher.receive(caller) == [launcher.DECLINED]
    server.says(reason)


def test_only_root_may_call(node, server):
    address = "/run/flannel/subnet.sock"
    script = (
        "import os, socket; caller = socket.socket(socket.AF_UNIX); os.setuid(65534); "
        f"caller.connect({address!r}); print(caller.recv(99))"
    )
    refused = node.run([OUR_BIN / "python", "-c", script], check=False)
    assert b"PermissionError" in refused.stderr
    node.run(f"chmod 777 {address}")
    assert b"declined" in node.run([OUR_BIN / "python", "-c", script]).stdout
    server.says("the caller is not root")


def test_another_versions_launcher_does_its_own_work(node, server, tmp_path):
    other = shutil.copy(node.bin / "flannel", tmp_path)
    Path(other).write_text(Path(other).read_text().replace(f"'{build_id()}'", "'0.0.9-old'"))
    assert node.plugin("ADD", STOCK, node.pod("pod1"), tmp_path).address() == "10.244.1.2"
    assert "served" not in server.says("it is version 0.0.9-old").log()


@pytest.mark.parametrize(
    ("spaces", "setup", "named"),
    [
        ("-m", "mount -t tmpfs tmpfs /var/lib", "/var/lib/cni/flannel/"),
        (
            "-m",
            "mkdir -p /var/lib/cni/networks; mount -t tmpfs x /var/lib/cni/networks",
            "networks",
        ),
        ("-n", "true", "/proc/self/ns/net"),
    ],
)
def test_a_caller_with_other_directories_or_another_network_does_its_own_work(
    node, server, spaces, setup, named
):
    pod = node.pod("pod1")
    command = ["unshare", spaces, "sh", "-ec", f"{setup}; {node.bin}/flannel"]
    env = calls.environment("ADD", pod.name, pod.netns)
    assert b"10.244.1.2/24" in node.run(command, env=env, input=calls.encode(STOCK)).stdout
    assert "served" not in server.says(f"{named} is not this process's").log()


def test_relative_paths_are_the_callers(node, server, tmp_path):
    config = HOST_LOCAL | {"ipam": HOST_LOCAL["ipam"] | {"dataDir": "here"}}
    command = ["env", "-C", tmp_path, node.bin / "host-local"]
    node.run(command, env=calls.environment("ADD"), input=calls.encode(config))
    assert calls.reservations(tmp_path / "here/cbr0") == {"10.244.1.2": "pod1"}
    server.says("its here is not this process's")


def test_it_executes_no_other_program(node, server):
    pod = node.pod("pod1")
    node.plugin("ADD", STOCK | {"delegate": {"promiscMode": True}}, pod).ok()
    node.plugin("DEL", STOCK, pod).ok()  # Only the saved config says that Go's bridge made it.
    static = {"type": "static", "addresses": [{"address": "10.244.1.9/24"}]}
    assert node.plugin("ADD", STOCK | {"ipam": static}, pod).address() == "10.244.1.9"
    server.says("the IPAM is not host-local")
    assert server.log().count("the delegate is another program") == 2
    assert "served" not in server.log()


def test_our_host_local_can_be_called_by_a_delegate_of_our_flannel(node, server):
    config, path = STOCK | {"delegate": {"promiscMode": True}}, f"{node.bin}:{GO_PLUGINS}"
    assert node.plugin("ADD", config, node.pod("pod1"), CNI_PATH=path).address() == "10.244.1.2"
    server.says("host-local ADD pod1 served")
