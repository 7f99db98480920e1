"""Every native HNS signature, and the one routine that calls them."""

import codecs
import ctypes
import sys
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple
from uuid import UUID

from hns.errors import E_NOTIMPL, HnsError, check

DllLoader = Callable[[str], Any]
Trace = Callable[[str], object]
Timer = Callable[[str, float], object]

_LOAD_LIBRARY_SEARCH_SYSTEM32 = 0x800
_PAGE = 4096  # Or a multiple of it.
_COM_DLL = "api-ms-win-core-com-l1-1-0.dll"


class Exchange(NamedTuple):
    """One call and its outcome. `output` is the reply's text, or the handle that was opened."""

    function: str
    inputs: tuple[str | UUID | int, ...]
    hresult: int  # Unsigned.
    output: str | int | None
    error: str


class _Arg(Enum):
    TEXT = auto()  # PCWSTR
    GUID = auto()  # const GUID *
    HANDLE = auto()
    OUT_HANDLE = auto()
    OUT_TEXT = auto()  # PWSTR *, which the caller frees
    OUT_ERROR = auto()  # the same, holding an error record


_CREATE = (_Arg.GUID, _Arg.TEXT, _Arg.OUT_HANDLE, _Arg.OUT_ERROR)
_MODIFY = (_Arg.HANDLE, _Arg.TEXT, _Arg.OUT_ERROR)
_PER_KIND = {
    "HcnEnumerate{}s": (_Arg.TEXT, _Arg.OUT_TEXT, _Arg.OUT_ERROR),
    "HcnCreate{}": _CREATE,
    "HcnOpen{}": (_Arg.GUID, _Arg.OUT_HANDLE, _Arg.OUT_ERROR),
    "HcnModify{}": _MODIFY,
    "HcnQuery{}Properties": (_Arg.HANDLE, _Arg.TEXT, _Arg.OUT_TEXT, _Arg.OUT_ERROR),
    "HcnDelete{}": (_Arg.GUID, _Arg.OUT_ERROR),
}
_SIGNATURES: dict[str, tuple[_Arg, ...]] = {
    **{
        name.format(kind): signature
        for kind in ("Network", "Endpoint", "Namespace", "LoadBalancer")
        for name, signature in _PER_KIND.items()
    },
    "HcnCreateEndpoint": (_Arg.HANDLE, *_CREATE),
    "HNSCall": (_Arg.TEXT, _Arg.TEXT, _Arg.TEXT, _Arg.OUT_TEXT),
    "HcsOpenComputeSystem": (_Arg.TEXT, _Arg.OUT_HANDLE, _Arg.OUT_ERROR),
    "HcsModifyComputeSystem": _MODIFY,
}


def load_system_dll(name: str) -> Any:
    """Load from System32 alone, so that no file beside a plugin can stand in for Windows."""
    if sys.platform == "win32":
        return ctypes.WinDLL(name, winmode=_LOAD_LIBRARY_SEARCH_SYSTEM32)
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        raise OSError(f"{name} is part of Windows, and this is {sys.platform}")


class Native:
    """Calls exports by name. Each is bound on first use, since Windows builds differ."""

    def __init__(self, load_dll: DllLoader, trace: Trace | None, timer: Timer | None) -> None:
        self._load_dll, self._trace, self._timer = load_dll, trace, timer
        self._exports: dict[str, Any] = {}
        self.exchanges: list[Exchange] | None = None  # A list gets every call.

    def call(self, function: str, *inputs: str | UUID | int) -> Any:
        """Return the call's output: text, a handle for the caller to close, or None."""
        signature = _SIGNATURES[function]
        export = self._bind(function, len(signature))
        free = self._bind("CoTaskMemFree", 1, None)
        outputs = {kind: ctypes.c_void_p() for kind in signature[len(inputs) :]}
        text, record = outputs.get(_Arg.OUT_TEXT), outputs.get(_Arg.OUT_ERROR)
        handle = outputs.get(_Arg.OUT_HANDLE)
        if self._trace:  # Before the call, so that one which hangs is on record.
            self._trace(f"HNS > {function} {' '.join(map(str, inputs))}".rstrip())
        began = time.perf_counter()
        try:
            hresult = export(*map(_marshal, inputs), *map(ctypes.byref, outputs.values()))
            if self._timer:
                self._timer(function, time.perf_counter() - began)
            reply, error = read_utf16(text), read_utf16(record)
            if self._trace:
                self._trace(f"HNS < 0x{hresult & 0xFFFFFFFF:08X} {reply}{error}".rstrip())
            if self.exchanges is not None:
                output = reply if handle is None else handle.value
                self.exchanges.append(
                    Exchange(function, inputs, hresult & 0xFFFFFFFF, output, error)
                )
            if function == "HNSCall" and hresult < 0:  # Its reply is its error record.
                check(f"HNSCall {inputs[0]} {inputs[1]}", hresult, reply)
            # The compute service, unlike HNS, may give a record with a success.
            check(function, hresult, "" if hresult >= 0 and function[:3] == "Hcs" else error)
            if handle is not None:
                return handle.value
            return None if text is None else reply
        except BaseException:
            if handle:
                self.close(function, handle.value)
            raise
        finally:
            for pointer in (text, record):
                if pointer:
                    free(pointer)

    def close(self, opener: str, handle: int | None) -> None:
        """Close a handle, given the name of the function that opened or created it."""
        # The HRESULT is dropped: a failed close must not hide the outcome of the work before it.
        self._bind(opener.replace("Open", "Close").replace("Create", "Close"), 1)(handle)

    def _bind(self, function: str, arity: int, restype: Any = ctypes.c_int32) -> Any:
        if function not in self._exports:
            dll = {"Hcn": "computenetwork.dll", "CoT": _COM_DLL}.get(function[:3], "vmcompute.dll")
            try:
                export = getattr(self._load_dll(dll), function)
            except (OSError, AttributeError) as error:
                reason = f"{dll} does not offer it; is the Containers feature installed? ({error})"
                raise HnsError(function, E_NOTIMPL, reason) from error
            export.argtypes = [ctypes.c_void_p] * arity
            export.restype = restype
            self._exports[function] = export
        return self._exports[function]


def _marshal(value: str | UUID | int) -> bytes | int:
    # UTF-16 is spelled out because c_wchar is four bytes wide off Windows.
    if isinstance(value, str):
        return (value + "\0").encode("utf-16-le")
    return value.bytes_le if isinstance(value, UUID) else value


def read_utf16(pointer: ctypes.c_void_p | None) -> str:
    if not pointer or not pointer.value:
        return ""
    if sys.platform == "win32":
        return ctypes.wstring_at(pointer.value)
    else:  # noqa: RET505
        # wchar_t is wider here. Memory can always be read to the end of its page.
        decode = codecs.getincrementaldecoder("utf-16-le")("surrogatepass").decode
        address, parts, terminator = pointer.value, [], ""
        while not terminator:
            page = ctypes.string_at(address, _PAGE - address % _PAGE)
            text, terminator, _ = decode(page).partition("\0")
            parts.append(text)
            address += len(page)
        return "".join(parts)
