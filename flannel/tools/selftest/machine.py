"""Checks of the machine that need no HNS network."""

import os
import subprocess
import sys
import tempfile
import threading
from functools import partial

from cni import files
from flannel.tools.selftest.scratch import Broken, NotChecked, Scratch, expect

_HELD_OPEN_SECONDS = 0.2
_NATIVE_MODULES = "import ctypes, socket, ssl; ssl.create_default_context()"


def host_process(scratch: Scratch) -> None:
    """In a HostProcess container, Python loads its DLLs, and sees the host's HNS and adapters."""
    if not (root := os.environ.get("CONTAINER_SANDBOX_MOUNT_POINT")):
        raise NotChecked("this is not a HostProcess container")
    expect(os.path.isdir(root), f"CONTAINER_SANDBOX_MOUNT_POINT is {root}, which does not exist")
    command = [sys.executable, "-I", "-S", "-c", _NATIVE_MODULES]
    try:
        done = subprocess.run(command, capture_output=True, timeout=60, check=False)
    except subprocess.TimeoutExpired as error:
        raise Broken(f"{sys.executable} did not finish in a minute") from error
    expect(not done.returncode, f"{sys.executable} failed: {done.stderr.decode(errors='replace')}")
    scratch.client.version()
    expect(any(each.addresses for each in scratch.client.host.adapters()), "it sees no address")


def file_in_use(scratch: Scratch) -> None:
    """A file that is open for a moment can be replaced and removed, if we try again."""
    with tempfile.TemporaryDirectory(prefix=scratch.name) as directory:
        path = os.path.join(directory, "subnet.env")
        files.replace(path, b"old", 0o600)
        for change, outcome in (
            (partial(files.replace, path, b"new", 0o600), b"new"),
            (partial(files.remove, path), None),
        ):
            with open(path, "rb") as reader:
                closer = threading.Timer(_HELD_OPEN_SECONDS, reader.close)
                closer.start()
                try:
                    change()
                finally:
                    closer.cancel()
            expect(files.read(path) == outcome, "the file has not changed")
