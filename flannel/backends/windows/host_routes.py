"""The host's own routes, kept on disk while HNS rebuilds its link, and put back if lost.

A route that was put back stays on disk: it lasts only until a reboot, and a persistent original
belongs to an adapter that no longer has the address.
"""

import json
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import hns
from cni import files, text
from cni.config import Address, Field, Prefix
from cni.errors import CniError

log = logging.getLogger(__name__)

# If the address stays on its adapter for this long, the switch was there already.
_SETTLE_SECONDS = 60


class _Snapshot(NamedTuple):
    address: Address
    ifindex: int
    routes: list[hns.HostRoute]  # With no index of their own.


def path_beside(subnet_file: str) -> str:
    return f"{os.path.splitext(subnet_file)[0]}.routes.json"


class SavedRoutes:
    """`is_leased` tells the routes to pod subnets, which are the backend's to keep."""

    def __init__(
        self,
        path: str,
        host: hns.IpHelper,
        is_leased: Callable[[Prefix], bool] = lambda prefix: False,
    ) -> None:
        self._path, self._host, self._is_leased = path, host, is_leased
        self._in_danger, self._restored = _load(path)
        self._steady: _Snapshot | None = None  # For a cut that HNS makes unasked, by restarting.
        self._back_since: float | None = None
        self.lost: list[hns.HostRoute] = []  # Those that the last attempt could not put back.

    def save(self, adapter: hns.Adapter, address: Address) -> None:
        known, now = self._in_danger or self._steady, self._snapshot(adapter, address)
        present = {route.destination for route in now.routes}
        earlier = known.routes if known and known.address == address else []
        merged = now._replace(
            routes=now.routes + [r for r in earlier if r.destination not in present]
        )
        self._write(merged)
        self._in_danger, self._back_since = merged, None

    def restore(self) -> bool:
        """Add the saved routes that are missing. False while no adapter has the address."""
        saved = self._in_danger
        adapter = saved and self._host.adapter_with(saved.address)
        if saved and adapter:
            self._add_missing(saved, adapter)
        return saved is None or adapter is not None

    def settle(self, adapter: hns.Adapter, address: Address) -> None:
        """With the network up: restore until the danger is over, and from then on only watch."""
        if self._steady and not self._in_danger and self._steady.ifindex != adapter.ifindex:
            self._in_danger, self._back_since = self._steady, None
        if saved := self._in_danger:
            self._back_since = self._back_since or time.monotonic()
            is_over = self.restore() and not self.lost and adapter.ifindex != saved.ifindex
            if not is_over and time.monotonic() - self._back_since < _SETTLE_SECONDS:
                return
        self._in_danger, self._steady = None, self._snapshot(adapter, address)
        self._restored &= set(self._steady.routes)
        if self._restored:
            self._write(self._steady._replace(routes=sorted(self._restored, key=str)))
        else:
            files.remove(self._path)

    def _add_missing(self, saved: _Snapshot, adapter: hns.Adapter) -> None:
        # By destination alone: if DHCP has brought a newer gateway, that one stands.
        present = {route.destination for route in self._snapshot(adapter, saved.address).routes}
        missing, self.lost = (
            [route for route in saved.routes if route.destination not in present],
            [],
        )
        if missing:  # First, or a crash would leave one that is back and not marked so.
            self._restored.update(missing)
            self._write(saved)
        for route in sorted(missing, key=lambda route: route.next_hop is not None):
            try:
                self._host.add_route(route._replace(ifindex=adapter.ifindex))
            except OSError as error:
                log.warning("cannot restore the host's route to %s: %s", route, error)
                self.lost.append(route)
            else:
                log.info("restored the host's route to %s", route)

    def _snapshot(self, adapter: hns.Adapter, address: Address) -> _Snapshot:
        routes = [
            route._replace(ifindex=0)
            for route in self._host.routes()
            if route.ifindex == adapter.ifindex and not self._is_leased(route.destination)
        ]
        return _Snapshot(address, adapter.ifindex, routes)

    def _write(self, snapshot: _Snapshot) -> None:
        routes = [
            {
                "dst": str(route.destination),
                "gw": str(route.next_hop or ""),
                "metric": route.metric,
                "restored": route in self._restored,
            }
            for route in snapshot.routes
        ]
        document = {"address": str(snapshot.address), "ifindex": snapshot.ifindex, "routes": routes}
        if files.read(self._path) != (content := json.dumps(document, indent=1).encode()):
            files.make_directories(os.path.dirname(self._path))
            files.replace(self._path, content, 0o644, durable=True)


def _load(path: str) -> tuple[_Snapshot | None, set[hns.HostRoute]]:
    try:
        if (content := files.read(path)) is None:
            return None, set()
        document = Field(text.parse_json(content, "it"))
        routes = {
            _route(item): item["restored"].flag() for item in document["routes"].required().items()
        }
        saved = _Snapshot(document["address"].address(), _u32(document["ifindex"]), list(routes))
        return saved, {route for route, was_restored in routes.items() if was_restored}
    except (OSError, CniError) as error:
        log.warning("no routes can be restored from %s: %s", path, error)
        return None, set()


def _route(item: Field) -> hns.HostRoute:
    destination, next_hop = item["dst"].subnet(), item["gw"].optional_address()
    if next_hop and next_hop.version != destination.version:
        raise item["gw"].error(f"{next_hop} is not of the same family as {destination}")
    return hns.HostRoute(destination, next_hop, 0, _u32(item["metric"]))


def _u32(field: Field) -> int:
    return field.number(0, 2**32 - 1)
