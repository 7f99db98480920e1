"""A comparison of every peer takes long, so leases that change are programmed between its steps."""

from collections.abc import Callable, Sequence

from vxlan.monitor import Expected
from vxlan.netlink import REPLACE, Message, Refusal, Socket

_WRITES_IN_A_STEP = 256


class Comparison(Socket):
    """The socket of one comparison. It gives way before each listing and each batch of writes.

    `give_way` programs the leases that have changed, and returns whether there were any. What the
    comparison has worked out is then out of date, so it drops each write that would be drift now.
    """

    def __init__(self, expected: Expected, give_way: Callable[[], bool]) -> None:
        super().__init__()
        self._expected, self._give_way = expected, give_way
        self._is_out_of_date = False
        self.dropped = 0

    def dump(self, message: Message) -> list[bytes]:
        self._is_out_of_date |= self._give_way()
        return super().dump(message)

    def write_all(self, messages: Sequence[Message]) -> list[Refusal]:
        failures = []
        for start in range(0, len(messages), _WRITES_IN_A_STEP):
            self._is_out_of_date |= self._give_way()
            batch = messages[start : start + _WRITES_IN_A_STEP]
            failures += super().write_all(self._still_right(batch))
        return failures

    def _still_right(self, batch: Sequence[Message]) -> Sequence[Message]:
        if not self._is_out_of_date:
            return batch
        kept = []
        for message in batch:
            if not self._expected.is_drift(message.kind, message.body):
                kept.append(message)
                continue
            self.dropped += 1
            if message.flags & REPLACE:  # A wrong entry that it would have replaced may remain.
                self._expected.are_peers_suspect = True
        return kept
