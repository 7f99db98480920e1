"""ADD of a whole conflist: flannel alone, beside Go's flannel, bridge, host-local and portmap."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

import pytest

from bench.test_pods import Side
from tests.support.calls import encode, environment, reservations
from tests.support.tools import GO_PLUGINS

PEER = Path(os.environ.get("PYFLANNEL_PEER_BIN", GO_PLUGINS))
HAS_CHAIN = all((PEER / name).exists() for name in ("flannel", "bridge", "host-local", "portmap"))
GO = PEER if HAS_CHAIN else GO_PLUGINS
BESIDE = "" if HAS_CHAIN else ", beside Debian's plugins, which lack flannel"
HOST_PORT = {
    "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}
}


class Chain:
    """Calls plugins in turn, as a runtime does."""

    def __init__(self, side, plugins):
        self._side, self._plugins, self._pod = side, plugins, None

    def call(self, command):
        env, previous = environment(command, *self._pod, CNI_PATH=str(GO)), {}
        env["PATH"] = os.environ["PATH"]  # For iptables.
        for executable, config in self._plugins[:: 1 if command == "ADD" else -1]:
            with self._side.host.entered():
                output = subprocess.check_output(
                    [executable], env=env, input=encode(config | previous), stderr=subprocess.PIPE
                )
            previous = {"prevResult": json.loads(output)} if output else {}

    def next_add(self):
        if self._pod:
            self.call("DEL")
        self._pod = self._side.new_pod()
        return partial(self.call, "ADD")


@pytest.fixture
def sides(make_host):
    ours, go = Side(make_host("n1", 11), True), Side(make_host("n2", 12), HAS_CHAIN)
    ours.serve()
    yield ours.fill(10), go.fill(10)
    assert "left a call" not in ours.log.read_text()


def gos_chain(go, asked):
    portmap = {"cniVersion": "1.0.0", "name": "cbr0", "type": "portmap"} | asked
    first = GO / ("flannel" if HAS_CHAIN else "bridge")
    return Chain(go, [(first, go.config), (GO / "portmap", portmap)])


@pytest.mark.parametrize(
    ("what", "asked", "target"),
    [("ADD of the whole conflist", {}, 0.65), ("  with a host port", HOST_PORT, 0.35)],
)
def test_whole_conflist(sides, paired, report, what, asked, target):
    ours, go = sides
    alone = Chain(ours, [(ours.executable, ours.config | asked)])
    times = paired(alone.next_add, gos_chain(go, asked).next_add, 200)
    report(what + BESIDE, *map(median, times), target)
    assert len(reservations(ours.store)) == len(reservations(go.store)) == 11
    assert ("8080" in ours.host.rules()) == bool(asked)


def test_the_start_of_python_alone(sides, paired, report):
    """The floor: a launcher that does nothing."""
    ours, go = sides
    first_line = ours.executable.read_text().partition("\n")[0]
    (empty := ours.host.directory / "empty").write_text(
        f"{first_line}\nimport posix; posix._exit(0)"
    )
    empty.chmod(0o755)
    times = paired(Chain(ours, [(empty, {})]).next_add, gos_chain(go, {}).next_add, 60)
    report("  the start of Python alone" + BESIDE, *map(median, times))
    assert (len(reservations(ours.store)), len(reservations(go.store))) == (10, 11)
