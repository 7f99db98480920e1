"""/healthz, /readyz and /metrics."""

import socket
import socketserver
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from typing import Any

import prometheus_client

from flannel.clients import workers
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

    probes: dict[workers.Worker, socket.socket] = {}

    # Not HTTPServer, which looks up the host's name as it starts.
    class Server(socketserver.TCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # On Windows it steals.

        def process_request(self, request: Any, client_address: Any) -> None:
            def answer() -> None:
                with request, suppress(OSError):  # A prober that hangs up early is no news.
                    self.finish_request(request, client_address)

            for ended in [each for each in probes if not each.is_alive()]:
                del probes[ended]
            probes[worker := workers.Worker("probe", answer)] = request
            worker.start()

        def server_bind(self) -> None:
            if address == "::":
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise SetupError(f"cannot listen on {address} port {port}: {error}") from error
    accept = partial(server.serve_forever, workers.SLICE_SECONDS)
    acceptor = workers.Worker("probes", accept, on_failure=health.fail)
    acceptor.start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
            for connection in probes.values():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            workers.end([acceptor, *probes])


def _answer(path: str, health: Health, metrics: Metrics) -> tuple[int, bytes]:
    if path == "/metrics":
        return 200, prometheus_client.generate_latest(metrics.registry)
    if path not in ("/healthz", "/readyz"):
        return 404, b"try /healthz, /readyz or /metrics\n"
    problems = health.problems()
    is_good = health.is_alive if path == "/healthz" else not problems
    body = "".join(f"{line}\n" for line in problems or ["ok"])
    return 200 if is_good else 503, body.encode(errors="replace")
