"""--report-status: the daemon's health in the store, from a thread that no repair waits for."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from flannel.build import VERSION
from flannel.clients import workers
from flannel.daemon.health import Health
from flannel.errors import TRANSIENT_ERRORS
from flannel.model.netconf import NetConf
from flannel.model.report import Report

log = logging.getLogger(__name__)

GRACE_SECONDS = 5.0  # A problem that passes sooner is not worth a write that every node receives.
_TICK_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_LAST_WRITE_SECONDS = 2

# Writes a report unless the store has it already, and returns whether it wrote.
Write = Callable[[Report], bool]


@contextmanager
def reporting(write: Write, health: Health, configs: list[NetConf]) -> Iterator[None]:
    """Keep the report up to date. On leaving, report why the daemon ends."""
    shared = {"network": configs[0].network, **configs[0].shared_settings()}
    ready = Report.ready(VERSION, shared)
    report = partial(_report_forever, write, health, ready)
    worker = workers.Worker("reporter", report, on_failure=health.fail)
    worker.start()
    last = Report.failing("Stopped", "flanneld was stopped")
    try:
        yield
    except Exception as error:
        last = Report.failing("Exited", f"flanneld exited: {error}")
        raise
    finally:
        workers.end([worker])
        farewell = workers.Worker("reporter", lambda: _has_tried(write, last))
        farewell.start()
        farewell.join(_LAST_WRITE_SECONDS)
        workers.end([farewell])


def _report_forever(write: Write, health: Health, ready: Report) -> None:
    healthy_at = tried_at = time.monotonic()
    pause = 0.0
    while True:
        workers.sleep(_TICK_SECONDS)
        report, now = _problem(health) or ready, time.monotonic()
        if report.is_healthy:
            healthy_at = now
        elif now - healthy_at < GRACE_SECONDS:
            continue
        if _has_tried(write, report):
            # Pauses grow while writes keep coming: from a failing server, or a flapping problem.
            is_calm = now - tried_at > 2 * max(pause, GRACE_SECONDS)
            pause = _FIRST_PAUSE_SECONDS if is_calm or not pause else 2 * pause
            pause, tried_at = min(pause, _LONGEST_PAUSE_SECONDS), now
            workers.sleep(pause * random.uniform(0.5, 1))


def _problem(health: Health) -> Report | None:
    if problems := health.problems():
        return Report.failing("NotReady", problems[0])
    if blocked := health.tunnel_problem:
        return Report.failing("TunnelBlocked", blocked)
    return None


def _has_tried(write: Write, report: Report) -> bool:
    try:
        return write(report)
    except TRANSIENT_ERRORS as error:
        log.warning("cannot report this node's health: %s", error)
        return True
