"""One pass: make the OS, this node's lease and subnet.env agree with the leases."""

import logging
import os
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from cni import files
from cni.cleanup import attempt_all
from cni.subnet_env import SubnetEnv
from flannel.errors import FlannelError, SetupError
from flannel.lease import BACKEND_TYPE, Backend, Lease, Store, Update, VtepData, published_mac
from flannel.netconf import NetConf
from flannel.peers import PeerTable

log = logging.getLogger(__name__)


class Settings(NamedTuple):
    node: str
    config: NetConf
    public_ip: IPv4Address
    subnet_file: str
    ip_masq: bool


class Reconciler:
    def __init__(self, settings: Settings, store: Store, backend: Backend) -> None:
        self._settings, self._store, self._backend = settings, store, backend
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
        own, subnet = self._own_lease()
        mac = self._backend.prepare(subnet, published_mac(own), force_mac=self._store.is_read_only)
        # One peer that the OS refuses must not keep this node from coming up, nor the reverse.
        attempt_all([lambda: self._sync_peers(subnet), lambda: self._come_up(subnet, mac)])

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
        if own.subnet.prefixlen > 30:
            raise SetupError(f"{node}'s podCIDR {own.subnet} is too small for a gateway and a pod")
        return own, own.subnet

    def _sync_peers(self, subnet: IPv4Network) -> None:
        peers = self._table.peers(subnet)
        if writes := self._backend.sync(peers):
            log.info("peers programmed: %d, writes made: %d", len(peers), writes)

    def _come_up(self, subnet: IPv4Network, mac: bytes) -> None:
        settings = self._settings
        data = VtepData(settings.config.vni, mac).render()
        lease = Lease(subnet, settings.public_ip, BACKEND_TYPE, data)
        if lease != self._leases[settings.node]:
            self._store.publish(lease)
            self._leases[settings.node] = lease
            log.info("published %s at %s, %s", subnet, lease.public_ip, mac.hex(":"))
        env = SubnetEnv([settings.config.network], [subnet], self._backend.mtu, settings.ip_masq)
        if files.read(settings.subnet_file) != env.render():
            os.makedirs(os.path.dirname(settings.subnet_file) or ".", exist_ok=True)
            files.replace(settings.subnet_file, env.render(), 0o644, durable=True)
            log.info("wrote %s", settings.subnet_file)
        self._store.announce_ready()
