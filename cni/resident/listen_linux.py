"""The server's Unix socket."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack

assert sys.platform == "linux"

import resource  # noqa: E402

from cni import files  # noqa: E402
from cni.resident.launcher import is_root  # noqa: E402
from vxlan import netns  # noqa: E402


class Listener:
    """The server's Unix socket, which accepts launchers' connections."""

    def __init__(self, address: str, *, enters_namespaces: bool = True) -> None:
        if enters_namespaces:  # Or it would take calls that a launcher could have answered.
            netns.check_privilege()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._is_stopped = False
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            files.remove(address)
            self._socket.bind(address)
            stack.callback(files.remove, address)
            os.chmod(address, 0o600)
            self._socket.listen(1024)
            self.close = stack.pop_all().close

    def connections(self) -> Iterator["_Connection"]:
        while not self._is_stopped:
            yield _Connection(
                socket.AF_UNIX, socket.SOCK_STREAM, 0, self._socket.accept()[0].detach()
            )

    def stop(self) -> None:
        self._is_stopped = True
        self._socket.shutdown(socket.SHUT_RDWR)


class _Connection(socket.socket):
    def admit(self) -> int | None:
        if not is_root(self):
            raise PermissionError("the caller is not root")
        _, rights, flags, _ = self.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        if flags & socket.MSG_CTRUNC and not rights:  # DEL would take the namespace for gone.
            raise OSError("no descriptor is free for the pod's namespace")
        return int.from_bytes(rights[0][2], sys.byteorder) if rights else None

    def is_open(self) -> bool:
        try:
            return bool(self.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True
        except OSError:
            return False
