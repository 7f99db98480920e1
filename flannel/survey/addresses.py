"""host-local's reservations on this node, and whether their pods live."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from cni.config import Address, Field
from cni.ipam import source_vip, store
from cni.plugins import WINDOWS_TYPES, flannel
from cni.request import Owner
from flannel.errors import FlannelError
from flannel.leaks import Ledger
from flannel.reading import reading
from flannel.survey import runtime_cache
from flannel.survey.facts import if_known
from flannel.survey.node import Node

State = Literal["live", "leaked", "in progress", "source VIP", "unknown"]

_WITH_VETHS = ("bridge", "ptp", *WINDOWS_TYPES)


class Reservation(NamedTuple):
    network: str
    address: Address
    owner: Owner
    pod: str
    state: State

    def to_json(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "address": str(self.address),
            "container": self.owner.container_id,
            "interface": self.owner.ifname,
            "pod": self.pod,
            "state": self.state,
        }


class Addresses:
    """Of every network, or of just the one named."""

    def __init__(self, node: Node, network: str | None = None) -> None:
        self._node, self._network, self.directory = node, network, node.ipam_dir

    def listed(self) -> list[Reservation]:
        return [each for network in self._networks() for each in self._of(network)]

    def release(
        self, leaked: list[Reservation], grace: float, on_wait: Callable[[float], None]
    ) -> list[Reservation]:
        """Free those that are still leaked once they are `grace` seconds old, and return them."""
        if (wait := min(grace, grace - min(map(self._age, leaked), default=grace))) > 0:
            on_wait(wait)
            time.sleep(wait)
        freed = {
            network: self._ledger(network).release(
                {each.address: each.owner for each in leaked if each.network == network}
            )
            for network in {each.network for each in leaked}
        }
        return [each for each in leaked if each.address in freed[each.network]]

    def _networks(self) -> list[str]:
        with reading(self.directory), suppress(FileNotFoundError):
            found = sorted(each.name for each in os.scandir(self.directory) if each.is_dir())
            if self._network is None:
                return found
            if self._network in found:
                return [self._network]
        if self._network is not None:
            raise FlannelError(f"{self.directory} has no network {self._network!r}")
        return []

    def _ledger(self, network: str) -> Ledger:
        return Ledger(self.directory, network, partial(self._node.system.liveness, network))

    def _of(self, network: str) -> list[Reservation]:
        ledger, cached = self._ledger(network), runtime_cache.attachments(network)
        owners, found = ledger.owners(), []
        idle, busy = ledger.orphans(owners)
        for address in sorted(owners, key=lambda each: (each.version, int(each))):
            owner = owners[address]
            state: State = "source VIP" if source_vip.is_owner(owner) else "live"
            if address in busy:
                state = "in progress"
            elif address in idle:
                state = "leaked" if self._would_show(network, address, owner) else "unknown"
            pod = cached.get(owner.container_id, runtime_cache.Attachment()).pod
            found.append(Reservation(network, address, owner, pod, state))
        return found

    def _would_show(self, network: str, address: Address, owner: Owner) -> bool:
        """Whether we would see the pod if it lived. On Linux that takes a veth."""
        if self._node.client:
            return True
        if self._is_elsewhere:
            return False
        if record := record_of(self._node, network, owner):
            return record["type"].value in _WITH_VETHS
        if if_known(lambda: self._node.conflist["name"].value) == network:
            first = self._node.plugin
            attacher = first["delegate"] if first["type"].value == "flannel" else first
            return attacher["type"].text("bridge") in _WITH_VETHS
        env = if_known(lambda: self._node.env)
        return env is not None and any(address in each for each in env.networks)

    @cached_property
    def _is_elsewhere(self) -> bool:
        """A container that has the node's files and a network of its own would see no pod."""
        address, adapters = self._node.daemon.address, self._node.system.host.adapters()
        return address is not None and all(address not in each.addresses for each in adapters)

    def _age(self, reservation: Reservation) -> float:
        with suppress(FileNotFoundError):
            files = store.Store(os.path.join(self.directory, reservation.network))
            return time.time() - files.reserved_at(reservation.address)
        return float("inf")


def record_of(node: Node, network: str, owner: Owner) -> Field:
    """The config that the flannel plugin gave this pod's delegate. Unset if there is none."""
    directory = node.plugin["dataDir"].text(flannel.DEFAULT_DIRECTORY)
    with suppress(OSError):
        record = flannel.load_record(os.path.join(directory, owner.container_id))
        if record["name"].value == network:
            return record
    return Field(None)
