"""The demo, as each way of installing the project provides it."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.hosts import run
from tests.support.tools import OUR_BIN, PATH, ROOT, eventually, installed, lacking, program

MARK = f"STARTED_BY_TEST={os.getpid()}"  # Every process of the demo inherits it.
DEMO = ["env", MARK, OUR_BIN / "pyflannel", "demo"]


def demo_processes():
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path] * (MARK.encode() in path.read_bytes().split(b"\0"))
    return found


def run_and_check(node, command):
    def surroundings():
        return node.links(), node.rules(), node.text("find /run /var/lib"), demo_processes()

    before = surroundings()
    output = node.run(command).stdout.decode()
    assert output.count(" ok") == 12
    assert re.search(r"192\.0\.2\.11 +192\.0\.2\.12 +4789 +4096", output)
    assert re.search(r"pod-a +10\.244\.0\.0/16 +192\.0\.2\.11\n", output)
    assert re.search(r"pod-b +10\.244\.0\.0/16, 192\.0\.2\.100 +10\.244\.1\.3\n", output)
    assert surroundings() == before


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_it_outside_the_checkout(node, wheel, tmp_path, source):
    if source == "git" and not (program("git") and (ROOT / ".git").exists()):
        lacking("a git checkout")
    run([sys.executable, "-m", "venv", tmp_path / "env"])
    # Under sudo the checkout is another user's.
    (tmp_path / ".gitconfig").write_text(f"[safe]\ndirectory = {ROOT}\ndirectory = {ROOT}/.git\n")
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    offline = ["--no-index", "--find-links", installed("wheels")]
    run(
        [tmp_path / "env/bin/pip", "install", *offline, package],
        cwd=tmp_path,
        env={"HOME": str(tmp_path)},
    )
    run_and_check(node, ["env", MARK, tmp_path / "env/bin/pyflannel", "demo"])


def test_the_wheel_is_pure_python(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")


def test_without_privileges_it_uses_a_user_namespace(node):
    # Mapping user 0, which this still is, into a user namespace takes CAP_SETFCAP.
    unprivileged = ["setpriv", "--inh-caps=-all", "--bounding-set=-all,+setfcap"]
    if node.run([*unprivileged, "unshare", "-rnm", "true"], check=False).returncode:
        lacking("unprivileged user namespaces")
    run_and_check(node, [*unprivileged, *DEMO])


def test_with_neither_it_says_what_it_needs(node):
    done = node.run(["setpriv", "--inh-caps=-all", "--bounding-set=-all", *DEMO], check=False)
    assert done.returncode == 1
    assert b"needs root or unprivileged user namespaces" in done.stderr


def test_a_failed_probe_fails_the_demo(node, tmp_path):
    # Each node's flanneld runs nft, and so walls its pods off from the outside host.
    wall = "type filter hook forward priority 0; ip daddr 192.0.2.100 reject;"
    script = f"""{program("nft")} 'table ip wall {{ chain out {{ {wall} }}; }}' </dev/null"""
    (tmp_path / "nft").write_text(f'#!/bin/sh\n{script}\nexec {program("nft")} "$@"\n')
    (tmp_path / "nft").chmod(0o755)
    done = node.run(DEMO, env={"PATH": f"{tmp_path}:{PATH}"}, check=False)
    assert done.returncode == 1
    assert b"A probe FAILED" in done.stdout


def test_keep_leaves_it_up_until_it_is_killed(node):
    output = node.run([*DEMO, "--keep"]).stdout.decode()
    try:
        assert demo_processes()
        shell = re.search("nsenter .*", output)[0]
        run(f"{shell} ip netns exec pod-a ping -c1 -W1 10.244.3.2")
    finally:
        os.kill(int(re.search(r"kill (\d+)", output)[1]), signal.SIGTERM)
    eventually(lambda: not demo_processes())
