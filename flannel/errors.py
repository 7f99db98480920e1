"""The daemon's failures, by what it should do about them."""


class FlannelError(Exception):
    """Something that may pass, so the daemon reports it and tries again."""


class SetupError(FlannelError):
    """Something that only the operator can put right. At start-up it ends the daemon."""
