"""Threads that can be told to end, and the waits that notice it."""

import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

# A wait that cannot be woken looks this often whether its thread should end.
SLICE_SECONDS = 0.25
_LONGEST_POLL_SECONDS = 3600


class Cancelled(BaseException):
    """Unwinds a worker. It is no Exception, so that nothing retries it."""


class Worker(threading.Thread):
    """A thread that ends at its next wait in this module, after `cancel` or once `stop` is set.

    `on_failure` gets the error that ends the work. Work that its owner relies on needs one.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], object],
        stop: threading.Event | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._owners_stop, self._on_failure = work, stop, on_failure
        self._cancelled = threading.Event()
        self._alarm: tuple[socket.socket, ...] = ()  # A pair. Closing one end wakes the other.

    def run(self) -> None:
        try:
            with suppress(Cancelled):
                self._work()
        except BaseException as error:
            if self._on_failure is None:
                raise
            self._on_failure(error)
        finally:
            del self._work  # Closes a generator that it holds, and so that generator's socket.
            for each in self._alarm:
                each.close()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._alarm:
            self._alarm[1].close()

    def wait_for_input(self, descriptor: int, seconds: float) -> None:
        """Wait until the descriptor has input, or the worker is cancelled. It may end sooner."""
        if sys.platform == "linux":
            if not self._alarm and not self._owners_stop:
                with suppress(OSError):  # Out of descriptors.
                    self._alarm = socket.socketpair()
            self.pause(0)
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            if self._alarm:
                poller.register(self._alarm[0], select.POLLIN)
            longest = _LONGEST_POLL_SECONDS if self._alarm else SLICE_SECONDS
            poller.poll(1000 * min(max(seconds, 0), longest))

    def pause(self, seconds: float) -> None:
        """Sleep, or raise Cancelled. Two events cannot be awaited together, so `stop` is polled."""
        stop = self._owners_stop
        for part in slices(seconds) if stop and seconds else [seconds]:
            if self._cancelled.wait(part) or (stop and stop.is_set()):
                raise Cancelled


def end(workers: Iterable[Worker], seconds: float = 3 * SLICE_SECONDS) -> None:
    """Cancel the workers and wait for them. One that hangs in other code is left behind."""
    workers, deadline = list(workers), time.monotonic() + seconds
    for worker in workers:
        worker.cancel()
    for worker in workers:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(max(deadline - time.monotonic(), 0))


def checkpoint() -> None:
    """Raise Cancelled if this thread is a worker that should end."""
    if isinstance(thread := threading.current_thread(), Worker):
        thread.pause(0)


def slices(seconds: float | None, awaited: int | None = None) -> Iterator[float]:
    """Cut a time-out into short ones, at least one, with a checkpoint before each.

    With the descriptor that is `awaited`, a worker sleeps between slices until that has input.
    """
    thread = threading.current_thread()
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while True:
        checkpoint()
        yield min(max(deadline - time.monotonic(), 0.001), SLICE_SECONDS)
        if time.monotonic() >= deadline:
            return
        if awaited is not None and isinstance(thread, Worker):
            thread.wait_for_input(awaited, deadline - time.monotonic())


def sleep(seconds: float) -> None:
    if isinstance(thread := threading.current_thread(), Worker):
        thread.pause(seconds)
    else:
        time.sleep(seconds)


def run(
    command: Sequence[str], env: Mapping[str, str], timeout: float
) -> "subprocess.CompletedProcess[bytes]":
    """Like `subprocess.run` with its output captured. A cancelled worker kills the program."""
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdin=nothing, stdout=pipe, stderr=pipe) as process:
        try:
            for part in slices(timeout):
                with suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=part)
                    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
            raise subprocess.TimeoutExpired(command, timeout)
        finally:
            process.kill()
