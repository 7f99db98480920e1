"""The host's link while HNS builds its virtual switch: what is lost is put back, or we roll back.

Routes and the MTU can be put back. A lost address means that Windows has dropped the adapter's
whole static configuration, its DNS servers too. Only deleting the network brings all that back.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import hns
from cni import files, text
from cni.config import Address, Field, Prefix
from cni.errors import CniError
from flannel.backends.windows import host_routes
from flannel.clients import workers
from flannel.errors import TRANSIENT_ERRORS, FlannelError
from hns.listing import EndpointListing

log = logging.getLogger(__name__)

SUFFIX = ".link.json"
_TRIAL_SECONDS = 60
_TICK_SECONDS = 0.5
_REMEDY = (
    "create an external virtual switch yourself, give its adapter these settings, "
    "and then restart flanneld"
)


class _Before(NamedTuple):
    """The adapter before the network was created."""

    network: str
    adapter: str
    ifindex: int
    addresses: list[Address]  # The node's is the first.
    mtu: int
    switch_mtu: int = 0  # What the switch's adapter had in its place, if we put the MTU back.
    is_on_trial: bool = True  # Until the host is known to have lost nothing.


class HostLink:
    """Watches over the adapter that has the node's address. Thread-safe.

    `is_leased` tells the routes to pod subnets. `on_rollback` is called after a rollback.
    """

    def __init__(
        self,
        client: hns.Client,
        subnet_file: str,
        is_leased: Callable[[Prefix], bool] = lambda prefix: False,
        on_rollback: Callable[[], None] = lambda: None,
    ) -> None:
        self._client, self._host, self._on_rollback = client, client.host, on_rollback
        self._path = os.path.splitext(subnet_file)[0] + SUFFIX
        routes_path = host_routes.path_beside(subnet_file)
        self.routes = host_routes.SavedRoutes(routes_path, client.host, is_leased)
        self._lock = threading.RLock()
        self._before = _load(self._path)
        self._since = time.monotonic()
        self._repaired_ifindex: int | None = None
        self._rolled_back = self._complaint = ""
        self._is_coming_back = False

    @property
    def has_put_back_mtu(self) -> bool:
        before = self._before
        return bool(before and before.switch_mtu)

    @contextmanager
    def creating(self, network: str, adapter: hns.Adapter, address: Address) -> Iterator[None]:
        """Save the adapter's settings, and start the trial when the block ends."""
        with self._lock:
            if self._rolled_back:  # Another attempt would cut the host off again.
                raise FlannelError(f"{self._rolled_back}; {_REMEDY}")
            self.routes.save(adapter, address)
            others = [a for a in adapter.addresses if a != address and not a.is_link_local]
            addresses = [address, *others]
            self._keep(_Before(network, adapter.name, adapter.ifindex, addresses, adapter.mtu))
            try:
                yield
            finally:
                self._since = time.monotonic()

    def repair(self) -> list[str]:
        """Put back what is missing, and return what cannot be. Roll back if that lasts too long."""
        with self._lock:
            has_address = self.routes.restore()
            if self._is_coming_back and has_address:
                self._is_coming_back = False
                self._on_rollback()
            if (before := self._before) is None:
                return [] if has_address else ["its address"]
            adapter = self._host.adapter_with(before.addresses[0])
            losses = self._losses(before, adapter)
            if not before.is_on_trial:
                return []
            is_over = time.monotonic() - self._since > _TRIAL_SECONDS
            if losses and is_over:
                self._roll_back(before, losses)
            elif not losses and adapter and (is_over or adapter.ifindex != before.ifindex):
                self._end_trial()
            return losses

    def settle(self, adapter: hns.Adapter, address: Address) -> None:
        """With the network up, raise unless the host is whole. So no pod starts before that."""
        with self._lock:
            if self._before and (losses := self.repair()):
                raise FlannelError(f"the host still lacks {' and '.join(losses)}")
            self.routes.settle(adapter, address)

    def watch(self) -> Iterator[bool]:
        """For a thread of its own, since no reconciliation gets far on a host with no address."""
        while True:
            workers.sleep(_TICK_SECONDS)
            if self._is_coming_back or (self._before and self._before.is_on_trial):
                try:
                    self.repair()
                except TRANSIENT_ERRORS as error:
                    log.warning("cannot repair the host's link: %s", error)
            yield False

    def recover(self, stop: threading.Event) -> None:
        """At start-up, finish what an earlier daemon began. It may have lost its store."""
        deadline = time.monotonic() + _TRIAL_SECONDS * (2 if self._before else 1)
        while time.monotonic() < deadline:
            with suppress(*TRANSIENT_ERRORS):
                if not self.repair():
                    return
            if stop.wait(_TICK_SECONDS):
                return

    def _losses(self, before: _Before, adapter: hns.Adapter | None) -> list[str]:
        held = {address for each in self._host.adapters() for address in each.addresses}
        losses = [f"the address {each}" for each in before.addresses if each not in held]
        if adapter:
            losses += [f"the route to {route}" for route in self.routes.lost]
            if not self._put_mtu_back(before, adapter):
                losses.append(f"the MTU {before.mtu} (it has {adapter.mtu})")
        return losses

    def _put_mtu_back(self, before: _Before, adapter: hns.Adapter) -> bool:
        """Our write lasts only until a reboot, so the record stays while the write is needed."""
        if adapter.mtu == before.mtu:
            self._repaired_ifindex = adapter.ifindex
            return True
        is_reset = adapter.mtu == before.switch_mtu and adapter.ifindex != self._repaired_ifindex
        if not before.is_on_trial and not is_reset:  # An operator has chosen this MTU.
            self._keep(None)
            return True
        self._keep(before._replace(switch_mtu=adapter.mtu))
        try:
            self._host.set_mtu(adapter.ifindex, before.mtu)
        except OSError as error:
            complaint = f"cannot put back the MTU {before.mtu} on {adapter.name}: {error}"
            if complaint != self._complaint:
                log.warning("%s", complaint)
            self._complaint = complaint
            return False
        after = self._host.adapter_with(before.addresses[0])
        if not after or after.mtu != before.mtu:
            return False
        log.info("put back the MTU %d on %s, which had %d", before.mtu, adapter.name, adapter.mtu)
        self._repaired_ifindex = adapter.ifindex
        return True

    def _end_trial(self) -> None:
        before = self._before
        self._keep(before._replace(is_on_trial=False) if before and before.switch_mtu else None)

    def _roll_back(self, before: _Before, losses: list[str]) -> None:
        cost = f"creating the HNS network {before.network} cost {before.adapter} "
        cost += " and ".join(losses)
        networks = {each.id for each in self._client.networks(before.network)}
        has_pods = any(
            each.network_id in networks and each.name.endswith(f"_{before.network}")
            for each in EndpointListing(self._client.v1).local()
        )
        if has_pods:
            log.error("%s; the network stays, because it has pods", cost)
        elif networks:
            for network_id in networks:
                self._client.delete_network(network_id)
            self._rolled_back, self._is_coming_back = f"{cost}, so it was rolled back", True
            log.error("%s; %s", self._rolled_back, _REMEDY)
        self._keep(None)

    def _keep(self, before: _Before | None) -> None:
        if before is None:
            files.remove(self._path)
        elif before != self._before:
            document = before._asdict() | {"addresses": list(map(str, before.addresses))}
            files.replace(self._path, json.dumps(document, indent=1).encode(), 0o644, durable=True)
        self._before = before


def _load(path: str) -> _Before | None:
    try:
        if (content := files.read(path)) is None:
            return None
        saved = Field(text.parse_json(content, "it"))
        if not (addresses := [each.address() for each in saved["addresses"].items()]):
            raise saved["addresses"].error("there are none")
        ifindex, mtu, switch_mtu = (
            saved[key].required().number(0, 2**32 - 1) for key in ("ifindex", "mtu", "switch_mtu")
        )
        names = saved["network"].required().text(), saved["adapter"].text()
        return _Before(*names, ifindex, addresses, mtu, switch_mtu, saved["is_on_trial"].flag())
    except (OSError, CniError) as error:
        log.warning("the adapter's settings cannot be restored from %s: %s", path, error)
        return None
