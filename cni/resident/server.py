"""The resident server: a thread for each call, so that none waits for another."""

import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module

from cni import dispatch, files, plugins
from cni.request import Caller
from cni.resident import launcher, scope, shortage
from cni.resident.channel import Connection, address_beside
from cni.resident.launcher import DECLINED, DONE, WHICH, identity, pack, receive
from cni.resident.scope import Declined

if sys.platform == "win32":
    from cni.resident.listen_windows import Listener
else:
    from cni.resident.listen_linux import Listener

log = logging.getLogger(__name__)

MOST_CALLS = 250  # Further connections are closed, and their launchers do the work.
_DRAIN_SECONDS = 5


@contextmanager
def serving(subnet_file: str, build: str) -> Iterator[None]:
    """Answers the launchers of this build. On leaving, it lets the calls in hand finish."""
    address = address_beside(subnet_file)
    import_plugins()
    with ExitStack() as stack:
        try:
            files.make_directories(os.path.dirname(subnet_file))
            lock = f"{os.path.splitext(subnet_file)[0]}.serve.lock"
            stack.enter_context(files.locked(lock, wait=False))
            listener = Listener(address)
        except OSError as error:
            reason = "another server has it" if error.errno == errno.EAGAIN else error.strerror
            raise OSError(f"cannot serve plugin calls at {address}: {reason or error}") from error
        server = _Server(listener, build)
        log.info("serving plugin calls at %s", address)
        try:
            yield
        finally:
            server.stop()


def import_plugins() -> None:
    """Import all plugins now, so the first pod does not wait and an upgrade cannot mix versions."""
    for name in plugins.LAUNCHED:
        plugins.built_in(name)
    import_module("cni.attach.windows" if sys.platform == "win32" else "cni.attach.linux")


class _Server:
    """Accepts launchers' connections, and answers each call in a thread of its own."""

    def __init__(self, listener: Listener, build: str) -> None:
        self._listener, self._build = listener, build
        self._calls: set[threading.Thread] = set()
        self._is_stopping = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="cni", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        self._is_stopping.set()
        self._listener.stop()
        self._acceptor.join()
        self._listener.close()
        deadline = time.monotonic() + _DRAIN_SECONDS
        for call in list(self._calls):
            call.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        while not self._is_stopping.is_set():
            try:
                for connection in self._listener.connections():
                    self._start(connection)
            except OSError as error:  # Out of descriptors, for now.
                if not self._is_stopping.wait(0.1):
                    log.warning("cannot take a plugin call: %s", error)

    def _start(self, connection: Connection) -> None:
        self._calls = {call for call in self._calls if call.is_alive()}
        if len(self._calls) >= MOST_CALLS:
            connection.close()
            return
        call = threading.Thread(target=self._serve, args=[connection], name="call", daemon=True)
        try:
            call.start()
        except RuntimeError as error:  # Out of threads.
            with closing(connection):
                _decline(connection, error)
        else:
            self._calls.add(call)

    def _serve(self, connection: Connection) -> None:
        with closing(connection), ExitStack() as stack:
            try:
                connection.settimeout(launcher.PATIENCE_SECONDS)
                if (netns := connection.admit()) is not None:
                    stack.callback(os.close, netns)
                plugin, env, stdin = self._receive_call(connection, has_netns=netns is not None)
            except (Declined, OSError) as reason:
                _decline(connection, reason)
                return
            began = time.monotonic()
            caller = Caller(netns, connection.is_open, _decline_if_short)
            connection.settimeout(None)
            try:
                code, stdout, stderr = dispatch.answer(plugin, env, stdin, caller=caller)
            except Declined as reason:
                _decline(connection, reason)
                return
            with suppress(OSError):  # Its launcher was killed.
                connection.settimeout(launcher.PATIENCE_SECONDS)
                connection.sendall(pack(DONE, b"%d" % code, stdout, stderr))
        call = " ".join(filter(None, (env["CNI_COMMAND"], env.get("CNI_CONTAINERID", "")[:64])))
        outcome = f"failed: {stdout.decode().strip()}" if code else "served"
        log.info("%s %s %s in %.1f ms", plugin, call, outcome, 1000 * (time.monotonic() - began))

    def _receive_call(
        self, connection: Connection, *, has_netns: bool
    ) -> tuple[str, dict[str, str], bytes]:
        build, *fields = receive(connection)
        if build != self._build.encode():
            raise Declined(f"it is version {build.decode(errors='replace'):.40}, not {self._build}")
        try:
            name, stdin, *pairs = fields
            plugin, texts = name.decode(), list(map(os.fsdecode, pairs))
            env = dict(zip(texts[::2], texts[1::2], strict=True))
        except ValueError as error:
            raise Declined("its request is malformed") from error
        if plugin not in plugins.LAUNCHED:
            raise Declined(f"there is no plugin {plugin!r:.40}")
        if not shortage.has_room_for(len(self._calls) + 1):
            raise Declined("the server is short of file descriptors")
        paths = list(map(os.fsencode, scope.paths(plugin, env, stdin, has_netns=has_netns)))
        connection.sendall(pack(WHICH, *paths))
        ours, theirs = list(map(identity, paths)), receive(connection)
        for index, path in enumerate(paths):
            if theirs[index : index + 1] != [ours[index]]:
                raise Declined(f"its {os.fsdecode(path)} is not this process's")
        return plugin, env, stdin


def _decline(connection: Connection, reason: Exception) -> None:
    log.info("left a call to its launcher: %s", reason)
    with suppress(OSError):
        connection.sendall(pack(DECLINED))


def _decline_if_short(error: Exception) -> None:
    """The call has ended and holds no lock, and every verb can be repeated."""
    if shortage.explains(error):
        raise Declined(f"the server ran short: {error!r}") from error
