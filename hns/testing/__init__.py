"""An HNS simulator in this process, for unit tests on any operating system.

Its answers are our reading of hcsshim's source and Microsoft's reference, and no proof of what a
real HNS does. It shares no logic with the client. Only `Simulator` is public.
"""

from hns.client import Client
from hns.testing import dll
from hns.testing.documents import E_FAIL
from hns.testing.objects import KINDS
from hns.testing.service import Service

__all__ = ["Simulator"]

_PER_KIND = ("Enumerate{}s", "Create{}", "Open{}", "Modify{}", "Query{}Properties", "Delete{}")
_CAN_FAIL = {
    *(f"Hcn{name.format(kind)}" for kind in KINDS for name in _PER_KIND),
    *("HNSCall", "HcsOpenComputeSystem", "HcsModifyComputeSystem"),
    *("CreateIpForwardEntry2", "DeleteIpForwardEntry2", "SetIpInterfaceEntry"),
}


class Simulator:
    """One Windows host with an empty HNS. Its adapter, `eth0`, has the address 192.0.2.10."""

    def __init__(self) -> None:
        self._service = Service()

    def client(self) -> Client:
        """A client of this host. All of one simulator's clients see the same objects."""
        return Client(dll.loader(self._service))

    def fail(self, function: str, code: int = E_FAIL, *, skip: int = 0, times: int = 1) -> None:
        """Let `skip` calls of a Windows function pass, then fail `times` with the HRESULT `code`.

        `function` is a name such as `HcnCreateEndpoint`. A call that fails changes nothing.
        """
        if function not in _CAN_FAIL:
            raise ValueError(f"{function!r} is not one of {', '.join(sorted(_CAN_FAIL))}")
        if not 0x8000_0000 <= code <= 0xFFFF_FFFF:
            raise ValueError(f"{code:#x} is not a failure's HRESULT, such as {E_FAIL:#x}")
        if skip < 0 or times < 0:
            raise ValueError("skip and times must not be negative")
        self._service.fail(function, code, skip=skip, times=times)
