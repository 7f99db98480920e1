"""Seeing that a plugin waits for a lock."""

from contextlib import suppress
from glob import glob
from pathlib import Path


def is_awaited(path):
    """Whether some process has the lock file open, and holds no lock through that descriptor."""
    for descriptor in map(Path, glob("/proc/[0-9]*/fd/*")):
        with suppress(OSError):
            if descriptor.readlink().name == path.name and descriptor.samefile(path):
                info = descriptor.parents[1] / "fdinfo" / descriptor.name
                if "lock:" not in info.read_text():
                    return True
    return False
