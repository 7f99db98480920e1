"""What a Unix socket and a named pipe have in common."""

import os
import sys
from typing import Protocol


class Channel(Protocol):
    def sendall(self, data: bytes, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def settimeout(self, seconds: float | None, /) -> None: ...
    def close(self) -> None: ...


class Connection(Channel, Protocol):
    """The server's end."""

    def admit(self) -> int | None:
        """Raises unless the caller is privileged. Returns the pod's namespace, if it sent one."""

    def is_open(self) -> bool: ...


def address_beside(subnet_file: str) -> str:
    stem = os.path.splitext(os.path.abspath(subnet_file))[0]
    if sys.platform == "win32":
        from cni import pipe

        return pipe.address(stem)
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        return f"{stem}.sock"
