"""/healthz, /readyz and /metrics."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any

import prometheus_client

from flannel.daemon.health import Health
from flannel.daemon.metrics import Metrics
from flannel.errors import SetupError


@contextmanager
def serving(health: Health, metrics: Metrics, address: str, port: int) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            code, body = _answer(self.path.partition("?")[0], health, metrics)
            self.send_response(code)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """A line for each probe would drown the log."""

    if address == "0.0.0.0" and socket.has_dualstack_ipv6():
        address = "::"  # As in Go, where either wildcard means both families.

    # Not HTTPServer, which looks up the host's name as it starts.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # On Windows it steals.
        daemon_threads = True

        def server_bind(self) -> None:
            if address == "::":
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A prober that hangs up early is no news."""

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise SetupError(f"cannot listen on {address} port {port}: {error}") from error
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


def _answer(path: str, health: Health, metrics: Metrics) -> tuple[int, bytes]:
    if path == "/metrics":
        return 200, prometheus_client.generate_latest(metrics.registry)
    if path not in ("/healthz", "/readyz"):
        return 404, b"try /healthz, /readyz or /metrics\n"
    problems = health.problems()
    is_good = health.is_alive if path == "/healthz" else not problems
    body = "".join(f"{line}\n" for line in problems or ["ok"])
    return 200 if is_good else 503, body.encode(errors="replace")
