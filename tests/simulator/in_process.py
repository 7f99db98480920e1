"""The simulator as C functions in this process, so that quick tests still marshal and free."""

import ctypes
import itertools
from uuid import UUID

from tests.simulator.iphelper_in_process import IpHelperDll
from tests.simulator.model import EXPORT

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


def loader(model):
    dll, ip_helper = InProcessDll(model), IpHelperDll(model)
    return lambda name: ip_helper if name == "iphlpapi.dll" else dll


class InProcessDll:
    def __init__(self, model):
        self._model = model
        self._strings = {}
        self.CoTaskMemFree = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._free)

    def __getattr__(self, function):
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

    def _call(self, function, args):
        inputs = [_read(kind, value) for kind, value in args if kind.islower()]
        outcome = self._model.call(function, *inputs)
        outputs = {"S": self._allocate(outcome.text), "E": self._allocate(outcome.error)}
        for kind, address in args:
            if kind.isupper():
                ctypes.c_void_p.from_address(address).value = outputs.get(kind, outcome.handle)
        return outcome.hresult

    def _allocate(self, text):
        if text is None:
            return None
        buffer = ctypes.create_string_buffer((text + "\0").encode("utf-16-le"))
        self._strings[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def _free(self, address):
        if self._strings.pop(address, None) is None:
            self._model.violations.append(f"CoTaskMemFree of {address}, which is not allocated")
        self._model.string_freed()


def _read(kind, value):
    if kind == "h":
        return value
    if kind == "g":
        return UUID(bytes_le=ctypes.string_at(value, 16))
    units = (ctypes.string_at(address, 2) for address in itertools.count(value, 2))
    return b"".join(itertools.takewhile(any, units)).decode("utf-16-le")
