"""Whether pods live, by the node's veths."""

import os
from functools import cached_property

from cni.attach import linux_rules
from cni.attach.linux_pod import Liveness, Names
from cni.config import Address
from cni.endpoint import LinuxLink
from cni.leaks.ledger import State
from cni.leaks.traces import Holder
from cni.plugin_types import WINDOWS_TYPES
from cni.request import Owner
from vxlan import links, veths
from vxlan.firewall import iptables, portmap
from vxlan.links import Link
from vxlan.netlink import Socket

_WITH_VETHS = ("bridge", "ptp", *WINDOWS_TYPES)


class LinuxPods:
    """Tells live pods from dead ones by their veths, and removes dead pods' rules."""

    def __init__(self) -> None:
        self._in_use: set[Address] = set()

    def states(self, network: str, holders: list[Holder]) -> dict[str, State]:
        with Socket() as socket:
            node = _Node(socket, network, holders)
            states = {holder.container: node.state(holder) for holder in holders}
            if "leaked" in states.values():
                self._in_use = set(node.veth_by_address)
            return states

    def clear(self, network: str, pod: Holder) -> None:
        for owner in pod.owners:
            held = [address for address, its in pod.reservations.items() if its == owner]
            # Another network's pod may have the address by now, and its flows must stay.
            linux_rules.remove(network, owner, set(held) - self._in_use)
        portmap.remove(network, pod.container)
        if not pod.marked and pod.record["ipMasq"].value:  # Go's plugin may have added it.
            iptables.run(iptables.masquerade_removals(network, pod.container))


class _Node:
    """One look at the links. Ours are known by name; the others are looked into only if need be."""

    def __init__(self, socket: Socket, network: str, holders: list[Holder]) -> None:
        self._socket, self._network, self._holders = socket, network, holders
        self._liveness = Liveness(socket)
        self._links = {link.name: link for link in links.every(socket)}
        self._veths = {name for name, link in self._links.items() if link.kind == "veth"}

    def state(self, holder: Holder) -> State:
        if self._veths_of(holder) or self._is_behind_another_veth(holder):
            return "live"
        # A path under /proc names a process ID, which another process may have by now.
        paths = (path for path in holder.cached.namespaces if not path.startswith("/proc/"))
        if any(map(os.path.exists, paths)):
            return "live"
        if holder.marked:
            return "leaked"
        if not self._had_a_veth(holder) or self._may_have_a_stray_veth(holder):
            return "unknown"
        return "leaked"

    def _veths_of(self, holder: Holder) -> set[str]:
        ours = {Names(self._network, owner).veth for owner in holder.owners}
        return (ours | holder.cached.host_links) & self._veths

    def _is_behind_another_veth(self, holder: Holder) -> bool:
        if holder.marked:
            keys = (Names(self._network, owner).key for owner in holder.owners)
            return any(self._liveness.is_live(key, holder.reservations.keys) for key in keys)
        return any(address in self.veth_by_address for address in holder.reservations)

    def _had_a_veth(self, holder: Holder) -> bool:
        """Whether the pod was attached by a veth. A macvlan or ipvlan leaves no trace here."""
        if holder.record:
            return holder.record["type"].value in _WITH_VETHS
        if holder.cached.has_interface:
            return any(name.startswith("veth") for name in holder.cached.host_links)
        return True  # Its saved config is torn, which takes a power cut.

    def _may_have_a_stray_veth(self, holder: Holder) -> bool:
        """Whether a veth that no pod accounts for could be this pod's.

        Go's veths have random names, and gVisor takes the address off the pod's end.
        """
        if holder.cached.host_links:
            return False
        bridge = self._links.get(str(holder.record["bridge"].value or LinuxLink().bridge))
        master = bridge.ifindex if bridge else None
        if holder.record["type"].value == "ptp":
            master = 0
        reserved = {address for each in self._holders for address in each.reservations}
        mark = Names(self._network, Owner("", "")).mark
        for link, addresses in self._strays.items():
            if link.alias == mark and not holder.reservations:  # Its interface may not be eth0.
                return True
            if link.master == master and link.name.startswith("veth") and not link.alias:
                is_anothers = addresses if holder.reservations else addresses & reserved
                if not is_anothers:
                    return True
        return False

    @cached_property
    def _strays(self) -> dict[Link, set[Address]]:
        """The veths whose names no holder explains, with the addresses behind them."""
        # Before 4.20 the kernel answers with the node's own addresses.
        own = links.held_addresses(self._socket)
        names = self._veths.difference(*map(self._veths_of, self._holders))
        found = (self._links[name] for name in names)
        return {link: veths.addresses_behind(self._socket, link) - own for link in found}

    @cached_property
    def veth_by_address(self) -> dict[Address, str]:
        """The name of the veth that leads to each address.

        Every veth counts, since a corrupt reservation may belong to a pod that is known by name.
        """
        return {
            address: name
            for name in self._veths
            for address in veths.addresses_behind(self._socket, self._links[name])
        }
