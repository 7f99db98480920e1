"""The Windows host's IP stack, in memory: its adapters and routes, and what HNS does to them."""

from typing import NamedTuple

from hns.testing.documents import NO_ADAPTER, Document, Refusal, addresses, is_external

ADDRESS = "192.0.2.10"
FILE_NOT_FOUND, INVALID_PARAMETER, NOT_FOUND, EXISTS = 2, 87, 1168, 5010
METADATA = "169.254.169.254/32"
SELF_ASSIGNED = "169.254.237.7"  # What an adapter gets when it asks for DHCP in vain.


class Adapter(NamedTuple):
    name: str
    addresses: list[str]
    mtu: int = 1500


class Route(NamedTuple):
    ifindex: int
    destination: str
    next_hop: str
    metric: int = 0


class MemoryHost:
    """Building or taking down the switch moves the address, and loses all routes but the default.

    With `is_slow`, the address is nowhere until the test calls `end_outage`. Some Windows builds
    also give the switch's adapter `switch_mtu`, or none of the NIC's static settings.
    """

    def __init__(self, name: str = "eth0") -> None:
        self.adapters = {2: Adapter(name, [ADDRESS])}
        self.routes = [Route(2, "0.0.0.0/0", "192.0.2.1")]
        self.forwarding: set[int] = set()
        self.tentative: set[str] = set()
        self.writes: list[str] = []
        self.is_slow = False
        self.switch_mtu: int | None = None
        self.largest_mtu = 9000
        self.loses_static_settings = False
        self._last_index = 19
        self._switch: tuple[int, int, Adapter] | None = None  # The NIC's index, its own, the NIC.
        self._pending: tuple[int, Adapter, list[Route]] | None = None
        self._endpoints: dict[str, int] = {}

    def index_of(self, address: str) -> int | None:
        return next((i for i, each in self.adapters.items() if address in each.addresses), None)

    def next_hops(self) -> dict[str, str]:
        return {route.destination: route.next_hop for route in self.routes}

    # What HNS does.

    def is_virtual(self, name: str) -> bool:
        own = self._switch and self.adapters.get(self._switch[1])
        return name.startswith("vEthernet") or bool(own and own.name == name)

    def address_of(self, name: str | None) -> str:
        if self._switch and name in (None, self._switch[2].name):
            return self.adapters.get(self._switch[1], self._switch[2]).addresses[0]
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
            name, held, mtu = self.adapters[nic]
            if self.loses_static_settings:
                held, self.routes = [SELF_ASSIGNED], [r for r in self.routes if r.ifindex != nic]
            adapter = Adapter(f"vEthernet ({name})", held, self.switch_mtu or mtu)
            self._move(nic, self._switch[1], adapter)
        elif self._switch and not external:
            (nic, virtual, adapter), self._switch = self._switch, None
            self.end_outage()
            self._move(virtual, nic, adapter)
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

    def _move(self, old: int, new: int, adapter: Adapter) -> None:
        kept = [r for r in self.routes if (r.ifindex, r.destination) == (old, "0.0.0.0/0")]
        self._remove(old)
        self._pending = (new, adapter, kept)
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

    def mtu_of(self, ifindex: int) -> int:
        return self.adapters[ifindex].mtu if ifindex in self.adapters else 0

    def set_mtu(self, ifindex: int, mtu: int) -> int:
        if ifindex not in self.adapters:
            return FILE_NOT_FOUND
        if mtu > self.largest_mtu:
            return INVALID_PARAMETER
        self.adapters[ifindex] = self.adapters[ifindex]._replace(mtu=mtu)
        return 0
