"""Which bridge ports lead to pods that no policy isolates.

The address of a multicast, broadcast or link-local packet names no pod, and only the bridge's own
hooks see the ports. So a table there marks such a packet if its ports are open. The main table
drops the others, and so it drops them all if this table is missing.
"""

import logging

from flannel.policy import addresses, linux_rules
from flannel.policy.model import DIRECTIONS, Wanted
from vxlan import links, veths
from vxlan.firewall.nftables import Chain, Set, Table
from vxlan.firewall.nftables_state import Snapshot
from vxlan.netlink import Socket

log = logging.getLogger(__name__)


class OpenPorts:
    def __init__(self) -> None:
        self._table = Table(linux_rules.TABLE, "bridge")
        self._behind: dict[str, tuple[int, list[int]]] = {}  # Each link's index and addresses.
        self._written: tuple[dict[str, Chain], dict[str, Set]] | None = None
        self._snapshot: Snapshot | None = None
        self._has_warned = False
        self.is_due = True  # Whether the next `apply` looks for the ports of new pods.

    def apply(self, wanted: Wanted) -> bool:
        """Return whether it wrote."""
        if self.is_due:
            self._look(wanted)
        ports: dict[str, set[str]] = {direction: set() for direction in DIRECTIONS}
        for ifindex, held in self._behind.values():
            pods = [wanted.pods[address] for address in held if address in wanted.pods]
            for direction in DIRECTIONS:
                if pods and all(getattr(pod, direction) is None for pod in pods):
                    ports[direction].add(str(ifindex))
        sets = {f"open-{way}": Set("type iface_index;", ports[way]) for way in DIRECTIONS}
        chains = linux_rules.port_chains(wanted.subnets)
        if (chains, sets) == self._written:
            return False
        afresh = [] if self._written else [f"{v} table {self._table}" for v in ("add", "delete")]
        self._written = self._snapshot = None
        try:
            self._table.run([*afresh, *self._table.definitions(chains, sets)])
        except OSError as error:
            if self._table.exists():
                raise
            if not self._has_warned:  # Such as on a kernel without nftables' bridge family.
                log.warning("no multicast or broadcast will pass between pods: %s", error)
            self._written, self._has_warned = (chains, sets), True
            return False
        self._written, self._snapshot = (chains, sets), self._table.snapshot(chains, sets)
        return True

    def is_intact(self) -> bool:
        if self._written and self._snapshot not in (None, self._table.snapshot(*self._written)):
            self._written = None
        return self._written is not None

    def remove(self) -> None:
        self._written = None
        if self._table.exists():
            self._table.run([f"delete table {self._table}"])

    def _look(self, wanted: Wanted) -> None:
        self.is_due = False
        names = veths.link_names()
        self._behind = {
            name: port
            for name, port in self._behind.items()
            if name in names and any(address in wanted.pods for address in port[1])
        }
        found = {address for _, held in self._behind.values() for address in held}
        if found >= wanted.pods.keys():
            return
        with Socket() as socket:
            for name in names - self._behind.keys():
                if (link := links.find(socket, name)) and link.master:
                    held = veths.addresses_behind(socket, link)
                    self._behind[name] = link.ifindex, [*map(addresses.number, held)]
