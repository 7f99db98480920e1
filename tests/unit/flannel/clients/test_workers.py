"""A worker that waits for input does not poll, and still notices cancellation."""

import socket
import sys
import threading

import pytest

from flannel.clients import workers
from tests.support.tools import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="other systems wait in slices")
def test_only_input_or_cancellation_wakes_it(monkeypatch):
    monkeypatch.setattr(workers, "SLICE_SECONDS", 0.001)
    (reader, writer), received = socket.socketpair(), []
    reader.setblocking(False)

    def read():
        for _ in workers.slices(None, reader.fileno()):
            received.append(reader.recv(1))  # It raises if there is nothing to read.

    with reader, writer:
        writer.send(b"a")
        worker = workers.Worker("reader", read, on_failure=received.append)
        worker.start()
        eventually(lambda: received)
        threading.Event().wait(50 * workers.SLICE_SECONDS)
        writer.send(b"b")
        eventually(lambda: len(received) > 1)
        workers.end([worker], 30)
    assert (received, worker.is_alive()) == ([b"a", b"b"], False)
