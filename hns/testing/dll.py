"""The simulator as C functions in this process, so that a client still marshals and frees."""

import ctypes
import itertools
from typing import Any
from uuid import UUID

from hns.native import DllLoader
from hns.testing.iphelper import IpHelperDll
from hns.testing.service import EXPORT, Service

# Inputs: g GUID, h handle, s string. Outputs: H handle, S string, E error record.
SIGNATURES = {
    "Enumerate": "sSE",
    "Create": "gsHE",
    "Open": "gHE",
    "Modify": "hsE",
    "Query": "hsSE",
    "Delete": "gE",
    "Close": "h",
}
VMCOMPUTE = {
    "HNSCall": "sssS",
    "HcsOpenComputeSystem": "sHE",
    "HcsModifyComputeSystem": "hsE",
    "HcsCloseComputeSystem": "h",
}


def loader(model: Service) -> DllLoader:
    dll, ip_helper = InProcessDll(model), IpHelperDll(model)
    return lambda name: ip_helper if name == "iphlpapi.dll" else dll


class InProcessDll:
    def __init__(self, model: Service) -> None:
        self._model = model
        self._strings: dict[int, object] = {}
        self.CoTaskMemFree = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._free)

    def __getattr__(self, function: str) -> Any:
        if function in VMCOMPUTE:
            signature = VMCOMPUTE[function]
        elif match := EXPORT.match(function):
            signature = "h" * (function == "HcnCreateEndpoint") + SIGNATURES[match[1]]
        else:
            raise AttributeError(function)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * len(signature))
        return prototype(
            lambda *args: self._call(function, list(zip(signature, args, strict=True)))
        )

    def _call(self, function: str, args: list[tuple[str, int]]) -> int:
        inputs = [_read(kind, value) for kind, value in args if kind.islower()]
        outcome = self._model.call(function, *inputs)
        outputs = {"S": self._allocate(outcome.text), "E": self._allocate(outcome.error)}
        for kind, address in args:
            if kind.isupper():
                ctypes.c_void_p.from_address(address).value = outputs.get(kind, outcome.handle)
        return outcome.hresult

    def _allocate(self, text: str | None) -> int | None:
        if text is None:
            return None
        buffer = ctypes.create_string_buffer((text + "\0").encode("utf-16-le"))
        self._strings[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def _free(self, address: int) -> None:
        if self._strings.pop(address, None) is None:
            self._model.violations.append(f"CoTaskMemFree of {address}, which is not allocated")
        self._model.string_freed()


def _read(kind: str, value: int) -> int | UUID | str:
    if kind == "h":
        return value
    if kind == "g":
        return UUID(bytes_le=ctypes.string_at(value, 16))
    units = (ctypes.string_at(address, 2) for address in itertools.count(value, 2))
    return b"".join(itertools.takewhile(lambda unit: unit != b"\0\0", units)).decode("utf-16-le")
