"""ADD, DEL, CHECK, GC and STATUS, the same for every interface plugin on both systems."""

from collections.abc import Callable, Collection

from cni import ipam, policy_gate
from cni.attach import Attacher
from cni.cleanup import undo_on_failure
from cni.config import Address
from cni.endpoint import Endpoint
from cni.ipam import known_stores, locking
from cni.ipam.claims import Claims
from cni.ipam.occupancy import Occupancy
from cni.request import Owner, Request
from cni.result import Result


class InterfacePlugin:
    """A plugin that gives a pod an interface: bridge, win-bridge, win-overlay or sdn*.

    These plugins differ only in how they read their config.
    """

    def __init__(self, read_config: Callable[[Request], Endpoint]) -> None:
        self.read_config = read_config

    def add(self, request: Request) -> Result:
        endpoint, allocator = self.read_config(request), ipam.for_request(request)
        gate = policy_gate.Gate(request)
        # HNS keeps a pod's rules on its endpoint, so there an isolated pod starts closed.
        if request.on_windows and request.leased_subnet and gate.admit(()):
            closed = [*endpoint.hns_policies, *policy_gate.closed_acls()]
            endpoint = endpoint._replace(hns_policies=closed)
        with (
            locking.attachment_locked(request, locking.Layer.INTERFACE),
            _attacher(request).site(endpoint) as site,
            Claims.for_request(request) as claimed,
            undo_on_failure(request) as undo,
        ):
            if adopted := site.adopt():
                gate.admit(adopted.ips)
                return adopted
            if locking.uses_host_local(request, locking.Layer.INTERFACE):
                known_stores.note(request)
            find_in_use = site.addresses_of_others
            occupancy = _NodeOccupancy(request, find_in_use, claimed, is_attached=site.is_attached)
            addresses = allocator.allocate(request, occupancy, undo) if allocator else Result()
            if not site.is_attached:
                undo.append(gate.release)
            if not request.on_windows:  # Linux has the rules before the interface.
                gate.admit(addresses.ips)
            result = site.attach(addresses, undo)
            if request.on_windows:
                gate.admit(result.ips)
            return result

    def delete(self, request: Request) -> None:
        # DEL follows a failed ADD too, so it reads no more of the config than it must.
        with locking.attachment_locked(request, locking.Layer.INTERFACE):
            _attacher(request).detach()
            policy_gate.Gate(request).release()
            if allocator := _own_allocator(request):
                allocator.delete(request)

    def check(self, request: Request) -> None:
        with _attacher(request).site(self.read_config(request)) as site:
            site.check(request.previous_result())
        if allocator := _own_allocator(request):
            allocator.check(request)

    def gc(self, request: Request, keep: set[Owner]) -> None:
        from cni import leaks  # Seldom needed.

        # If an endpoint cannot be removed, no address is released: it might be that one's.
        in_use = _attacher(request).sweep(keep)
        leaks.collect(request, keep, in_use)
        if allocator := ipam.for_request(request):
            allocator.gc(request, keep, in_use)

    def status(self, request: Request) -> None:
        attacher = _attacher(request)
        gateways = attacher.status(self.read_config(request))

        def find_in_use(reserved: Collection[Owner]) -> set[Address]:
            return gateways | attacher.addresses_in_use(reserved)

        if allocator := ipam.for_request(request):
            allocator.status(request, _NodeOccupancy(request, find_in_use, Claims(())))


class _NodeOccupancy(Occupancy):
    """The addresses in use as an interface plugin sees them: it knows which are its pod's own."""

    knows_own_addresses = True

    def __init__(
        self,
        request: Request,
        find_in_use: Callable[[Collection[Owner]], set[Address]],
        claims: Claims,
        *,
        is_attached: bool = False,
    ) -> None:
        super().__init__(request)
        self._find_in_use, self._claims, self.is_attached = find_in_use, claims, is_attached

    def in_use(self, reserved: Collection[Owner] = ()) -> set[Address]:
        return self._find_in_use(reserved)

    def claim(self, address: Address) -> bool:
        return self._claims.take(address)

    def reclaimable(self) -> Collection[Address]:
        from cni import leaks  # Seldom needed.

        return leaks.reclaimable(self._request)

    def reclaim(self) -> None:
        from cni import leaks

        leaks.reclaim(self._request)


def _own_allocator(request: Request) -> ipam.Ipam | None:
    """The call's IPAM. None for a workload container, which shares its sandbox's address."""
    return None if request.is_workload else ipam.for_request(request)


def _attacher(request: Request) -> Attacher:
    # A call may be a new process, so it imports only its own system's code.
    if request.on_windows:
        from cni.attach.windows import WindowsAttacher

        return WindowsAttacher(request)
    from cni.attach.linux import LinuxAttacher

    return LinuxAttacher(request)
