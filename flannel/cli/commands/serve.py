"""pyflannel serve."""

import argparse
import threading
from contextlib import suppress

from flannel.cli import end_on_signals
from flannel.cli.commands import Commands, add_subnet_file
from flannel.daemon import logs


def register(commands: Commands) -> None:
    summary = "answer the launchers' plugin calls, where flanneld --serve-cni does not"
    add_subnet_file(commands.add("serve", _serve, summary, ""))


def _serve(options: argparse.Namespace) -> int:
    from cni.resident.server import serving
    from flannel.build import build_id

    logs.start(None, "text")
    end_on_signals()
    with suppress(KeyboardInterrupt), serving(options.subnet_file, build_id()):
        while True:  # Windows delivers no signal during a wait.
            threading.Event().wait(0.5)
    return 0
