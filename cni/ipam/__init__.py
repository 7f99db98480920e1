"""An attachment's addresses, from the built-in host-local or from any other IPAM plugin."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

from cni.cleanup import Step
from cni.config import Address
from cni.external import ExternalPlugin
from cni.ipam.host_local import HostLocal
from cni.ipam.occupancy import Occupancy, refuse_if_in_use
from cni.plugin_types import WINDOWS_TYPES
from cni.request import Owner, Plugin, Request
from cni.result import Result

# As IPAM plugins these would start themselves again without end.
_NOT_IPAM = ("bridge", "flannel", *WINDOWS_TYPES)


class Ipam(Plugin, Protocol):
    def allocate(self, request: Request, occupancy: Occupancy, undo: list[Step]) -> Result:
        """As `add`, but it returns no address in use. Its undo never touches a live pod's."""

    def gc(self, request: Request, keep: set[Owner], in_use: Collection[Address] = ()) -> None: ...
    def status(self, request: Request, occupancy: Occupancy | None = None) -> None: ...


class _ExternalIpam(ExternalPlugin):
    def allocate(self, request: Request, occupancy: Occupancy, undo: list[Step]) -> Result:
        # The spec wants a DEL even after a failed ADD.
        if not occupancy.is_attached and self.find(request):
            undo.append(partial(self.delete, request))
        result = self.add(request)
        given = [ip.address.ip for ip in result.ips]
        taken = {address for address in given if not occupancy.claim(address)} | occupancy.in_use()
        refuse_if_in_use(request, result, taken, request.config["ipam"]["type"].text())
        return result

    def gc(self, request: Request, keep: set[Owner], in_use: Collection[Address] = ()) -> None:
        super().gc(request, keep)

    def status(self, request: Request, occupancy: Occupancy | None = None) -> None:
        super().status(request)


def for_request(request: Request) -> Ipam | None:
    ipam_type = request.config["ipam"]["type"]
    if ipam_type.text() in _NOT_IPAM:
        raise ipam_type.error(f"{ipam_type.value} is not an IPAM plugin; try host-local")
    if not ipam_type:
        return None
    return HostLocal() if ipam_type.text() == "host-local" else _ExternalIpam(ipam_type)
