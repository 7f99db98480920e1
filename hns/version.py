"""HNS's version, and the features that follow from it."""

from typing import NamedTuple


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def has_remote_subnets(self) -> bool:
        """RemoteSubnetRoute and HostRoute policies, which came with the v2 API."""
        return self >= (9, 2)

    @property
    def has_dsr(self) -> bool:
        """Direct server return, which was backported to 9.3 and is missing from 10.0 and 10.1."""
        return (9, 3) <= self < (10, 0) or self >= (10, 2)
