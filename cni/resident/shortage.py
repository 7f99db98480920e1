"""A server that is short of descriptors, threads or memory leaves calls to their launchers."""

import errno
import os
import sys

from cni import files

_DESCRIPTORS_FOR_A_CALL = 24  # Locks, sockets, namespaces, and pipes.


def has_room_for(calls: int) -> bool:
    """Whether this many calls can run without using up the process's descriptors."""
    if sys.platform == "linux":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return len(os.listdir("/proc/self/fd")) + calls * _DESCRIPTORS_FOR_A_CALL <= limit
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        return True


def explains(error: BaseException | None) -> bool:
    """Whether a shortage caused the error. EAGAIN is how starting a process reports one."""
    while error:
        if isinstance(error, OSError) and error.errno in (*files.SHORTAGES, errno.EAGAIN):
            return True
        if isinstance(error, MemoryError):
            return True
        error = error.__cause__
    return False
