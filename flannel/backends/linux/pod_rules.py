"""Keeps live pods' nftables rules as their ADDs wrote them, and removes those of dead pods."""

import logging
import time
from contextlib import suppress
from typing import NamedTuple

from cni.attach import linux_flows, linux_table
from cni.attach.linux_records import Record
from cni.attach.linux_table import PodTable
from vxlan.firewall import pod_nat
from vxlan.firewall.nftables_elements import outside_changes
from vxlan.firewall.pod_nat import Entry
from vxlan.netlink import Socket

log = logging.getLogger(__name__)

_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 50, 0.02


class Drift(NamedTuple):
    dead: set[str]
    damaged: list[Record]
    strays: list[Entry]  # Map entries that no pod asked for.
    in_shared_chains: bool


class PodRules:
    """Looks after the pods of every network and family, since they share one table.

    A live pod that has no record is left as it is.
    """

    def __init__(self) -> None:
        self._is_suspect = True
        # What the last comparison that found nothing wrong depended on, and the pods that it saw.
        self._compared: tuple[object, set[str]] = None, set()

    def ensure(self) -> int:
        """Returns the number of writes. Asks the kernel only after `have_drifted` has said so."""
        if not self._is_suspect or not self.have_drifted():
            return 0
        # A plugin that hangs with the lock must not hold up the peers. A later pass tries again.
        for _ in range(_LOCK_ATTEMPTS):
            with suppress(BlockingIOError), linux_table.locked(wait=False) as table:
                return _repair(table)
            time.sleep(_LOCK_PAUSE_SECONDS)
        return 0

    def have_drifted(self) -> bool:
        """Takes no lock, so an ADD or a DEL that is under way can look like drift."""
        is_whole = False
        with suppress(OSError):  # The pass will meet it too, and report it.
            is_whole = self._is_whole()
        self._is_suspect = not is_whole
        return not is_whole

    def _is_whole(self) -> bool:
        last, pods = self._compared
        with Socket() as socket:
            basis = outside_changes(), pod_nat.node_addresses(socket) if pods else None
        if basis == last:
            return not linux_table.dead_among(pods)
        table = PodTable()
        if any(_drift(table)):
            return False
        self._compared = basis, table.pods()
        return True


def _drift(table: PodTable) -> Drift:
    pods = table.pods()
    dead = linux_table.dead_among(pods)
    # Of two pods with one host port the later one in this list wins, as it did with base chains.
    live = [key for key in (*table.records.pods(), *table.unconverted) if key not in dead]
    records = {key: record for key in live if (record := table.record(key))}
    wanted = {entry for record in records.values() for entry in record.nat.entries()}
    unrecorded = pods - dead - records.keys()
    strays = [
        entry
        for entry, chain in table.entries.items()
        if entry not in wanted and pod_nat.key_of(chain) not in unrecorded
    ]
    in_shared_chains = bool(records and table.stale_shared_chains())
    return Drift(dead, table.damaged(records.values()), strays, in_shared_chains)


def _repair(table: PodTable) -> int:
    drift = _drift(table)
    if not any(drift):
        return 0
    gone = [record.nat for key in drift.dead if (record := table.record(key))]
    table.change(remove=drift.dead, write=drift.damaged, strays=drift.strays)
    if drift.in_shared_chains and not drift.damaged:
        table.restore_shared_chains()
    counts = len(drift.damaged), len(drift.dead)
    log.info("pods' nftables rules: rewrote those of %d, and removed those of %d dead", *counts)
    # Flows that began while a rule was wrong would stay wrong.
    restored = [record.nat for record in drift.damaged if record.fingerprint]
    if drift.in_shared_chains:
        records = filter(None, map(table.records.load, table.records.pods()))
        converted = {record.nat.key for record in drift.damaged if not record.fingerprint}
        restored = [record.nat for record in records if record.nat.key not in converted]
    try:
        linux_flows.forget_host_port_flows(gone, pod_nat.PROTOCOLS)
        linux_flows.forget_host_port_flows(restored, [linux_flows.UDP])
    except OSError as error:
        log.warning("old clients of host ports may not reach the right pod: %s", error)
    return 1
