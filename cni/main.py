"""The executables: the only code in this package that touches the process's streams."""

import os
import sys
from functools import partial

from cni.dispatch import run
from cni.limits import LARGEST_CALL


def _main(plugin: str) -> int:
    # Someone who runs a plugin by hand gets an answer, not a wait for input.
    has_input = os.environ.get("CNI_COMMAND", "") not in ("", "VERSION")
    reply = run(plugin, os.environ, sys.stdin.buffer.read(LARGEST_CALL + 1) if has_input else b"")
    sys.stderr.buffer.write(reply.stderr)
    sys.stdout.buffer.write(reply.stdout)
    return reply.exit_code


flannel = partial(_main, "flannel")
host_local = partial(_main, "host-local")
sdnbridge = partial(_main, "sdnbridge")
sdnoverlay = partial(_main, "sdnoverlay")
win_bridge = partial(_main, "win-bridge")
win_overlay = partial(_main, "win-overlay")
