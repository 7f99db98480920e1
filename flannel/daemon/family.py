"""One address family of this node: its own claim, its interface, its backend and its peers."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cni.cleanup import attempt_all
from cni.config import Prefix
from cni.endpoint import covers
from flannel.backends.interface import Backend
from flannel.backends.underlay import Locator, Underlay
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import has_room
from flannel.model.lease import Claim, Lease, claim_for, published_mac
from flannel.model.netconf import NetConf
from flannel.model.peers import PeerTable
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_THIS_NODE = ""  # No peer has this name.


class Attachment(NamedTuple):
    """This node's subnet, and the interface that leads to its peers."""

    subnet: Prefix
    underlay: Underlay


class Family:
    """Joins one address family's peer table to its backend."""

    def __init__(self, config: NetConf, locator: Locator, backend: Backend) -> None:
        self.config, self.backend, self.table = config, backend, PeerTable(config)
        self.version, self._locator = config.network.version, locator
        self._has_adopted = False
        self._mtu_warning, self._mac = "", b""
        self._synced_for: tuple[Attachment, Peer] | None = None  # None after a failed write.

    def reconfigure(self, config: NetConf) -> None:
        if config != self.config:
            self.config = config
            self.backend.reconfigure(config)

    def attachment(self, node: str, lease: Lease) -> Attachment:
        """Check the lease and choose the interface. This changes nothing in the OS."""
        claim, network = lease.claim(self.version), self.config.network
        if (subnet := claim.subnet) is None:
            hint = "kube-controller-manager needs --allocate-node-cidrs and --cluster-cidr"
            wanted = f"an IPv{self.version} podCIDR"
            raise FlannelError(f"waiting for the node {node} to get {wanted}; {hint}")
        if not covers(network, subnet):
            raise SetupError(f"{node}'s podCIDR {subnet} is outside the Network {network}")
        if not has_room(subnet):
            raise SetupError(f"{node}'s podCIDR {subnet} is too small for a gateway and a pod")
        underlay = self._locator.locate(claim.preferred_ip, claim)
        if (address := underlay.address) in subnet:
            raise SetupError(f"{node}'s podCIDR {subnet} holds the host's address {address}")
        self.config.check_public_ip(underlay.public_ip, address)
        warning = self.config.check_mtu(underlay.name, underlay.mtu)
        if warning and warning != self._mtu_warning:
            log.warning("%s", warning)
        self._mtu_warning = warning
        return Attachment(subnet, underlay)

    def set_up(self, attachment: Attachment, lease: Lease, *, is_fixed: bool) -> Peer:
        """Prepare this node's device. Returns this node as its peers are to see it."""
        claim, (subnet, underlay) = lease.claim(self.version), attachment
        known_mac = published_mac(claim) or self._mac or None  # It may be on its way to the store.
        mac = self._mac = self.backend.prepare(underlay, subnet, known_mac, force_mac=is_fixed)
        own = Peer(subnet, claim.overwrite_ip or underlay.public_ip, mac)
        known = (own.public_ip, underlay.address, *claim.other_addresses)
        self.table.senders.note(_THIS_NODE, {address.packed for address in known})
        return own

    def sync_peers(self, attachment: Attachment, own: Peer, give_way: Callable[[], bool]) -> None:
        """A comparison of every peer calls `give_way`, which may call `sync_changed_peers`."""
        if not self._has_adopted:
            self.table.adopt(self.backend.held_peers)
            self._has_adopted = True
        attempt_all([self._admit_senders, partial(self._program_peers, attachment, own, give_way)])

    def _program_peers(
        self, attachment: Attachment, own: Peer, give_way: Callable[[], bool]
    ) -> None:
        is_in_step = self._synced_for == (attachment, own) and self._replace_changed_peers()
        if not is_in_step or self.backend.needs_sync():
            peers, before = self.table.peers(own, attachment.underlay.address), self.backend.writes
            self._synced_for = attachment, own
            try:
                self.table.note_unreachable(self.backend.sync(peers, give_way))
            except BaseException:
                self._synced_for = None
                raise
            self._log_writes(before)
        if self._synced_for:
            self.backend.retire(own.subnet, self.table.awaited())

    def sync_changed_peers(self) -> bool:
        """Program only the peers that changed. Return False if a full sync is needed."""
        self._admit_senders(only_changed=True)
        return self._synced_for is not None and self._replace_changed_peers()

    def _replace_changed_peers(self) -> bool:
        synced_for, self._synced_for = self._synced_for, None
        changes, before = self.table.changes(), self.backend.writes
        if changes is None or (any(changes) and not self.backend.replace(*changes)):
            return False
        self._log_writes(before)
        self._synced_for = synced_for
        return True

    def _admit_senders(self, *, only_changed: bool = False) -> None:
        """Before the routes, so that a peer that we can send to can also answer."""
        changed = self.table.senders.take_changed()
        self.backend.admit(self.table.senders.addresses, changed if only_changed else None)

    def _log_writes(self, before: int) -> None:
        if writes := self.backend.writes - before:
            log.info("peers programmed: %d, writes made: %d", len(self.table.programmed), writes)

    def published(self, own: Peer, stored: Claim) -> Claim:
        claim = claim_for(own, self.config)
        return stored._replace(public_ip=claim.public_ip, backend_data=claim.backend_data)
