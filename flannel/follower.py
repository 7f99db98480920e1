"""Following a store in the background, with no queue that can grow."""

import threading
import time
from functools import partial

from flannel.errors import MAY_PASS
from flannel.health import Health
from flannel.lease import Lease, Store, Update
from flannel.retries import Retries


class Inbox:
    """Updates, merged by node, so that it never holds more than one lease for each."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        self._leases: dict[str, Lease | None] = {}
        self._is_complete = False
        self._interruption: BaseException | None = None

    def put(self, update: Update) -> None:
        with self._arrived:
            if update.is_complete:
                self._leases, self._is_complete = {}, True
            self._leases.update(update.leases)
            self._arrived.notify()

    def interrupt(self, error: BaseException) -> None:
        """Have `take` raise this."""
        with self._arrived:
            self._interruption = error
            self._arrived.notify()

    def take(self, timeout: float) -> Update:
        """What has arrived since the last call; nothing if the time runs out."""
        with self._arrived:
            self._arrived.wait_for(
                lambda: self._leases or self._is_complete or self._interruption, timeout
            )
            if self._interruption:
                raise self._interruption
            update = Update(self._leases, self._is_complete)
            self._leases, self._is_complete = {}, False
            return update


class Follower:
    def __init__(self, store: Store, health: Health) -> None:
        self.inbox = Inbox()
        self._store = store
        self._retries = Retries(partial(health.report, "store"))
        self._turn = threading.Lock()
        self._current: threading.Thread | None = None

    def dial(self) -> None:
        """List and watch afresh. An earlier watch may hang on a dead link, so it is abandoned."""
        with self._turn:
            self._current = threading.Thread(target=self._follow, name="store", daemon=True)
            self._current.start()

    def _follow(self) -> None:
        try:
            while self._is_current():
                try:
                    self._watch()
                except MAY_PASS as error:
                    with self._turn:
                        delay = self._retries.failed(error) if self._is_current() else 0
                    time.sleep(delay)
        except BaseException as error:  # A daemon that has gone deaf must not look alive.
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
