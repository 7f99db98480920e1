"""The daemon's failures, by what it should do about them."""

from collections.abc import Sequence

from cni.errors import CniError
from hns import HnsError


class FlannelError(Exception):
    """Something that may pass, so the daemon reports it and tries again."""


class SetupError(FlannelError):
    """Something that only the operator can put right. At start-up it ends the daemon."""


class FatalError(Exception):
    """Something after which the daemon must not go on."""


TRANSIENT_ERRORS = (FlannelError, HnsError, CniError, OSError)


def check_writes(writes: int, failures: Sequence[object]) -> None:
    if failures:
        raise FlannelError(f"{len(failures)} of {writes} writes failed, first: {failures[0]}")
