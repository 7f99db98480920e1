"""Typed errors, from an HRESULT and HNS's error record."""

import json

E_FAIL = 0x80004005
E_NOTIMPL = 0x80004001
ERROR_INVALID_DATA = 0x8007000D


class HnsError(Exception):
    """A failed HNS call. `code` is the unsigned HRESULT; `text` is HNS's own, and localised."""

    def __init__(self, function: str, code: int, text: str = "") -> None:
        super().__init__(function, code, text)
        self.function = function
        self.code = code
        self.text = text

    def __str__(self) -> str:
        return f"{self.function} failed with 0x{self.code:08X}: {self.text or 'no reason given'}"


class NotFoundError(HnsError):
    """HNS answered, and the object does not exist."""


class AlreadyExistsError(HnsError):
    """The object, policy, port or attachment is there already."""


class UnavailableError(HnsError):
    """HNS did not answer, so nothing is known about the object."""


_TYPES: dict[int, type[HnsError]] = {
    0x80070490: NotFoundError,  # ERROR_NOT_FOUND
    0x803B0001: NotFoundError,  # network
    0x803B0002: NotFoundError,  # endpoint
    0x803B0005: NotFoundError,  # subnet
    0x803B0008: NotFoundError,  # policy
    0x8037010E: NotFoundError,  # container
    0xC037010E: NotFoundError,  # the same, as the older compute API gives it
    # A missing adapter (0x803B0006) is left out: it is never the object that was asked for.
    0x80071392: AlreadyExistsError,  # ERROR_OBJECT_ALREADY_EXISTS
    0x803B0010: AlreadyExistsError,  # network
    0x803B0012: AlreadyExistsError,  # policy
    0x803B0013: AlreadyExistsError,  # port
    0x803B0014: AlreadyExistsError,  # endpoint is attached
    0x803B002B: AlreadyExistsError,  # endpoint has a namespace
    0x80070426: UnavailableError,  # service not started
    0x8007045B: UnavailableError,  # the system is shutting down
    0x800706B5: UnavailableError,  # unknown RPC interface: the service is starting or stopping
    0x800706BA: UnavailableError,  # RPC server unavailable
    0x800706BB: UnavailableError,  # RPC server too busy
    0x800706BE: UnavailableError,  # RPC call failed
    0x800706BF: UnavailableError,  # RPC call failed, and did not run
    0x800706D9: UnavailableError,  # no RPC endpoint
    0x803B0020: UnavailableError,  # manager stopped
}


def check(function: str, hresult: int, record: str) -> None:
    """Raise if the HRESULT or the error record shows a failure. Either can do so alone."""
    if hresult >= 0 and not record:
        return
    code, text = _read_record(record)
    # A bare E_FAIL says less than the record does.
    if hresult < 0 and hresult & 0xFFFFFFFF != E_FAIL:
        code = hresult & 0xFFFFFFFF
    raise _TYPES.get(code, HnsError)(function, code, text)


def _read_record(record: str) -> tuple[int, str]:
    try:
        fields = json.loads(record)
        text = fields.get("ErrorMessage") or fields.get("Error", "")  # The first is HCS's name.
        return int(fields.get("ErrorCode") or E_FAIL) & 0xFFFFFFFF, str(text).strip()
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return E_FAIL, record
