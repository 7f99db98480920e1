"""The daemon's loop. Passes run on a thread of their own, so one that hangs holds up nothing."""

import logging
import threading
import time
from typing import NoReturn

from flannel.errors import MAY_PASS, SetupError
from flannel.follower import Follower, Inbox
from flannel.health import Health
from flannel.lease import Update
from flannel.reconcile import Reconciler
from flannel.retries import Retries

log = logging.getLogger(__name__)

RESYNC_SECONDS = 10.0
_TICK_SECONDS = 0.5
_LAST_PASS_SECONDS = 3


class _Stopped(Exception):
    pass


def run(follower: Follower, reconciler: Reconciler, health: Health, stop: threading.Event) -> None:
    """Reconcile on every change, and on a timer, until `stop` is set. Stopping removes nothing."""
    failures: list[BaseException] = []

    def work() -> None:
        try:
            _reconcile_forever(follower.inbox, reconciler, health)
        except _Stopped:
            pass
        except BaseException as error:
            failures.append(error)
            stop.set()

    worker = threading.Thread(target=work, name="reconcile", daemon=True)
    follower.dial()
    worker.start()
    try:
        while not stop.wait(_TICK_SECONDS):
            health.publish()
    finally:
        follower.inbox.interrupt(_Stopped())
        worker.join(_LAST_PASS_SECONDS)
        if worker.is_alive():
            log.warning("not waiting for the pass that is still running")
    if failures:
        raise failures[0]


def _reconcile_forever(inbox: Inbox, reconciler: Reconciler, health: Health) -> NoReturn:
    update = Update({})
    while not update.is_complete:
        update = inbox.take(RESYNC_SECONDS)
    retries, has_been_ready, due = Retries(), False, 0.0
    while True:
        if reconciler.observe(update) or time.monotonic() >= due:
            health.begin_pass()
            try:
                reconciler.reconcile()
            except MAY_PASS as error:
                if isinstance(error, SetupError) and not has_been_ready:
                    raise
                due = time.monotonic() + retries.failed(error)
            else:
                retries.succeeded()
                due = time.monotonic() + RESYNC_SECONDS
            health.end_pass(retries.problem, reconciler.status())
            if not has_been_ready and not retries.problem:
                log.info("ready")
                has_been_ready = True
        update = inbox.take(due - time.monotonic())
