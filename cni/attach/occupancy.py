"""The node as an interface plugin shows it to its IPAM."""

from collections.abc import Callable, Collection

from cni.config import Address
from cni.ipam.claims import Claims
from cni.ipam.occupancy import Occupancy
from cni.request import Owner, Request


class NodeOccupancy(Occupancy):
    knows_own_addresses = True

    def __init__(
        self,
        request: Request,
        look: Callable[[Collection[Owner]], set[Address]],
        claims: Claims,
        *,
        is_attached: bool = False,
    ) -> None:
        super().__init__(request)
        self._look, self._claims, self.is_attached = look, claims, is_attached

    def in_use(self, reserved: Collection[Owner] = ()) -> set[Address]:
        return self._look(reserved)

    def claim(self, address: Address) -> bool:
        return self._claims.take(address)

    def reclaimable(self) -> Collection[Address]:
        from cni import leaks  # Seldom needed.

        return leaks.reclaimable(self._request)

    def reclaim(self) -> None:
        from cni import leaks

        leaks.reclaim(self._request)
