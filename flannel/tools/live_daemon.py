"""Whether a running daemon stands behind subnet.env. An earlier flannel leaves that file behind."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from flannel.errors import FlannelError
from flannel.tools.install.launchers import usual_directories
from flannel.tools.install.ledger import Ledger
from flannel.tools.survey import daemon, layout
from flannel.tools.survey.facts import if_known


def require(subnet_file: str, *, windows: bool) -> None:
    """Go's daemon counts only while it runs, and only if ours is not installed in its place."""
    status = daemon.read(subnet_file)
    if status.is_ready:
        return
    if status.is_running or _has_our_service(subnet_file):
        raise FlannelError(f"flanneld is {status.summary}")
    if not windows and not _runs_gos_daemon():  # On Windows, HNS shows whether the network is up.
        raise FlannelError(f"no flanneld is running, so {subnet_file} may be an old one")


def _has_our_service(subnet_file: str) -> bool:
    runtime, _ = layout.find(None, None, windows=sys.platform == "win32")
    ledger = if_known(lambda: Ledger.first_of([*runtime.bin_dirs, *usual_directories()]))
    return bool(ledger and ledger.service and ledger.subnet_file == os.path.abspath(subnet_file))


def _runs_gos_daemon() -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            is_gos = (process / "exe").readlink().name.startswith(("flanneld", "k3s"))
            if is_gos and (process / "ns/net").samefile("/proc/self/ns/net"):
                return True
    return False
