"""Threads that can be told to end, and the waits that notice it."""

import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

# A wait that cannot be woken looks this often whether its thread should end.
SLICE_SECONDS = 0.25


class Cancelled(BaseException):
    """Unwinds a worker. It is no Exception, so that nothing retries it."""


class Worker(threading.Thread):
    """A thread that ends at its next wait in this module, after `cancel` or once `stop` is set."""

    def __init__(
        self, name: str, work: Callable[[], object], stop: threading.Event | None = None
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._owners_stop = work, stop
        self._cancelled = threading.Event()

    def run(self) -> None:
        try:
            with suppress(Cancelled):
                self._work()
        finally:
            del self._work  # Closes a generator that it holds, and so that generator's socket.

    def cancel(self) -> None:
        self._cancelled.set()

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


def slices(seconds: float | None) -> Iterator[float]:
    """Cut a time-out into short ones, at least one, with a checkpoint before each."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while True:
        checkpoint()
        yield min(max(deadline - time.monotonic(), 0.001), SLICE_SECONDS)
        if time.monotonic() >= deadline:
            return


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
