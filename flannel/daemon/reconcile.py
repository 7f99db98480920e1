"""One pass: make the OS, this node's lease and subnet.env agree with the leases."""

import logging
import os
import time
from collections import deque
from functools import partial, reduce
from typing import Any

from cni import files
from cni.cleanup import attempt_all
from cni.subnet_env import SubnetEnv
from flannel.backends.underlay import Underlay
from flannel.daemon.family import Family, Place
from flannel.errors import FlannelError
from flannel.model.lease import Lease, Update
from flannel.model.options import Options
from flannel.stores.following import LeaseTable
from flannel.stores.interface import Store
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_REPEATS, _IN_SECONDS = 3, 30
_MOST_NAMED = 100  # In the status document, which stays small.


class Reconciler:
    def __init__(self, node: str, store: Store, families: list[Family], options: Options) -> None:
        self._node, self._store, self.families, self._options = node, store, families, options
        self._published: deque[tuple[Lease, float]] = deque(maxlen=_MOST_REPEATS)
        self._known = LeaseTable()
        self._underlay: Underlay | None = None
        self._is_own_lease_new = True

    @property
    def writes(self) -> int:
        return sum(family.backend.writes for family in self.families)

    def observe(self, update: Update) -> bool:
        """Returns whether any lease changed."""
        changed = self._known.apply(update)
        self._is_own_lease_new |= self._node in changed
        for family in self.families:
            family.table.update({n: lease for n, lease in changed.items() if n != self._node})
        return bool(changed)

    def reconcile_changes(self) -> bool:
        """After a pass that succeeded, program the leases that have changed since, and no others.

        False if it takes a whole pass.
        """
        return not self._is_own_lease_new and all(f.sync_changed_peers() for f in self.families)

    def reconcile(self) -> None:
        """Call only after a complete listing, since it prunes whatever no lease explains."""
        lease, self._is_own_lease_new = self._known.leases.get(self._node), False
        if lease is None:
            raise FlannelError(f"waiting for the node {self._node!r} to exist; is NODE_NAME right?")
        ends: dict[Family, tuple[Place, Peer]] = {}

        def program(family: Family) -> None:
            place = family.place(self._node, lease)
            if family is self.families[0]:
                self._underlay = place.underlay
            ends[family] = place, family.set_up(place, lease, is_fixed=self._store.is_read_only)
            attempt_all([partial(family.sync_peers, *ends[family]), family.admit_senders])

        def come_up() -> None:
            steps = [
                partial(f.backend.prepare_for_pods, own.subnet) for f, (_, own) in ends.items()
            ]
            attempt_all([partial(self._publish, lease, ends), *steps] if ends else [])
            if len(ends) == len(self.families):
                self._admit_pods(ends)

        # No step's trouble holds up another that can do without it.
        attempt_all([*(partial(program, family) for family in self.families), come_up])

    def status(self) -> dict[str, Any]:
        tables, config = [family.table for family in self.families], self.families[0].config
        own = self._known.leases.get(self._node, Lease())
        subnets = (own.claim(family.version).subnet for family in self.families)
        pending = {node for table in tables for node in table.pending}
        faults = {node: why for table in reversed(tables) for node, why in table.faults.items()}
        return {
            "node": self._node,
            "backend": config.backend,
            "network": config.name,
            "subnets": [str(subnet) for subnet in subnets if subnet],
            "interface": self._underlay.name if self._underlay else "",
            "address": str(self._underlay.address) if self._underlay else "",
            "peers": {
                "programmed": len(reduce(set.union, (table.programmed for table in tables))),
                "pending": len(pending),
                "faulty": len(faults),
                "pendingNodes": sorted(pending)[:_MOST_NAMED],
                "faults": dict(sorted(faults.items())[:_MOST_NAMED]),
            },
            **self.families[0].backend.status(),
        }

    def _admit_pods(self, ends: dict[Family, tuple[Place, Peer]]) -> None:
        env = SubnetEnv(
            [family.config.network for family in ends],
            [own.subnet for _, own in ends.values()],
            min(family.config.pod_mtu(place.underlay.mtu) for family, (place, _) in ends.items()),
            self._options.ip_masq,
        )
        if files.read(path := self._options.subnet_file) != env.render():
            files.make_directories(os.path.dirname(path))
            files.replace(path, env.render(), 0o644, durable=True)
            log.info("wrote %s", path)
        self._store.announce_ready(self._node)

    def _publish(self, stored: Lease, ends: dict[Family, tuple[Place, Peer]]) -> None:
        # A family that is no longer enabled is withdrawn; one that is in trouble stays as it was.
        claims = {v: stored.claim(v)._replace(public_ip=None, backend_data="") for v in (4, 6)}
        claims |= {family.version: stored.claim(family.version) for family in self.families}
        for family, (_, own) in ends.items():
            claims[family.version] = family.published(own, stored.claim(family.version))
        lease = Lease(claims[4], claims[6], self.families[0].config.backend)
        if lease == stored:
            return
        # Two daemons with one name would otherwise overwrite each other as fast as they can.
        now = time.monotonic()
        if (
            sum(old == lease and now - at < _IN_SECONDS for old, at in self._published)
            == _MOST_REPEATS
        ):
            found = stored.ipv4.public_ip or stored.ipv6.public_ip
            message = f"{self._node}'s lease keeps being overwritten, now with the IP {found}"
            raise FlannelError(f"{message}; does another flanneld have this NODE_NAME?")
        self._store.publish(self._node, lease)
        self._published.append((lease, now))
        self._known.leases[self._node] = lease
        log.info("published %s", " and ".join(str(own) for _, own in ends.values()))
