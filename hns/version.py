"""HNS's version, and the features that follow from it."""

from typing import NamedTuple

# Each feature's first version, then any that it was backported to, up to their next major.
_SINCE = {
    "RemoteSubnetRoute": [(9, 2)],
    "HostRoute": [(9, 2)],
    "DSR": [(10, 2), (9, 3)],
    "Slash32Endpoints": [(10, 4), (9, 3)],
    "VxlanPort": [(10, 3)],
    "DualStack": [(11, 10)],
    "SessionAffinity": [(12, 0)],
    "SetPolicy": [(13, 0)],
    "L4Proxy": [(13, 1), (9, 5), (10, 5), (11, 11), (12, 1)],
    "L4WFPPROXY": [(13, 2)],
    "TierAcl": [(14, 0)],
    "NetworkACL": [(15, 0)],
}


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    def supports(self, feature: str) -> bool:
        if feature not in _SINCE:
            raise ValueError(f"{feature!r} is not one of {', '.join(_SINCE)}")
        first, *backports = _SINCE[feature]
        return self >= first or any(self.major == at[0] and self >= at for at in backports)
