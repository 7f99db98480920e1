"""The host's own routes, kept on disk while HNS rebuilds its link, and put back if lost."""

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


class _Saved(NamedTuple):
    address: Address
    ifindex: int
    routes: list[hns.HostRoute]


class SavedRoutes:
    """`is_leasable` tells the routes to peers, which are the backend's to keep."""

    def __init__(
        self, path: str, host: hns.IpHelper, is_leasable: Callable[[Prefix], bool]
    ) -> None:
        self._path, self._host, self._is_leasable = path, host, is_leasable
        self._saved = _load(path)  # Left by a daemon that stopped half way.
        self._back_since: float | None = None

    def save(self, adapter: hns.Adapter, address: Address) -> None:
        earlier = self._saved.routes if self._saved and self._saved.address == address else []
        routes = [route._replace(ifindex=0) for route in self._routes_on(adapter)]
        saved = _Saved(address, adapter.ifindex, list(dict.fromkeys([*earlier, *routes])))
        if saved != self._saved:
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            files.replace(self._path, _render(saved), 0o644, durable=True)
        self._saved, self._back_since = saved, None

    def restore(self) -> bool:
        """Add the saved routes that are missing. False while no adapter has the address."""
        if self._saved is None:
            return True
        if adapter := self._host.adapter_with(self._saved.address):
            self._add_missing(self._saved, adapter)
        return adapter is not None

    def settle(self) -> None:
        """With the network up: restore, and forget the routes once they are out of danger."""
        if self._saved is None:
            return
        self._back_since = self._back_since or time.monotonic()
        adapter = self._host.adapter_with(self._saved.address)
        is_whole = adapter is not None and self._add_missing(self._saved, adapter)
        has_moved = adapter is not None and adapter.ifindex != self._saved.ifindex
        if (is_whole and has_moved) or time.monotonic() - self._back_since > _SETTLE_SECONDS:
            files.remove(self._path)
            self._saved = None

    def _add_missing(self, saved: _Saved, adapter: hns.Adapter) -> bool:
        # By destination alone: if DHCP has brought a newer gateway, that one stands.
        present = {route.destination for route in self._routes_on(adapter)}
        is_whole = True
        for route in sorted(saved.routes, key=lambda route: route.next_hop is not None):
            if route.destination not in present:
                try:
                    self._host.add_route(route._replace(ifindex=adapter.ifindex))
                    log.info("restored the host's route to %s", route)
                except OSError as error:
                    log.warning("cannot restore the host's route to %s: %s", route, error)
                    is_whole = False
        return is_whole

    def _routes_on(self, adapter: hns.Adapter) -> list[hns.HostRoute]:
        routes = (route for route in self._host.routes() if route.ifindex == adapter.ifindex)
        return [route for route in routes if not self._is_leasable(route.destination)]


def _render(saved: _Saved) -> bytes:
    routes = [
        {"dst": str(route.destination), "gw": str(route.next_hop or ""), "metric": route.metric}
        for route in saved.routes
    ]
    document = {"address": str(saved.address), "ifindex": saved.ifindex, "routes": routes}
    return json.dumps(document, indent=1).encode()


def _load(path: str) -> _Saved | None:
    try:
        if (content := files.read(path)) is None:
            return None
        document = Field(text.parse_json(content, "it"))
        routes = [
            hns.HostRoute(
                item["dst"].prefix(), item["gw"].optional_address(), 0, _u32(item["metric"])
            )
            for item in document["routes"].required().items()
        ]
        return _Saved(document["address"].address(), _u32(document["ifindex"]), routes)
    except (OSError, CniError) as error:
        log.warning("no routes can be restored from %s: %s", path, error)
        return None


def _u32(field: Field) -> int:
    return field.number(0, 2**32 - 1)
