"""One pass: make the OS, this node's lease and subnet.env agree with the leases."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from cni import files, nat_exceptions
from cni.cleanup import attempt_all
from cni.subnet_env import SubnetEnv
from flannel.backends.underlay import Underlay
from flannel.daemon.family import Attachment, Family
from flannel.daemon.live_config import LiveConfig
from flannel.daemon.publisher import Publisher
from flannel.errors import FlannelError
from flannel.model.lease import Lease, Update
from flannel.model.options import Options
from flannel.stores.following import LeaseTable
from flannel.stores.interface import Store
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_NAMED = 100  # In the status document, which stays small.


class Reconciler:
    """Holds the known leases, and runs the passes that bring every family in line with them."""

    def __init__(
        self,
        node: str,
        store: Store,
        families: list[Family],
        options: Options,
        live: LiveConfig | None = None,
    ) -> None:
        self.live = live
        self.node, self._store, self.families, self._options = node, store, families, options
        self.publisher = Publisher(store, node)
        self.on_own_lease: Callable[[], None] = lambda: None  # Called before anything is written.
        self._last_own: Lease | None = None
        self._known = LeaseTable()
        self._underlay: Underlay | None = None
        self._is_own_lease_new = True

    @property
    def writes(self) -> int:
        return sum(family.backend.writes for family in self.families)

    def observe(self, update: Update) -> bool:
        """Returns whether any lease changed."""
        changed = self._known.apply(update)
        if update.is_complete or self.node in update.leases:
            self.publisher.note_update()
        self._is_own_lease_new |= self.node in changed
        for family in self.families:
            family.table.update({n: lease for n, lease in changed.items() if n != self.node})
        return bool(changed)

    def reconcile_changes(self) -> bool:
        """Program the leases that have changed since the last comparison began, and no others.

        Returns False if a full pass is needed.
        """
        return not self._is_own_lease_new and all(f.sync_changed_peers() for f in self.families)

    def reconcile(self, give_way: Callable[[], bool] = lambda: False) -> None:
        """Call only after a complete listing, since it prunes whatever no lease explains.

        A comparison of every peer calls `give_way` between its steps. That may `observe` other
        nodes' leases and `reconcile_changes`, and returns whether any lease had changed.
        """
        if self.live:
            for family, config in zip(self.families, self.live.configs, strict=True):
                family.reconfigure(config)
        lease, loss = self._own_lease()
        prepared: dict[Family, tuple[Attachment, Peer]] = {}

        def program(family: Family) -> None:
            attachment = family.attachment(self.node, lease)
            if family is self.families[0]:
                self._underlay = attachment.underlay
            prepared[family] = (
                attachment,
                family.set_up(attachment, lease, is_fixed=self._store.is_read_only),
            )
            family.sync_peers(*prepared[family], give_way)

        def publish_and_admit_pods() -> None:
            steps = [
                partial(f.backend.prepare_for_pods, own.subnet) for f, (_, own) in prepared.items()
            ]
            if prepared and not loss:
                steps.append(partial(self._publish, lease, prepared))
            attempt_all(steps)
            if loss:
                raise loss
            if len(prepared) == len(self.families):
                self._admit_pods(prepared)

        # No step's trouble holds up another that can do without it.
        attempt_all(
            [*(partial(program, family) for family in self.families), publish_and_admit_pods]
        )

    def status(self) -> dict[str, Any]:
        tables, config = [family.table for family in self.families], self.families[0].config
        own = self._last_own or Lease()
        subnets = (own.claim(family.version).subnet for family in self.families)
        pending = {node for table in tables for node in table.pending}
        faults = {node: each for table in reversed(tables) for node, each in table.faults.items()}
        named = sorted(faults)[:_MOST_NAMED]
        return {
            "node": self.node,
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
                "faults": {node: str(faults[node]) for node in named},
                "faultKinds": {node: faults[node].kind.value for node in named},
                "faultCounts": Counter(sorted(fault.kind.value for fault in faults.values())),
            },
            **self.families[0].backend.status(),
        }

    def _admit_pods(self, prepared: dict[Family, tuple[Attachment, Peer]]) -> None:
        env = SubnetEnv(
            [family.config.network for family in prepared],
            [own.subnet for _, own in prepared.values()],
            min(
                family.config.pod_mtu(attachment.underlay.mtu)
                for family, (attachment, _) in prepared.items()
            ),
            self._options.ip_masq,
        )
        spared = [each for family in prepared for each in family.config.nat_exceptions]
        nat_exceptions.save(self._options.subnet_file, spared)
        if files.read(path := self._options.subnet_file) != env.render():
            files.make_directories(os.path.dirname(path))
            files.replace(path, env.render(), 0o644, durable=True)
            log.info("wrote %s", path)
        self.publisher.announce_ready()

    def _publish(self, stored: Lease, prepared: dict[Family, tuple[Attachment, Peer]]) -> None:
        # A family that is no longer enabled is withdrawn; one that is in trouble stays as it was.
        claims = {v: stored.claim(v)._replace(public_ip=None, backend_data="") for v in (4, 6)}
        claims |= {family.version: stored.claim(family.version) for family in self.families}
        for family, (_, own) in prepared.items():
            claims[family.version] = family.published(own, stored.claim(family.version))
        backend = self.families[0].config.backend
        lease = stored._replace(ipv4=claims[4], ipv6=claims[6], backend_type=backend)
        # Go's daemon drops a dual-stack peer that has one family, and misses the other's arrival.
        if lease != stored and all(lease.claim(f.version).public_ip for f in self.families):
            self.publisher.publish(lease, stored)
            self._note_accepted()

    def _note_accepted(self) -> None:
        if lease := self.publisher.accepted():
            self._known.leases[self.node] = lease

    def _own_lease(self) -> tuple[Lease, FlannelError | None]:
        """The lease to program. If the store has lost it, the last one and what is wrong."""
        self._note_accepted()
        lease, self._is_own_lease_new = self._known.leases.get(self.node), False
        if lease and any(lease.claim(family.version).subnet for family in self.families):
            self.on_own_lease()
            self._last_own = lease
            return lease, None
        if self._last_own:
            lack = "has no podCIDR" if lease else "has been deleted"
            problem = f"the node {self.node!r} {lack}; its running pods keep their network"
            return self._last_own, FlannelError(problem)
        if lease is None:
            raise FlannelError(f"waiting for the node {self.node!r} to exist; is NODE_NAME right?")
        return lease, None
