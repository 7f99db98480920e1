"""The life of an attachment, the same for every interface plugin on both systems."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from cni import ipam
from cni.attach.occupancy import NodeOccupancy
from cni.cleanup import Step, undo_on_failure
from cni.config import Address
from cni.endpoint import Endpoint
from cni.ipam import claims, known_stores, turn
from cni.ipam.claims import Claims
from cni.request import Owner, Request
from cni.result import Result


class Site(ABC):
    """The pod's namespace and the node's network, opened and found fit for the endpoint."""

    is_attached: bool

    @abstractmethod
    def addresses_of_others(self, reserved: Collection[Owner]) -> set[Address]:
        """As `Attacher.addresses_in_use`, with the network's own and without this attachment's."""

    @abstractmethod
    def adopt(self) -> Result | None:
        """An earlier ADD's result, if it can be had without asking IPAM again."""

    @abstractmethod
    def attach(self, addresses: Result, undo: list[Step]) -> Result: ...

    @abstractmethod
    def check(self, addresses: Result) -> None: ...


class Attacher(Protocol):
    def site(self, endpoint: Endpoint) -> AbstractContextManager[Site]: ...

    def status(self, endpoint: Endpoint) -> set[Address]:
        """Raises unless pods can attach. Returns the addresses that the network itself keeps."""

    def addresses_in_use(self, reserved: Collection[Owner]) -> set[Address]:
        """The node's and its pods', on any network. It may leave out the `reserved` pods'."""

    def detach(self) -> None: ...

    def sweep(self, keep: set[Owner]) -> set[Address]:
        """Removes the other attachments. Returns the addresses that are still in use."""


class InterfacePlugin:
    """Plugins differ only in how they read their config."""

    def __init__(self, read_config: Callable[[Request], Endpoint]) -> None:
        self.read_config = read_config

    def add(self, request: Request) -> Result:
        endpoint, allocator = self.read_config(request), ipam.for_request(request)
        with (
            turn.taken(request, turn.Layer.INTERFACE) as locks,
            _attacher(request, locks).site(endpoint) as site,
            Claims(subnet_file := claims.shared_subnet_file(request)) as claimed,
            undo_on_failure(request) as undo,
        ):
            if adopted := site.adopt():
                return adopted
            if subnet_file and turn.uses_host_local(request, turn.Layer.INTERFACE):
                known_stores.note(subnet_file, request)
            look = site.addresses_of_others
            place = NodeOccupancy(request, look, claimed, is_attached=site.is_attached)
            addresses = allocator.allocate(request, place, undo) if allocator else Result()
            return site.attach(addresses, undo)

    def delete(self, request: Request) -> None:
        # DEL follows a failed ADD too, so it reads no more of the config than it must.
        with turn.taken(request, turn.Layer.INTERFACE) as locks:
            _attacher(request, locks).detach()
            if allocator := _own_allocator(request):
                allocator.delete(request)

    def check(self, request: Request) -> None:
        with _attacher(request).site(self.read_config(request)) as site:
            site.check(request.previous_result())
        if allocator := _own_allocator(request):
            allocator.check(request)

    def gc(self, request: Request, keep: set[Owner]) -> None:
        # If an endpoint cannot be removed, no address is released: it might be that one's.
        in_use = _attacher(request).sweep(keep)
        if allocator := ipam.for_request(request):
            allocator.gc(request, keep, in_use)

    def status(self, request: Request) -> None:
        attacher = _attacher(request)
        gateways = attacher.status(self.read_config(request))

        def look(reserved: Collection[Owner]) -> set[Address]:
            return gateways | attacher.addresses_in_use(reserved)

        if allocator := ipam.for_request(request):
            allocator.status(request, NodeOccupancy(request, look, Claims(None)))


def _own_allocator(request: Request) -> ipam.Ipam | None:
    """A workload container shares its sandbox's address."""
    return None if request.is_workload else ipam.for_request(request)


def _attacher(request: Request, locks: Sequence[int] = ()) -> Attacher:
    # A call may be a new process, so it imports only its own system's code.
    if request.on_windows:
        from cni.attach.windows import WindowsAttacher

        return WindowsAttacher(request)
    from cni.attach.linux import LinuxAttacher

    return LinuxAttacher(request, locks)
