"""The daemon's loop. Passes run on a thread of their own, so one that hangs holds up nothing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

from flannel.clients import workers
from flannel.clients.follower import Follower
from flannel.clients.retries import Retries
from flannel.daemon.health import Health
from flannel.daemon.publisher import Pending
from flannel.daemon.reconcile import Reconciler
from flannel.errors import TRANSIENT_ERRORS, SetupError
from flannel.model.lease import Lease, Update

log = logging.getLogger(__name__)

RESYNC_SECONDS = 10.0
_TICK_SECONDS = 0.5
_LAST_PASS_SECONDS = 3
# Another program may undo our writes as fast as we make them.
_SECONDS_BETWEEN_REPAIRS = 0.25


class Stopped(Exception):
    """Ends a wait, because the daemon was told to stop."""


class Agent:
    """Decides when to reconcile: when a lease changes, when the host drifts, and on a timer.

    A full pass compares everything. Where only peers have changed, it programs only those, and
    it does so also between the steps of a full pass's comparison.
    """

    def __init__(
        self,
        follower: Follower[Lease],
        reconciler: Reconciler,
        health: Health,
        stop: threading.Event,
    ) -> None:
        self._follower, self._inbox = follower, follower.inbox
        self._reconciler, self._health, self._stop = reconciler, health, stop
        self._has_drifted, self._has_ended = threading.Event(), threading.Event()
        self._retries = Retries()
        self._has_been_ready = self._is_settled = self._has_given_way = False
        self._writes_for_leases = 0  # Made during a full pass, and no repairs.
        reconciler.publisher.on_late_answer = self._ask_for_pass
        self._workers: list[workers.Worker] = []

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Reconcile on every change, and on a timer, until told to stop, which removes nothing."""
        self._follower.start()
        for family in self._reconciler.families:
            for keepalive in family.backend.keepalives():
                self._start("keepalive", partial(self._relay, keepalive))
        if live := self._reconciler.live:
            self._start("net-conf", partial(self._relay, live.edits(self._health)))
        worker = self._start("reconcile", partial(self._reconcile_forever, on_ready))
        try:
            while not self._health.failure and not self._stop.wait(_TICK_SECONDS):
                self._health.publish()
        finally:
            self._has_ended.set()
            self._inbox.interrupt(Stopped())
            for each in self._workers:
                each.cancel()
            self._follower.stop()
            worker.join(_LAST_PASS_SECONDS)
            self._follower.stop()  # The last pass may have restarted it, or started workers.
            workers.end(each for each in self._workers if each is not worker)
            self._reconciler.publisher.close()
            if worker.is_alive():
                log.warning("not waiting for the pass that is still running")
        if self._health.failure and not self._stop.is_set():
            raise self._health.failure

    def _start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def until_stopped() -> None:
            with suppress(Stopped):
                work()

        thread = workers.Worker(name, until_stopped, on_failure=self._health.fail)
        self._workers.append(thread)
        thread.start()
        return thread

    def _relay(self, drift: Iterator[bool]) -> None:
        for has_drifted in drift:
            if self._has_ended.is_set():
                return
            if has_drifted:
                self._ask_for_pass()

    def _ask_for_pass(self) -> None:
        self._has_drifted.set()
        self._inbox.wake()

    def _reconcile_forever(self, on_ready: Callable[[], None]) -> NoReturn:
        update = Update({})
        while not update.is_complete:
            update = Update(*self._inbox.take(None))
        due = last = 0.0
        while True:
            # A lease that came during a comparison may have needed more than its own writes.
            needs_full_pass = self._reconciler.observe(update) or self._has_given_way
            self._has_given_way = False
            if self._has_drifted.is_set():
                due = min(due, last + _SECONDS_BETWEEN_REPAIRS)
            if needs_full_pass and self._is_settled:
                needs_full_pass = not self._reconcile_changed_peers()
            if needs_full_pass or time.monotonic() >= due:
                self._has_drifted.clear()
                delay = self._full_pass(is_repair=self._has_been_ready and not needs_full_pass)
                if not last:  # Only now, since the first pass's own events would slow it.
                    self._watch_for_drift()
                last = time.monotonic()
                due = last + delay
                if not self._has_been_ready and self._is_settled:
                    log.info("ready")
                    self._has_been_ready = True
                    on_ready()
            update = Update(*self._inbox.take(0 if self._has_given_way else due - time.monotonic()))

    def _watch_for_drift(self) -> None:
        for family in self._reconciler.families:
            for watch in family.backend.drift():
                self._start("drift", partial(self._relay, watch))

    def _reconcile_changed_peers(self) -> bool:
        """Program only the peers that changed. Return False if a full pass is needed.

        A failure is not reported here: the full pass will meet it again.
        """
        self._health.begin_pass()
        with suppress(*TRANSIENT_ERRORS):
            if self._reconciler.reconcile_changes():
                self._health.end_pass("", self._reconciler.status(), 0)
                return True
        return False

    def _give_way(self) -> bool:
        """Program the peers that changed during a comparison. Return whether there were any."""
        reconciler, writes = self._reconciler, self._reconciler.writes
        # The pass goes on with this node's lease as it was, so a change to that must wait.
        if not reconciler.observe(Update(self._inbox.take_all_but(reconciler.node))):
            return False
        self._has_given_way = True
        with suppress(*TRANSIENT_ERRORS):  # The next pass will meet it again.
            reconciler.reconcile_changes()
        self._writes_for_leases += reconciler.writes - writes
        return True

    def _full_pass(self, *, is_repair: bool) -> float:
        """Reconcile everything, and return the seconds until the next full pass is due."""
        writes, delay = self._reconciler.writes, RESYNC_SECONDS
        self._health.begin_pass()
        self._is_settled, self._writes_for_leases, waiting = False, 0, ""
        try:
            self._reconciler.reconcile(self._give_way)
        except Pending as error:
            waiting = str(error)
        except TRANSIENT_ERRORS as error:
            if isinstance(error, SetupError) and not self._has_been_ready:
                raise
            delay = self._retries.failed(error)
        else:
            self._retries.succeeded()
            self._is_settled = True
        repairs = self._reconciler.writes - writes - self._writes_for_leases if is_repair else 0
        if waiting:
            self._health.defer_pass(waiting, self._reconciler.status(), repairs)
        else:
            self._health.end_pass(self._retries.problem, self._reconciler.status(), repairs)
        return delay
