"""/healthz and /readyz."""

import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from flannel.errors import SetupError
from flannel.health import Health


def serve(health: Health, address: str, port: int) -> None:
    """Answer in the background for as long as the process lives."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            problems = health.problems()
            verdicts = {"/healthz": health.is_alive, "/readyz": not problems}
            verdict = verdicts.get(self.path.partition("?")[0])
            lines = problems or ["ok"] if verdict is not None else [f"try {', '.join(verdicts)}"]
            body = "".join(f"{line}\n" for line in lines).encode(errors="replace")
            self.send_response({True: 200, False: 503, None: 404}[verdict])
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """A line for each probe would drown the log."""

    # Not HTTPServer, which looks up the host's name as it starts.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # On Windows it steals.
        daemon_threads = True

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise SetupError(f"cannot listen on {address} port {port}: {error}") from error
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
