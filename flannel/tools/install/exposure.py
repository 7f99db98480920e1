"""Plugins run as root, so whoever can replace one has the node."""

import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

REMEDY = "run `chmod o-w` on it"


def writable_by_anyone(directories: Iterable[str]) -> Iterator[str]:
    """A sentence for each such directory, file in it, or directory above it. For Linux."""
    for directory in (Path(each).resolve() for each in directories):
        for path in (directory, *sorted(directory.glob("*")), *directory.parents):
            with suppress(OSError):  # It is not there yet, or is a broken link.
                mode = path.stat().st_mode
                # The sticky bit guards what is there already, and so all below it.
                is_guarded = mode & stat.S_ISVTX and path in directory.parents
                if mode & stat.S_IWOTH and not is_guarded:
                    yield f"anyone can write to {path}, and so run a plugin as root"
