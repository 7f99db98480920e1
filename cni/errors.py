"""Failures, with the codes that a runtime sees."""

from enum import IntEnum


class Code(IntEnum):
    """The codes below 100 are the CNI specification's."""

    INCOMPATIBLE_VERSION = 1
    UNSUPPORTED_FIELD = 2
    INVALID_ENVIRONMENT = 4
    IO_FAILURE = 5
    DECODING_FAILURE = 6
    INVALID_CONFIG = 7
    TRY_AGAIN_LATER = 11
    NOT_AVAILABLE = 50
    CHECK_FAILED = 100
    INTERNAL = 999


class CniError(Exception):
    def __init__(self, code: int, message: str, details: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.details = details


class ConfigError(CniError):
    """Input that was read and is wrong. The message names the field."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.INVALID_CONFIG, message)
