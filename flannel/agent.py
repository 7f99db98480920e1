"""The daemon's two loops: one follows the store, and one reconciles."""

import logging
import threading
import time
from typing import NoReturn

from cni.errors import CniError
from flannel.errors import FlannelError, SetupError
from flannel.lease import Lease, Store, Update
from flannel.reconcile import Reconciler
from hns import HnsError

log = logging.getLogger(__name__)

RESYNC_SECONDS = 10.0
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 5.0
_MAY_PASS = (FlannelError, HnsError, CniError, OSError)


class Inbox:
    """Updates, merged by node, so that it never holds more than one lease for each."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        self._leases: dict[str, Lease | None] = {}
        self._is_complete = False
        self._crash: BaseException | None = None

    def put(self, update: Update) -> None:
        with self._arrived:
            if update.is_complete:
                self._leases, self._is_complete = {}, True
            self._leases.update(update.leases)
            self._arrived.notify()

    def crash(self, error: BaseException) -> None:
        with self._arrived:
            self._crash = error
            self._arrived.notify()

    def take(self, timeout: float) -> Update:
        """What has arrived since the last call; nothing if the time runs out."""
        with self._arrived:
            self._arrived.wait_for(
                lambda: self._leases or self._is_complete or self._crash, timeout
            )
            if self._crash:
                raise self._crash
            update = Update(self._leases, self._is_complete)
            self._leases, self._is_complete = {}, False
            return update


class _Retries:
    """Backs off, and logs a failure once however often it repeats."""

    def __init__(self) -> None:
        self._delay = 0.0
        self._reported = ""

    def failed(self, error: Exception) -> float:
        if str(error) != self._reported:
            self._reported = str(error)
            log.warning("%s", error)
        self._delay = min(2 * self._delay or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
        return self._delay

    def succeeded(self) -> None:
        if self._reported:
            log.info("cleared: %s", self._reported)
        self._delay, self._reported = 0.0, ""


def run(store: Store, reconciler: Reconciler) -> NoReturn:
    """Reconcile on every change, and on a timer to repair drift. Stopping removes nothing."""
    inbox = Inbox()
    threading.Thread(target=_follow, args=(store, inbox), name="store", daemon=True).start()
    update = Update({})
    while not update.is_complete:
        update = inbox.take(RESYNC_SECONDS)
    retries, has_been_ready, due = _Retries(), False, 0.0
    while True:
        if reconciler.observe(update) or time.monotonic() >= due:
            try:
                reconciler.reconcile()
            except _MAY_PASS as error:
                if isinstance(error, SetupError) and not has_been_ready:
                    raise
                due = time.monotonic() + retries.failed(error)
            else:
                retries.succeeded()
                if not has_been_ready:
                    log.info("ready")
                has_been_ready, due = True, time.monotonic() + RESYNC_SECONDS
        update = inbox.take(due - time.monotonic())


def _follow(store: Store, inbox: Inbox) -> None:
    retries = _Retries()
    try:
        while True:
            try:
                for count, update in enumerate(store.watch()):
                    inbox.put(update)
                    if count:  # A listing proves little: the watch after it may always fail.
                        retries.succeeded()
            except _MAY_PASS as error:
                time.sleep(retries.failed(error))
    except BaseException as error:  # A daemon that has gone deaf must not look alive.
        inbox.crash(error)
