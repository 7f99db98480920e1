"""A moment in the future that no change of the clock can postpone."""

import time


class Deadline:
    """Reached when either clock says so.

    The wall clock can be set back, and the monotonic clock stands still while a machine sleeps.
    """

    def __init__(self, seconds: float) -> None:
        self._wall, self._monotonic = time.time() + seconds, time.monotonic() + seconds

    def seconds_left(self) -> float:
        return min(self._wall - time.time(), self._monotonic - time.monotonic())

    def has_passed(self) -> bool:
        return self.seconds_left() <= 0
