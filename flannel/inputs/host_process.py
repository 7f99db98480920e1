"""A Windows HostProcess container's files, which lie under its sandbox and not at the root."""

import os


def in_sandbox(path: str) -> str:
    """The container's own file if it has one, else the host's. A drive letter means the host."""
    root = os.environ.get("CONTAINER_SANDBOX_MOUNT_POINT")
    if root and path.startswith(("/", "\\")) and not os.path.splitdrive(path)[0]:
        mounted = os.path.join(root, path.lstrip("/\\"))
        if os.path.exists(mounted):
            return mounted
    return path
