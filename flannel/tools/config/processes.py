"""The Linux processes from which a node's settings may be taken."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CAP_NET_ADMIN = 1 << 12


def privileged(namespace: str) -> Iterator[Path]:
    """Those in our "net" or "mnt" namespace that may change the network.

    Any user can give a process any name and flags, and `install` would make those root's.
    """
    ours = [Path("/proc/thread-self/ns", kind) for kind in (namespace, "user")]
    ours = [each for each in ours if each.exists()]  # A kernel may lack user namespaces.
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            if all(each.samefile(process / "ns" / each.name) for each in ours):
                held = re.search(rb"(?m)^CapEff:\t(\w+)$", (process / "status").read_bytes())
                if held and int(held[1], 16) & _CAP_NET_ADMIN:
                    yield process


def strings(path: Path) -> list[str]:
    """A process's `cmdline` or `environ`."""
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]
