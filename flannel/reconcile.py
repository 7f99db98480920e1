"""One pass: make the OS, this node's lease and subnet.env agree with the leases."""

import logging
import os
import time
from collections import deque
from ipaddress import IPv4Network
from typing import Any, NamedTuple

from cni import files
from cni.cleanup import attempt_all
from cni.subnet_env import SubnetEnv
from flannel.errors import FlannelError, SetupError
from flannel.lease import Backend, Lease, Store, Update, lease_for, published_mac
from flannel.netconf import NetConf
from flannel.peers import PeerTable
from flannel.reading import LONGEST_PREFIX
from flannel.underlay import Underlay, refreshed
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_PUBLICATIONS, _IN_SECONDS = 3, 30


class Settings(NamedTuple):
    node: str
    config: NetConf
    subnet_file: str
    ip_masq: bool


class Reconciler:
    def __init__(
        self, settings: Settings, underlay: Underlay, store: Store, backend: Backend
    ) -> None:
        self._settings, self._underlay = settings, underlay
        self._store, self._backend = store, backend
        self._published_at: deque[float] = deque(maxlen=_MOST_PUBLICATIONS)
        self._leases: dict[str, Lease] = {}
        self._table = PeerTable(settings.config)

    def observe(self, update: Update) -> bool:
        """Returns whether any lease changed. Most updates are heartbeats, which change none."""
        gone = dict.fromkeys(self._leases) if update.is_complete else {}
        changed = {
            node: lease
            for node, lease in {**gone, **update.leases}.items()
            if lease != self._leases.get(node)
        }
        for node, lease in changed.items():
            if lease is None:
                del self._leases[node]
            else:
                self._leases[node] = lease
        self._table.update({n: lease for n, lease in changed.items() if n != self._settings.node})
        return bool(changed)

    def reconcile(self) -> None:
        """Call only after a complete listing, since it prunes whatever no lease explains."""
        lease, subnet = self._own_lease()
        mac, is_fixed = published_mac(lease), self._store.is_read_only
        try:
            mac = self._backend.prepare(self._underlay, subnet, mac, force_mac=is_fixed)
        except Exception:
            self._underlay = refreshed(self._underlay)
            raise
        own = Peer(subnet, self._underlay.public_ip, mac)
        # One peer that the OS refuses must not keep this node from coming up, nor the reverse.
        attempt_all([lambda: self._sync_peers(own), lambda: self._come_up(own)])

    def status(self) -> dict[str, Any]:
        node, config = self._settings.node, self._settings.config
        own = self._leases.get(node)
        return {
            "node": node,
            "backend": config.backend,
            "network": config.name,
            "subnet": str(own.subnet or "") if own else "",
            "peers": self._table.status(),
            **self._backend.status(),
        }

    def _own_lease(self) -> tuple[Lease, IPv4Network]:
        node, network = self._settings.node, self._settings.config.network
        own = self._leases.get(node)
        if own is None:
            raise FlannelError(f"waiting for the node {node!r} to exist; is NODE_NAME right?")
        if own.subnet is None:
            hint = "kube-controller-manager needs --allocate-node-cidrs and --cluster-cidr"
            raise FlannelError(f"waiting for the node {node} to get an IPv4 podCIDR; {hint}")
        if not own.subnet.subnet_of(network):
            raise SetupError(f"{node}'s podCIDR {own.subnet} is outside the Network {network}")
        if own.subnet.prefixlen > LONGEST_PREFIX:
            raise SetupError(f"{node}'s podCIDR {own.subnet} is too small for a gateway and a pod")
        if (address := self._underlay.address) in own.subnet:
            raise SetupError(f"{node}'s podCIDR {own.subnet} holds the host's address {address}")
        if not self._settings.config.is_vxlan and self._underlay.public_ip != address:
            public_ip = self._underlay.public_ip
            raise SetupError(f"host-gw cannot cross NAT, and {public_ip} is not {address}")
        return own, own.subnet

    def _sync_peers(self, own: Peer) -> None:
        peers = self._table.peers(own, self._underlay.address)
        if writes := self._backend.sync(peers):
            log.info("peers programmed: %d, writes made: %d", len(peers), writes)

    def _come_up(self, own: Peer) -> None:
        self._publish(own)
        self._backend.prepare_for_pods(own.subnet)
        settings = self._settings
        mtu = settings.config.pod_mtu(self._underlay.mtu)
        env = SubnetEnv([settings.config.network], [own.subnet], mtu, settings.ip_masq)
        if files.read(settings.subnet_file) != env.render():
            os.makedirs(os.path.dirname(settings.subnet_file) or ".", exist_ok=True)
            files.replace(settings.subnet_file, env.render(), 0o644, durable=True)
            log.info("wrote %s", settings.subnet_file)
        self._store.announce_ready()

    def _publish(self, own: Peer) -> None:
        node = self._settings.node
        lease, stored = lease_for(own, self._settings.config), self._leases[node]
        if lease == stored:
            return
        # Two daemons with one name would otherwise overwrite each other as fast as they can.
        recent = sum(time.monotonic() - at < _IN_SECONDS for at in self._published_at)
        if recent == _MOST_PUBLICATIONS:
            message = f"{node}'s lease keeps being overwritten, now with the IP {stored.public_ip}"
            raise FlannelError(f"{message}; does another flanneld have this NODE_NAME?")
        self._store.publish(lease)
        self._published_at.append(time.monotonic())
        self._leases[node] = lease
        log.info("published %s", own)
