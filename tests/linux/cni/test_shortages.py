"""A server that runs short leaves calls to their launchers."""

import os
import resource

import pytest

from tests.support.tools import OUR_BIN

CONFIG = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": {"ipMasq": True}}
SERVE = "import sys; from flannel.cli import pyflannel; sys.exit(pyflannel.main(['serve']))"
NO_THREADS = """import threading
start = threading.Thread.start
def refuse(thread):
    if thread.name == {!r}:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = refuse
"""
NO_PROCESSES = """import errno, subprocess
def refuse(*_):
    raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
subprocess.Popen._execute_child = refuse
"""
NO_PRECAUTION = "from cni.resident import shortage; shortage.has_room_for = lambda _: True\n"


@pytest.fixture
def serve(node, launchers):
    node.write_subnet_env()
    node.bin = launchers

    def serve(prelude):
        command = [*node.prefix, OUR_BIN / "python", "-c", prelude + SERVE]
        return node.daemon(command, {}).says("serving")

    return serve


def check_a_pod_comes_and_goes(node, pod):
    address = node.plugin("ADD", CONFIG, pod).address()
    assert (node.pings(address), address in node.rules()) == (True, True)
    node.plugin("DEL", CONFIG, pod).ok()
    assert (node.leftovers(), address in node.rules()) == ([], False)


@pytest.mark.parametrize(
    ("prelude", "logged"),
    [
        (NO_THREADS.format("call"), "to its launcher: can't start new thread"),
        (NO_THREADS.format("delete"), "DEL pod served"),
        (NO_PROCESSES, "to its launcher: the server ran short"),
    ],
    ids=["no thread for the call", "no thread to delete with", "no process for iptables"],
)
def test_out_of_threads(node, serve, prelude, logged):
    server = serve(prelude)
    check_a_pod_comes_and_goes(node, pod := node.pod("pod"))
    node.plugin("DEL", CONFIG, pod).ok()  # With no veth of ours, it looks for Go's iptables rules.
    assert "Traceback" not in server.says(logged).log()


@pytest.mark.parametrize(
    ("prelude", "spares", "logged"),
    [("", [8], "short of file descriptors"), (NO_PRECAUTION, range(1, 16), "the server ran short")],
    ids=["before the call", "during the call"],
)
def test_out_of_descriptors(node, serve, prelude, spares, logged):
    server, pod = serve(prelude), node.pod("pod")
    pid = server.process.pid
    held, (_, most) = (
        len(os.listdir(f"/proc/{pid}/fd")),
        resource.prlimit(pid, resource.RLIMIT_NOFILE),
    )
    for spare in spares:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (held + spare, most))
        check_a_pod_comes_and_goes(node, pod)
    assert "Traceback" not in server.says(logged).log()
