"""The simulator on a loopback port, for the DLL that shim.c builds.

A call is a name and then arguments, each a kind byte, a 32-bit length and bytes, ended by kind 0.
A reply is an HRESULT, a handle, and two strings, each with a length that is -1 for NULL.
"""

import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

PORT_VARIABLE = "HNS_SIMULATOR_PORT"
DECODERS = {
    b"n": bytes.decode,
    b"s": lambda data: data.decode("utf-16-le"),
    b"h": lambda data: int.from_bytes(data, "little"),
    b"g": lambda data: UUID(
        fields=(*struct.unpack_from("<IHHBB", data), int.from_bytes(data[10:]))
    ),
}


def build_dlls(compiler, directory):
    source = Path(__file__).with_name("shim.c")
    build = [compiler, "-shared", "-Wall", "-Werror", source, "-lws2_32", "-lole32", "-luuid"]
    subprocess.run([*build, "-o", directory / "computenetwork.dll"], check=True)
    subprocess.run([*build, "-DVMCOMPUTE", "-o", directory / "vmcompute.dll"], check=True)


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            while call := list(self.read_call()):
                if call == ["Freed"]:
                    self.server.model.string_freed()
                    reply = struct.pack("<iQii", 0, 0, -1, -1)
                else:
                    hresult, handle, *strings = self.server.model.call(*call)
                    reply = struct.pack("<iQ", hresult, handle) + b"".join(map(pack, strings))
                self.wfile.write(reply)

    def read_call(self):
        while (kind := self.rfile.read(1)) not in (b"", b"\0"):
            length = int.from_bytes(self.rfile.read(4), "little")
            yield DECODERS[kind](self.rfile.read(length))


def pack(text):
    data = b"" if text is None else (text + "\0").encode("utf-16-le")
    return struct.pack("<i", len(data) or -1) + data


@contextmanager
def serving(model, host):
    """Yields the port, which is on the loopback interface of `host`."""
    with host.entered():
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads, server.model = True, model
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server.server_address[1]
        server.shutdown()
