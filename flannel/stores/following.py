"""Following a store in the background, with no queue that can grow."""

import threading
import time
from collections.abc import Callable, Iterator

from flannel.clients.retries import Retries
from flannel.errors import TRANSIENT_ERRORS
from flannel.model.lease import Lease, Update
from flannel.stores.interface import Store

_SHORTEST_WATCH_SECONDS = 0.5


class Inbox:
    """Updates, merged by node, so that it never holds more than one lease for each."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        self._leases: dict[str, Lease | None] = {}
        self._is_complete = self._is_woken = False
        self._interruption: BaseException | None = None

    def put(self, update: Update) -> None:
        with self._arrived:
            if update.is_complete:
                self._leases, self._is_complete = {}, True
            self._leases.update(update.leases)
            self._arrived.notify()

    def wake(self) -> None:
        """Have `take` return, with or without news."""
        with self._arrived:
            self._is_woken = True
            self._arrived.notify()

    def interrupt(self, error: BaseException) -> None:
        """Have `take` raise this."""
        with self._arrived:
            self._interruption = error
            self._arrived.notify()

    def take(self, timeout: float | None) -> Update:
        """What has arrived since the last call; nothing if the time runs out."""
        with self._arrived:
            self._arrived.wait_for(
                lambda: self._leases or self._is_complete or self._is_woken or self._interruption,
                timeout,
            )
            if self._interruption:
                raise self._interruption
            update = Update(self._leases, self._is_complete)
            self._leases, self._is_complete, self._is_woken = {}, False, False
            return update


class LeaseTable:
    """The leases as last heard."""

    def __init__(self) -> None:
        self.leases: dict[str, Lease] = {}

    def apply(self, update: Update) -> dict[str, Lease | None]:
        """Returns what changed. Most updates are heartbeats, which change nothing."""
        gone = dict.fromkeys(self.leases) if update.is_complete else {}
        changed = {
            node: lease
            for node, lease in {**gone, **update.leases}.items()
            if lease != self.leases.get(node)
        }
        for node, lease in changed.items():
            if lease is None:
                del self.leases[node]
            else:
                self.leases[node] = lease
        return changed


class Follower:
    """`on_problem` gets the text of every failure, and an empty one when the watch works again."""

    def __init__(self, store: Store, on_problem: Callable[[str], None]) -> None:
        self.inbox = Inbox()
        self._store, self._retries = store, Retries(on_problem)
        self._turn = threading.Lock()
        self._current: threading.Thread | None = None

    def start(self) -> None:
        """List and watch afresh. An earlier watch may hang on a dead link, so it is abandoned."""
        with self._turn:
            self._current = threading.Thread(target=self._follow, name="store", daemon=True)
            self._current.start()

    def stop(self) -> None:
        """The thread ends when its watch next yields or fails."""
        with self._turn:
            self._current = None

    def _follow(self) -> None:
        try:
            while self._is_current():
                began = time.monotonic()
                try:
                    self._watch()
                    delay = began + _SHORTEST_WATCH_SECONDS - time.monotonic()
                except TRANSIENT_ERRORS as error:
                    with self._turn:
                        delay = self._retries.failed(error) if self._is_current() else 0
                time.sleep(max(delay, 0))
        except BaseException as error:  # A daemon that has gone deaf must not look alive.
            if self._is_current():
                self.inbox.interrupt(error)

    def _watch(self) -> None:
        for count, update in enumerate(self._store.watch()):
            with self._turn:
                if not self._is_current():
                    return
                self.inbox.put(update)
                if count:  # A listing proves little: the watch after it may always fail.
                    self._retries.succeeded()

    def _is_current(self) -> bool:
        return self._current is threading.current_thread()


def follow(store: Store) -> Iterator[tuple[str, Lease | None]]:
    """Each node's lease, and then each change to one; None once the node has gone.

    It retries for ever, and a caller that falls behind gets only each node's latest.
    """
    follower, table = Follower(store, lambda problem: None), LeaseTable()
    follower.start()
    try:
        while True:
            yield from table.apply(follower.inbox.take(1)).items()
    finally:
        follower.stop()
