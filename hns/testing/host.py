"""The Windows host's IP stack, in memory: its adapters and routes, and what HNS does to them."""

from typing import NamedTuple

from hns.testing.documents import NO_ADAPTER, Document, Refusal, addresses, is_external

ADDRESS = "192.0.2.10"
FILE_NOT_FOUND, INVALID_PARAMETER, NOT_FOUND, EXISTS = 2, 87, 1168, 5010
METADATA = "169.254.169.254/32"


class Adapter(NamedTuple):
    name: str
    addresses: list[str]


class Route(NamedTuple):
    ifindex: int
    destination: str
    next_hop: str
    metric: int = 0


class MemoryHost:
    """Building or taking down the switch moves the address, and loses all routes but the default.

    With `is_slow`, the address is nowhere until the test calls `end_outage`.
    """

    def __init__(self, name: str = "eth0") -> None:
        self.adapters = {2: Adapter(name, [ADDRESS])}
        self.routes = [Route(2, "0.0.0.0/0", "192.0.2.1")]
        self.forwarding: set[int] = set()
        self.tentative: set[str] = set()
        self.writes: list[str] = []
        self.is_slow = False
        self._last_index = 19
        self._switch: tuple[int, int, Adapter] | None = None  # The NIC's index, its own, the NIC.
        self._pending: tuple[int, Adapter, list[Route]] | None = None
        self._endpoints: dict[str, int] = {}

    def index_of(self, address: str) -> int | None:
        return next((i for i, each in self.adapters.items() if address in each.addresses), None)

    def next_hops(self) -> dict[str, str]:
        return {route.destination: route.next_hop for route in self.routes}

    # What HNS does.

    def address_of(self, name: str | None) -> str:
        for adapter in self.adapters.values():
            if adapter.addresses and name in (None, adapter.name):
                return adapter.addresses[0]
        raise Refusal(NO_ADAPTER)

    def follow(self, networks: list[Document], endpoints: list[Document]) -> None:
        external = next(filter(is_external, networks), None)
        if external and not self._switch:
            nic = self.index_of(external.get("_address", ADDRESS))
            if nic is None:
                raise Refusal(NO_ADAPTER)
            self._switch = (nic, self._next_index(), self.adapters[nic])
            self._move(nic, self._switch[1], f"vEthernet ({self.adapters[nic].name})")
        elif self._switch and not external:
            (nic, virtual, adapter), self._switch = self._switch, None
            self.end_outage()
            self._move(virtual, nic, adapter.name)
        attached = {e["ID"]: e for e in endpoints if "host" in e.get("_attached", [])}
        for key in self._endpoints.keys() - attached.keys():
            self._remove(self._endpoints.pop(key))
        for key in attached.keys() - self._endpoints.keys():
            self._endpoints[key] = index = self._next_index()
            name = f"vEthernet ({attached[key]['Name']})"
            self.adapters[index] = Adapter(name, addresses(attached[key]))

    def end_outage(self) -> None:
        if self._pending:
            (index, adapter, routes), self._pending = self._pending, None
            self.adapters[index] = adapter
            self.routes += [route._replace(ifindex=index) for route in routes]

    def _next_index(self) -> int:
        self._last_index += 1
        return self._last_index

    def _move(self, old: int, new: int, name: str) -> None:
        kept = [r for r in self.routes if (r.ifindex, r.destination) == (old, "0.0.0.0/0")]
        self._pending = (new, Adapter(name, self._remove(old).addresses), kept)
        if not self.is_slow:
            self.end_outage()

    def _remove(self, index: int) -> Adapter:
        self.routes = [route for route in self.routes if route.ifindex != index]
        self.forwarding.discard(index)
        return self.adapters.pop(index)

    # What IP Helper does. Each write returns a Windows error code.

    def names(self) -> dict[int, str]:
        return {}  # Under Wine its indexes are not these, and its own names stand.

    def add_route(self, route: Route) -> int:
        if route.ifindex not in self.adapters:
            return FILE_NOT_FOUND
        if any(held[:3] == route[:3] for held in self.routes):
            return EXISTS
        self.routes.append(route)
        return 0

    def delete_route(self, route: Route) -> int:
        before, self.routes = self.routes, [held for held in self.routes if held[:3] != route[:3]]
        return NOT_FOUND if before == self.routes else 0

    def forwards(self, ifindex: int) -> bool:
        return ifindex in self.forwarding

    def set_forwarding(self, ifindex: int) -> int:
        self.forwarding.add(ifindex)
        return 0
