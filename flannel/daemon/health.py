"""How the daemon is doing, for the status document and the probes, even while a pass hangs."""

import json
import logging
import os
import threading
import time
from typing import TYPE_CHECKING, Any

from cni import files

if TYPE_CHECKING:
    from flannel.daemon.metrics import Metrics

log = logging.getLogger(__name__)

FORMAT = 1
_SLOW_SECONDS = 30  # Building a virtual switch can take 25.
_STUCK_SECONDS = 180


class Health:
    """The daemon's current problems, and the status document that shows them. Thread-safe."""

    def __init__(self, path: str, metrics: "Metrics | None") -> None:
        self._path, self.metrics = path, metrics
        if metrics:
            metrics.ready.set_function(lambda: not self.problems())
        self._lock = threading.RLock()
        self._problems = {"reconcile": "starting: waiting for the first list of leases"}
        self._details: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        self._last_error: dict[str, Any] = {}
        self._pass_began = 0.0
        self._busy_since: float | None = None
        self._written: dict[str, Any] = {}
        self._is_writable = True
        self.tunnel_problem = ""  # It leaves the node ready, since the fault may be the peers'.
        self.failure: BaseException | None = None  # The loop raises it, and so the daemon ends.

    def fail(self, error: BaseException) -> None:
        """Take the error that has ended one of the daemon's threads."""
        self.failure = self.failure or error

    def note_tunnel(self, problem: str) -> None:
        self.tunnel_problem = problem

    def describe(self, name: str, setting: object) -> None:
        """Add to the document's settings, which must hold no secret."""
        with self._lock:
            self._settings = {**self._settings, name: setting}
            self.publish()

    def report(self, source: str, problem: str) -> None:
        """Set one source's problem; an empty one clears it."""
        if self.metrics and problem and source != "exit":
            self.metrics.errors.labels(source).inc()
        with self._lock:
            if problem and problem != self._problems.get(source) and source != "exit":
                now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                self._last_error = {"lastError": {"time": now, "text": problem}}
            self._problems = {**self._problems, source: problem}
            self.publish()

    def begin_pass(self) -> None:
        self._pass_began = self._busy_since = time.monotonic()

    def hns_call_returned(self, function: str, seconds: float) -> None:
        """A pass that makes many slow calls is not one that hangs."""
        if self.metrics:
            self.metrics.time_hns_call(function, seconds)
        self._busy_since = self._busy_since and time.monotonic()

    def end_pass(self, problem: str, details: dict[str, Any], repairs: int) -> None:
        self._count_pass(details, repairs)
        with self._lock:
            self._busy_since, self._details = None, details
            self.report("reconcile", problem)

    def defer_pass(self, reason: str, details: dict[str, Any], repairs: int) -> None:
        """End a pass that only waits for the store. That is no error, and a ready node stays so."""
        self._count_pass(details, repairs)
        with self._lock:
            self._busy_since, self._details = None, details
            if self._problems.get("reconcile"):
                self._problems = {**self._problems, "reconcile": reason}
            self.publish()

    @property
    def is_alive(self) -> bool:
        """False only when a restart could help."""
        return self.failure is None and self._busy_seconds() < _STUCK_SECONDS

    def problems(self) -> list[str]:
        """Root causes first. The node is ready when there are none."""
        hung = f"a call to the OS has not returned in {_SLOW_SECONDS} s"
        known = self._problems
        ordered = (
            known.get("exit"),
            self._busy_seconds() >= _SLOW_SECONDS and hung,
            known.get("store"),
            known.get("reconcile"),
            known.get("policy"),
        )
        return [problem for problem in ordered if problem]

    def publish(self) -> None:
        """Write the document if it has changed. A failure is tried again at the next call."""
        with self._lock:
            error = next(iter(self.problems()), "")
            document = {"format": FORMAT, "ready": not error, "error": error, **self._details}
            document |= {**self._last_error, "settings": self._settings}
            if document == self._written and os.path.exists(self._path):
                return
            try:
                files.make_directories(os.path.dirname(self._path))
                files.replace(self._path, json.dumps(document, indent=1).encode(), 0o644)
                self._written, self._is_writable = document, True
            except OSError as failure:
                if self._is_writable:
                    log.warning("cannot write %s: %s", self._path, failure)
                self._is_writable = False

    def _count_pass(self, details: dict[str, Any], repairs: int) -> None:
        if self.metrics:
            self.metrics.passes.observe(time.monotonic() - self._pass_began)
            self.metrics.repairs.inc(repairs)
            self.metrics.count_peers(details["peers"])
            self.metrics.count_dead_pods(details)

    def _busy_seconds(self) -> float:
        began = self._busy_since
        return 0 if began is None else time.monotonic() - began
