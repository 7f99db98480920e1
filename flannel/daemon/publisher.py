"""This node's writes to the store. They run beside the passes, so a slow store delays no repair."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial

from flannel.clients import workers
from flannel.clients.retries import Backoff
from flannel.errors import FlannelError
from flannel.model.lease import Lease
from flannel.stores.interface import Store

log = logging.getLogger(__name__)

# A healthy store answers sooner, and that saves the pass that would collect its answer.
_PATIENCE_SECONDS = 0.2
_MOST_REPEATS, _IN_SECONDS = 3, 30


class Pending(FlannelError):
    """The store has not answered yet. The answer will start another pass."""


class _Request:
    """One kind of request, made on a thread, one at a time, and repeated only after a back-off."""

    def __init__(self, purpose: str, on_late_answer: Callable[[], None]) -> None:
        self._purpose, self._on_late_answer = purpose, on_late_answer
        self._answer: futures.Future[None] | None = None
        self.worker: workers.Worker | None = None
        self._backoff, self._retry_at = Backoff(0.1, 4), 0.0

    def has_succeeded(self) -> bool:
        """True once for each request that the store has taken."""
        answer = self._answer
        if answer is None or not answer.done() or answer.exception():
            return False
        self._answer = None
        self._backoff.reset()
        return True

    def can_start(self) -> bool:
        answer = self._answer
        if answer is None:
            return True
        return answer.done() and bool(answer.exception()) and 0 < self._retry_at <= time.monotonic()

    def start(self, send: Callable[[], None]) -> None:
        answer = self._answer = futures.Future()
        self._retry_at = 0

        def run() -> None:
            try:
                send()
            except BaseException as error:
                answer.set_exception(error)
            else:
                answer.set_result(None)

        self.worker = workers.Worker("publish", run)
        self.worker.start()
        if not futures.wait([answer], _PATIENCE_SECONDS).done:
            answer.add_done_callback(lambda _: self._on_late_answer())

    def check(self) -> None:
        """Raise the failure of the last request, or Pending while it is under way."""
        if self._answer and not self._answer.done():
            raise Pending(f"waiting for the store to {self._purpose}")
        if self._answer and (error := self._answer.exception()):
            self._retry_at = self._retry_at or time.monotonic() + self._backoff.next()
            raise error.with_traceback(None) if isinstance(error, FlannelError) else error


class Publisher:
    """Publishes this node's lease and its readiness. Only the passes' thread calls it."""

    def __init__(self, store: Store, node: str) -> None:
        self._store, self._node = store, node
        self.on_late_answer: Callable[[], None] = lambda: None
        self._publishing = _Request("take this node's lease", self._answered)
        self._announcing = _Request("mark this node as ready", self._answered)
        self._sent: Lease | None = None
        self._is_sent_newest = False
        self._published: deque[tuple[Lease, float]] = deque(maxlen=_MOST_REPEATS)

    def note_update(self) -> None:
        """The store has said what it holds for this node, which may be newer than what we sent."""
        self._is_sent_newest = False

    def accepted(self) -> Lease | None:
        """A lease that the store has just taken, and that its watch has not shown yet."""
        if not (self._sent and self._publishing.has_succeeded()):
            return None
        self._published.append((self._sent, time.monotonic()))
        claims = (each for each in (self._sent.ipv4, self._sent.ipv6) if each.public_ip)
        shown = (f"{each.subnet} at {each.public_ip} {each.backend_data}" for each in claims)
        log.info("published %s", " and ".join(shown))
        return self._sent if self._is_sent_newest else None

    def publish(self, lease: Lease, stored: Lease) -> None:
        """Returns once the store has `lease` in place of `stored`. Until then it raises."""
        if self._publishing.can_start():
            self._refuse_to_fight(lease, stored)
            self._sent, self._is_sent_newest = lease, True
            self._publishing.start(partial(self._store.publish, self._node, lease))
        self._publishing.check()
        if self._sent != lease:  # An earlier one was still under way.
            self._answered()
            raise Pending("waiting for the store to take this node's lease")

    def announce_ready(self) -> None:
        if self._announcing.can_start():
            self._announcing.start(partial(self._store.announce_ready, self._node))
        self._announcing.check()
        self._announcing.has_succeeded()

    def close(self) -> None:
        workers.end(filter(None, (self._publishing.worker, self._announcing.worker)))

    def _answered(self) -> None:
        self.on_late_answer()

    def _refuse_to_fight(self, lease: Lease, stored: Lease) -> None:
        """Two daemons with one name would overwrite each other as fast as they can."""
        now = time.monotonic()
        repeats = sum(old == lease and now - at < _IN_SECONDS for old, at in self._published)
        if repeats == _MOST_REPEATS:
            found = stored.ipv4.public_ip or stored.ipv6.public_ip
            message = f"{self._node}'s lease keeps being overwritten, now with the IP {found}"
            raise FlannelError(f"{message}; does another flanneld have this NODE_NAME?")
