"""Back-off, for a failure that may pass."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_FIRST_SECONDS = 0.1
_LAST_SECONDS = 5.0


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
