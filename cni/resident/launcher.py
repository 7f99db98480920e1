"""What a launcher runs, and the wire format. Every call pays for each import here."""

import sys

if sys.platform == "win32":
    import nt as system
else:
    import posix as system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cni.resident.channel import Channel

WHICH, DONE, DECLINED = b"which", b"done", b"declined"
LARGEST_FRAME = 16 << 20  # Above a config's limit, so one that is cut short here is still refused.
PATIENCE_SECONDS = 5  # For the other side, until the hand-over.
SERVED = (b"ADD", b"DEL", b"CHECK", b"STATUS")


def main(plugin: str, build: str, address: str) -> None:
    variables = _variables()
    command = variables.get(b"CNI_COMMAND", b"")
    # Someone who runs a plugin by hand gets an answer, not a wait for input.
    stdin = b"" if command in (b"", b"VERSION") else sys.stdin.buffer.read(LARGEST_FRAME)
    reply = None
    if command in SERVED:
        pairs = [each for pair in variables.items() for each in pair]
        request = pack(build.encode(), plugin.encode(), stdin, *pairs)
        reply = _hand_over(address, request, variables.get(b"CNI_NETNS", b""), stdin)
    if reply is None:
        import gc
        import os

        gc.disable()  # The process is short-lived, and its imports make no garbage.
        from cni.dispatch import run

        reply = run(plugin, os.environ, stdin)
    exit_code, stdout, stderr = reply
    for stream, content in ((sys.stderr.buffer, stderr), (sys.stdout.buffer, stdout)):
        stream.write(content)
        stream.flush()
    # Python takes longer to shut down than a pod takes to attach.
    system._exit(exit_code)  # type: ignore[attr-defined, unused-ignore]


def _hand_over(
    address: str, request: bytes, netns: bytes, stdin: bytes
) -> tuple[int, bytes, bytes] | None:
    """Have the server run the call. Return None only if it has certainly done nothing."""
    try:
        channel = _call(address, request, netns)
        answer, *paths = receive(channel)
    except OSError:
        return None
    if answer == WHICH:
        channel.settimeout(None)
        try:  # noqa: SIM105
            channel.sendall(pack(*map(identity, paths)))
        except OSError:
            pass  # A server that tired of waiting has left word.
        try:
            answer, *fields = receive(channel)
        except OSError as error:
            from cni.dispatch import lost

            return lost(stdin, error)
        if answer == DONE:
            return int(fields[0]), fields[1], fields[2]
    return None


def pack(*fields: bytes) -> bytes:
    body = b"".join([len(field).to_bytes(4) + field for field in fields])
    return len(body).to_bytes(4) + body


def receive(channel: "Channel") -> list[bytes]:
    size = int.from_bytes(_read(channel, 4))
    if not 4 <= size <= LARGEST_FRAME:
        raise OSError(f"a frame of {size} bytes is outside the limits of 4 and {LARGEST_FRAME}")
    body, at, fields = _read(channel, size), 0, []
    while at < size:
        start = at + 4
        at = start + int.from_bytes(body[at:start])
        fields.append(body[start:at])
    if at > size:
        raise OSError("a field runs past the end of its frame")
    return fields


def identity(path: bytes) -> bytes:
    """Identify a path, so that two processes can tell whether they mean the same file.

    For a missing file, they must mean the same directory.
    """
    while True:
        try:
            status = system.stat(path or b".")
            return b"%d %d %b" % (status.st_dev, status.st_ino, path)
        except OSError:
            parent = path[: max(path.rfind(b"/", 0, -1), path.rfind(b"\\", 0, -1)) + 1]
            if parent == path:
                return b""
            path = parent


def _read(channel: "Channel", size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(channel.recv(size))
        if not pieces[-1]:
            raise ConnectionError("the connection was closed")
        size -= len(pieces[-1])
    return b"".join(pieces)


if sys.platform == "win32":

    def _variables() -> dict[bytes, bytes]:
        return {
            name.upper().encode(): value.encode(errors="surrogatepass")
            for name, value in system.environ.items()
            if name.upper().startswith(("CNI_", "PYFLANNEL_"))
        }

    def _call(address: str, request: bytes, netns: bytes) -> "Channel":
        from cni.pipe import Pipe

        channel = Pipe.connect(address, PATIENCE_SECONDS)
        channel.sendall(request)
        return channel

else:
    import _socket

    def _variables() -> dict[bytes, bytes]:
        return {name: value for name, value in system.environ.items() if name.startswith(b"CNI_")}

    def _call(address: str, request: bytes, netns: bytes) -> "Channel":
        channel = _socket.socket(_socket.AF_UNIX)
        channel.settimeout(PATIENCE_SECONDS)
        channel.connect(address)
        if not is_root(channel):
            raise PermissionError("the server is not root")
        try:
            opened = system.open(netns, system.O_RDONLY | system.O_NONBLOCK)
        except OSError:
            rights = []  # As for a DEL after the namespace has gone.
        else:
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, opened.to_bytes(4, sys.byteorder))]
        channel.sendmsg([b"\0"], rights)
        channel.sendall(request)
        return channel

    def is_root(peer: _socket.socket) -> bool:
        return peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8] == bytes(4)
