"""The executables: the only code in this package that touches the process's streams."""

import gc
import os
import sys
from functools import partial

from cni.limits import LARGEST_CALL


def _main(plugin: str) -> None:
    gc.disable()  # The process is short-lived, and its imports make no garbage.
    from cni.dispatch import run

    # Someone who runs a plugin by hand gets an answer, not a wait for input.
    has_input = os.environ.get("CNI_COMMAND", "") not in ("", "VERSION")
    reply = run(plugin, os.environ, sys.stdin.buffer.read(LARGEST_CALL + 1) if has_input else b"")
    for stream, content in ((sys.stderr.buffer, reply.stderr), (sys.stdout.buffer, reply.stdout)):
        stream.write(content)
        stream.flush()
    os._exit(reply.exit_code)  # Python takes longer to shut down than a pod takes to attach.


flannel = partial(_main, "flannel")
host_local = partial(_main, "host-local")
sdnbridge = partial(_main, "sdnbridge")
sdnoverlay = partial(_main, "sdnoverlay")
win_bridge = partial(_main, "win-bridge")
win_overlay = partial(_main, "win-overlay")
