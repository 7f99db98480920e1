"""Choosing addresses that are neither reserved nor in use."""

from collections import Counter
from collections.abc import Collection

from cni.config import Address
from cni.errors import CniError, Code, ConfigError
from cni.ipam import source_vip, store
from cni.ipam.occupancy import Occupancy
from cni.ipam.ranges import RangeSet
from cni.request import Owner, Request

RANGE_IS_FULL = "no IP addresses available in range set"  # As Go's host-local says it.


class Unavailable(CniError):
    """Removing dead pods may help."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.TRY_AGAIN_LATER, message)


class Allocation:
    """One attachment's choice, made while the store is locked."""

    def __init__(
        self, request: Request, sets: list[RangeSet], files: store.Store, occupancy: Occupancy
    ) -> None:
        self._request, self._sets, self._files, self._occupancy = request, sets, files, occupancy
        self._owners = files.owners_by_name()
        self.held = self._addresses_of(request.owner) if request.command == "ADD" else []
        self._in_use: set[Address] = set()

    def choose(self, requested: dict[int, Address], *, reclaims_torn: bool) -> list[Address]:
        """Choose one address from each range set. `requested` is keyed by the set's index."""
        if reclaims_torn:
            self._refresh_in_use()
            for address in self._torn_in_full_sets():
                self._request.warn(f"reclaimed {address}, whose reservation names no owner")
                self._files.release(address)
        while True:
            chosen = [self._candidate(at, requested.get(at)) for at in range(len(self._sets))]
            self._in_use.update(each for each in chosen if not self._occupancy.claim(each))
            # After the claims: until then, another network's ADD could take these unseen.
            self._refresh_in_use()
            clashes = self._in_use.intersection(chosen)
            if not self._occupancy.knows_own_addresses:
                clashes -= {*self.held, *requested.values()}
            if not clashes:
                return chosen
            for address in clashes.intersection(self.held):
                self._request.warn(f"gave up the reservation of {address}, which is in use")
                self._files.release(address)
                self.held.remove(address)

    def check_room(self, reclaimable: Collection[Address]) -> None:
        """Raises if an ADD would find no address."""
        self._refresh_in_use()
        freed = {*reclaimable, *self._torn_in_full_sets()} - self._in_use
        for index, each in enumerate(self._sets):
            if not any(address in each for address in freed):
                self._candidate(index, None)

    def _candidate(self, index: int, requested: Address | None) -> Address:
        range_set = self._sets[index]
        current = next((address for address in self.held if address in range_set), None)
        if current and requested not in (None, current):
            message = f"{requested} was requested, but this interface already has {current}"
            raise ConfigError(message)
        if requested and not current and self._is_taken(requested):
            raise Unavailable(f"the requested address {requested} is in use")
        if chosen := current or requested or self._next_free(index):
            return chosen
        raise Unavailable(f"{RANGE_IS_FULL} {range_set}")

    def _next_free(self, index: int) -> Address | None:
        candidates = self._sets[index].candidates(self._files.last_reserved(index))
        return next((address for address in candidates if not self._is_taken(address)), None)

    def _is_taken(self, address: Address) -> bool:
        return address in self._in_use or self._files.has(address)

    def _refresh_in_use(self) -> None:
        self._in_use |= self._occupancy.in_use(self._fully_reserved())
        if self._request.on_windows:
            self._in_use |= source_vip.known_to(self._request)

    def _fully_reserved(self) -> list[Owner]:
        """The pods that have lost no reservation, so that the store knows all their addresses."""
        ipv4 = Counter(owner for name, owner in self._owners.items() if "." in name)
        ipv6 = Counter(owner for name, owner in self._owners.items() if "." not in name)
        needed = Counter(each.version for each in self._sets)
        return [o for o in ipv4 or ipv6 if ipv4[o] >= needed[4] and ipv6[o] >= needed[6]]

    def _torn_in_full_sets(self) -> list[Address]:
        """The addresses with corrupt reservations, in range sets that are full.

        Reclaiming such an address is a risk, taken only when no other address is left.
        """
        torn = [each for each in self._addresses_of(store.NOBODY) if each not in self._in_use]
        return [
            address
            for index, each in enumerate(self._sets)
            if torn and self._next_free(index) is None
            for address in torn
            if address in each
        ]

    def _addresses_of(self, wanted: Owner) -> list[Address]:
        names = (name for name, owner in self._owners.items() if owner == wanted)
        return list(filter(None, map(store.parse_name, names)))
