"""The simulator on a loopback port, for the DLL that shim.c builds.

A call is a name and then arguments, each a kind byte, a 32-bit length and bytes, ended by kind 0.
A reply is an HRESULT, a handle, and two strings, each with a length that is -1 for NULL.
"""

import socketserver
import struct
import subprocess
import threading
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from hns.testing.host import Route
from hns.testing.service import Outcome

PORT = 7070  # Fixed, as a service inherits no environment; each test host has its own loopback.
DECODERS = {
    b"n": bytes.decode,
    b"s": lambda data: data.decode("utf-16-le"),
    b"h": lambda data: int.from_bytes(data, "little"),
    b"g": lambda data: UUID(
        fields=(*struct.unpack_from("<IHHBB", data), int.from_bytes(data[10:]))
    ),
}


def build_dlls(compiler, directory):
    here = Path(__file__).parent
    sources = {
        "computenetwork": [here / "shim.c"],
        "vmcompute": [here / "shim.c", "-DVMCOMPUTE"],
        "iphelper_stand_in": [here / "iphelper.c", here / "iphelper.def"],
    }
    for name, inputs in sources.items():
        options = ["-shared", "-static", "-Wall", "-Werror", f"-DPORT={PORT}"]
        output = ["-lws2_32", "-lole32", "-luuid", "-o", directory / f"{name}.dll"]
        subprocess.run([compiler, *options, *inputs, *output], check=True)


def answer(model, function, *args):
    match function, args:
        case "Freed", _:
            model.string_freed()
            return Outcome()
        case "AdapterName", [index]:
            with model.lock:
                name = model.host.names().get(index)
                model.unfreed_strings += name is not None
            return Outcome(text=name)
        case "GetIpInterfaceEntry", [index]:
            return Outcome(handle=model.host.forwards(index))
        case "SetIpInterfaceEntry", _:
            return Outcome(model.ip_helper(function, args))
        case "CreateIpForwardEntry2" | "DeleteIpForwardEntry2", [index, prefix, length, *rest]:
            return Outcome(model.ip_helper(function, Route(index, f"{prefix}/{length}", *rest)))
    return model.call(function, *args)


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        model = self.server.model
        kills = model.kills
        with suppress(ConnectionError):
            while call := list(self.read_call()):
                with model.lock:
                    if model.kills != kills:  # Its caller has died, and could not free the reply.
                        return
                    hresult, handle, *strings = answer(model, *call)
                self.wfile.write(struct.pack("<iQ", hresult, handle) + b"".join(map(pack, strings)))

    def read_call(self):
        while (kind := self.rfile.read(1)) not in (b"", b"\0"):
            length = int.from_bytes(self.rfile.read(4), "little")
            yield DECODERS[kind](self.rfile.read(length))


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, request, client_address):
        self.model.violations.append(traceback.format_exc())


def pack(text):
    data = b"" if text is None else (text + "\0").encode("utf-16-le")
    return struct.pack("<i", len(data) or -1) + data


@contextmanager
def serving(model, host):
    with host.entered():
        server = Server(("127.0.0.1", PORT), Handler)
    server.model = model
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield
        server.shutdown()
