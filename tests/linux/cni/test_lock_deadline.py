"""A lock that is never released."""

import fcntl

import pytest

from cni import files
from tests.support import calls
from tests.support.tools import OUR_BIN

CONFIG = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": {"ipMasq": True}}
IMPATIENT = """import os, sys, cni
from cni import files
files.LOCK_SECONDS = 0.2
code, out, _ = cni.run("flannel", os.environ, sys.stdin.buffer.read())
sys.stdout.buffer.write(out); sys.exit(code)"""


@pytest.mark.parametrize(
    "lock",
    ["lib/cni/networks/cbr0/lock", "lib/cni/networks/.attachments.lock", "run/flannel/pods/*/lock"],
)
def test_a_lock_that_is_never_released_is_code_11_and_nothing_is_lost(node, lock):
    node.write_subnet_env()
    first, second = node.attach("first", CONFIG), node.pod("second")

    def call(verb, pod):
        env = calls.environment(verb, pod.name, pod.netns)
        command = [OUR_BIN / "python", "-c", IMPATIENT]
        done = node.run(command, env=env, input=calls.encode(CONFIG), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    (path,) = node.directory.glob(lock)
    with files.locked(str(path)) as held:
        fcntl.lockf(held, fcntl.LOCK_EX)  # Every attachment's byte, too.
        for verb, pod in (("ADD", second), ("DEL", first)):
            assert f"/{path.relative_to(node.directory)} " in call(verb, pod).error(11)
        assert node.reservations()[first.address] == "first"
    for pod in (first, second):
        call("DEL", pod).ok()
    assert node.leftovers() == []
