"""Back-off, for a failure that may pass."""

import logging
import random
import time
from collections.abc import Callable

from flannel.clients import workers

log = logging.getLogger(__name__)

_FIRST_SECONDS = 0.1
_LAST_SECONDS = 5.0
_FIRST_LISTING_SECONDS = 1.0


def jittered(seconds: float) -> float:
    """Up to half as long again, so that a cluster's nodes do not all come back together."""
    return seconds * random.uniform(1, 1.5)


class Backoff:
    """Delays that double from `first` to `last` seconds, each with jitter."""

    def __init__(self, first: float, last: float) -> None:
        self._first, self._last, self._delay = first, last, 0.0

    def next(self) -> float:
        self._delay = min(2 * self._delay or self._first, self._last)
        return jittered(self._delay)

    def reset(self) -> None:
        self._delay = 0.0


class ListingPace:
    """Spaces out whole listings, which every failed watch brings: at most 7 in 70 s."""

    def __init__(self) -> None:
        self._backoff = Backoff(_FIRST_LISTING_SECONDS, 20 * _FIRST_LISTING_SECONDS)
        self._last = self._next = 0.0

    def wait(self) -> None:
        workers.sleep(max(self._next - time.monotonic(), 0))

    def note_listing(self) -> None:
        now = time.monotonic()
        if now - self._last > 60 * _FIRST_LISTING_SECONDS:
            self._backoff.reset()
        self._last, self._next = now, now + self._backoff.next()


class Retries:
    """Logs a failure once, however often it repeats. `report` gets each, then an empty text."""

    def __init__(self, report: Callable[[str], None] = lambda problem: None) -> None:
        self._report = report
        self._delay = self._cleared_at = 0.0
        self.problem = ""

    def failed(self, error: Exception) -> float:
        """Returns the seconds to wait."""
        # A success between failures earns no fresh start unless it lasted.
        if not self.problem and time.monotonic() - self._cleared_at > _LAST_SECONDS:
            self._delay = 0.0
        if str(error) != self.problem:
            self.problem = str(error)
            log.warning("%s", error)
        self._report(self.problem)
        self._delay = min(2 * self._delay or _FIRST_SECONDS, _LAST_SECONDS)
        return self._delay

    def succeeded(self) -> None:
        if self.problem:
            log.info("cleared: %s", self.problem)
            self._report("")
            self._cleared_at, self.problem = time.monotonic(), ""
