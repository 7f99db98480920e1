"""What each system's enforcer does. Its rules outlive the process."""

from collections.abc import Collection
from typing import Protocol

from flannel.policy.model import Wanted


class Enforcer(Protocol):
    def check(self) -> None:
        """Raise SetupError if this host would not enforce the rules."""

    def apply(self, wanted: Wanted) -> None:
        """Write what differs from the rules that the host was last seen to have."""

    def admit(self, wanted: Wanted, addresses: Collection[int]) -> bool:
        """Put these addresses' rules in place, or raise. Return whether all others' are too."""

    def audit(self) -> None:
        """If it is time to, look at the host, so that the next `apply` repairs what has drifted."""

    def has_link_moved(self) -> bool:
        """Whether, since the last call, something has cut the host's connections in silence."""

    def remove(self) -> None: ...

    def close(self) -> None: ...
