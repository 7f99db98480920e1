"""host-local's reservations on this node, and whether their pods live."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from cni import leaks, saved_config
from cni.config import Address, Field
from cni.ipam import known_stores, source_vip, store
from cni.ipam.known_stores import Location
from cni.leaks import ledger
from cni.leaks.ledger import Ledger
from cni.leaks.traces import Holder
from cni.request import Owner
from flannel.backends.sweep import locations
from flannel.errors import FlannelError
from flannel.inputs.reading import reading
from flannel.tools.survey.node import NodeSurvey
from vxlan import links
from vxlan.netlink import Socket

State = ledger.State | Literal["source VIP"]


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

    def __init__(self, node: NodeSurvey, network: str | None = None) -> None:
        self._node, self._network, self.directory = node, network, node.ipam_dir

    def listed(self) -> list[Reservation]:
        found: dict[tuple[str, Address], Reservation] = {}
        for each in self._ledgers():
            for reservation in self._of(each):
                # A store is read once for each directory of saved configs; one has the proof.
                key = (each.location.store, reservation.address)
                if key not in found or found[key].state == "unknown":
                    found[key] = reservation
        return _sorted(list(found.values()))

    def release(self, grace: float, on_wait: Callable[[float], None]) -> list[Reservation]:
        """Remove the dead pods once they are `grace` seconds old. Returns what they held."""
        leaked = {each: each.leaked() for each in self._ledgers() if self._sees_pods(each)}
        ages = (each.age(pod) for each, pods in leaked.items() for pod in pods)
        if (wait := grace - min(ages, default=grace)) > 0:
            on_wait(wait)
            time.sleep(wait)
        return _sorted(
            [
                reservation
                for each, pods in leaked.items()
                for pod in each.remove(pods)
                for reservation in _reservations(each.location, pod, "leaked")
            ]
        )

    def _ledgers(self) -> list[Ledger]:
        names = []
        with reading(self.directory), suppress(FileNotFoundError):
            names = [each.name for each in os.scandir(self.directory) if each.is_dir()]
        directory, saved = os.path.abspath(self.directory), _saved_directory(self._node)
        found = {Location(name, directory, os.path.abspath(saved)) for name in names}
        found.update(locations(self._node.subnet_file, directory, ()))
        if self._network is not None:
            found = {each for each in found if each.network == self._network}
            if not found:
                raise FlannelError(f"{self.directory} has no network {self._network!r}")
        return [Ledger(each, leaks.system(self._node.client)) for each in sorted(found)]

    def _of(self, pods: Ledger) -> list[Reservation]:
        location, found = pods.location, []
        for holder, state in pods.survey():
            is_in_doubt = state == "leaked" and not self._sees_pods(pods)
            found += _reservations(location, holder, "unknown" if is_in_doubt else state)
        for address, owner in store.Store(location.store).owners().items():
            if source_vip.is_owner(owner):
                found.append(Reservation(location.network, address, owner, "", "source VIP"))
        return found

    def _sees_pods(self, pods: Ledger) -> bool:
        """A container that has the node's files and a network of its own would see no pod."""
        is_here = known_stores.is_attached_here(pods.location)
        return self._looks_like_the_node if is_here is None else is_here

    @cached_property
    def _looks_like_the_node(self) -> bool:
        """For a store that does not say where its pods are, as when Go's plugins added them."""
        if self._node.client:
            return True
        if address := self._node.daemon.address:
            return any(address in each.addresses for each in self._node.system.host.adapters())
        if os.path.exists(self._node.subnet_file):
            return True
        with Socket() as socket:  # A bridge outlives its pods.
            return any(link.kind == "bridge" for link in links.every(socket))


def record_of(node: NodeSurvey, network: str, owner: Owner) -> Field:
    """The config that the flannel plugin gave this pod's delegate. Unset if there is none."""
    with suppress(OSError):
        record = saved_config.load_record(os.path.join(_saved_directory(node), owner.container_id))
        if record["name"].value == network:
            return record
    return Field(None)


def _saved_directory(node: NodeSurvey) -> str:
    return node.plugin["dataDir"].text(saved_config.DEFAULT_DIRECTORY)


def _reservations(location: Location, holder: Holder, state: State) -> list[Reservation]:
    return [
        Reservation(location.network, address, owner, holder.cached.pod, state)
        for address, owner in holder.reservations.items()
    ]


def _sorted(found: list[Reservation]) -> list[Reservation]:
    return sorted(found, key=lambda each: (each.network, each.address.version, int(each.address)))
