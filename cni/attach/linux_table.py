"""The pods' nftables table and the pods' records, compared and changed together."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial

from cni import files
from cni.attach import linux_localnet
from cni.attach.linux_pod import Liveness
from cni.attach.linux_records import Record, Records
from cni.config import Address
from vxlan.firewall import pod_base_chains, pod_nat
from vxlan.firewall.expressions import JUMP
from vxlan.firewall.nftables_batch import Batch
from vxlan.firewall.nftables_state import ACCEPT, Element, parse_hook, parse_policy
from vxlan.firewall.pod_nat import GUARD, HOOKS, POD_TABLE, Chains, Entry, PodNat
from vxlan.netlink import NETFILTER, Refusal, Socket


class PodTable:
    """One look at the table, which serves for one `change`.

    The kernel says whose rules there are, so removal needs no record. A record says what a pod's
    rules should be.
    """

    def __init__(self, socket: Socket | None = None) -> None:
        self._table, self.records = POD_TABLE._replace(socket=socket), Records()
        self._chains = self._table.raw_chains()
        self._base_chains = pod_base_chains.among(self._chains)

    @cached_property
    def entries(self) -> dict[Entry, str]:
        return pod_nat.entries_in(self._table)

    @cached_property
    def unconverted(self) -> dict[str, Record]:
        """The pods that still have base chains of their own, and no record, oldest first."""
        keys = set(self._base_chains.values()) - self.recorded
        pods = pod_base_chains.read(self._table, keys) if keys else []
        return {p.key: Record(p, f"the pod at {p.addresses[0].ip}") for p in pods}

    @cached_property
    def unrecorded(self) -> dict[str, Record]:
        """The pods in the maps whose records are lost, with as much as the maps tell."""
        entries: dict[str, list[Entry]] = {key: [] for key in self._in_maps - self.recorded}
        if entries:
            for entry, chain in self.entries.items():
                entries.get(pod_nat.key_of(chain) or "", []).append(entry)
        pods = (pod_nat.from_entries(*each) for each in entries.items())
        return {p.key: Record(p, f"the pod at {p.addresses[0].ip}") for p in pods if p.addresses}

    @cached_property
    def recorded(self) -> set[str]:
        return self.records.pods()

    @cached_property
    def _in_maps(self) -> set[str]:
        return {key for name in self._chains if (key := pod_nat.key_of(name))}

    def pods(self) -> set[str]:
        """Every pod that has rules or a record."""
        return self._in_maps | set(self._base_chains.values()) | self.recorded

    def record(self, key: str) -> Record | None:
        return self.records.load(key) or self.unconverted.get(key)

    def holders(self, addresses: Collection[Address]) -> set[str]:
        """The pods whose rules are for any of these addresses."""
        taken = self._held_among([pod_nat.address_entry(address) for address in addresses])
        keys = {key for chain in taken.values() if (key := pod_nat.key_of(chain))}
        for key, record in self.unconverted.items():
            if any(address.ip in addresses for address in record.nat.addresses):
                keys.add(key)
        return keys

    def damaged(self, records: Collection[Record]) -> list[Record]:
        """The records whose rules or map entries are no longer as they were written."""
        held = self._rules_in([n for each in records for n in pod_nat.chain_names(each.nat.key)])
        doubled = set(self._base_chains.values())
        # Among pods that had base chains, two may have one host port. Either one may keep it.
        wanted = {each for record in records for each in record.nat.entries().items()}
        in_place = {entry for entry, chain in self.entries.items() if (entry, chain) in wanted}
        return [
            record
            for record in records
            if record.fingerprint != _fingerprint(record.nat.chains(), held)
            or not record.nat.entries().keys() <= in_place
            or record.nat.key in doubled
        ]

    def stale_shared_chains(self) -> Chains:
        """The chains that all pods share, unless the kernel has them as they should be."""
        with Socket() as socket:
            chains = pod_nat.shared_chains(pod_nat.node_addresses(socket))
        is_whole = (
            all(self._is_hooked(name) and self._accepts(name) for name in chains)
            and not self._table.is_dormant()
            and self.records.shared_fingerprint() == _fingerprint(chains, self._rules_in(chains))
        )
        return {} if is_whole else chains

    def change(
        self,
        *,
        remove: Collection[str] = (),
        write: Collection[Record] = (),
        strays: Collection[Entry] = (),
    ) -> None:
        """Remove some pods' rules and replace others', in one transaction. Needs the lock."""
        keys, batch = self.pods(), Batch(self._table)
        # Records first: whatever stops us, no removed pod is restored and no old pod is forgotten.
        for key in remove:
            self.records.remove(key)
        for record in write:
            if record.nat.key in self._base_chains.values():
                self.records.save(record)
        if not write and keys <= set(remove):
            self._remove_table()
            return
        self._add_removals(batch, remove, [record.nat for record in write], strays)
        with self._anew_if_refused(remove, write):
            if write:
                self._write(batch, write)
            else:
                batch.commit()

    def restore_shared_chains(self) -> None:
        with self._anew_if_refused((), ()):
            self._write(Batch(self._table), [])

    def _remove_table(self) -> None:
        """Its chains would keep connection tracking busy. While route_localnet is on, one stays."""
        linux_localnet.close(self.records)
        if self._table.exists():
            batch = Batch(self._table)
            batch.delete_table()
            if self.records.localnet_links():
                batch.add_table()
                batch.replace_chains({GUARD: pod_nat.shared_chains(None)[GUARD]}, HOOKS)
            batch.commit()

    @contextmanager
    def _anew_if_refused(
        self, removed: Collection[str], written: Collection[Record]
    ) -> Iterator[None]:
        """Replace the whole table if something in it is in the way, such as another's jump."""
        try:
            yield
        except Refusal:
            others = self.pods() - {*removed, *(record.nat.key for record in written)}
            others -= dead_among(others)
            kept = [record for key in sorted(others) if (record := self.record(key))]
            if len(kept) < len(others):  # A live pod with no record would lose its rules.
                raise
            for key in others & self.unconverted.keys():
                self.records.save(self.unconverted[key])
            batch, self._chains = Batch(self._table), {}
            batch.delete_table()
            self._write(batch, [*kept, *written])

    def _write(self, batch: Batch, records: Collection[Record]) -> None:
        chains = {record.nat.key: record.nat.chains() for record in records}
        every = {name: rules for each in chains.values() for name, rules in each.items()}
        if shared := self.stale_shared_chains():
            self._add_frame(batch, shared)
        batch.replace_chains(shared | every, HOOKS)
        entries = {entry: to for each in records for entry, to in each.nat.entries().items()}
        for name in {entry.map for entry in entries}:
            elements = [Element(e.key, chain=to) for e, to in entries.items() if e.map == name]
            batch.add_elements(name, elements, verdict=JUMP)
        batch.commit()
        held = self._rules_in(shared | every)
        if shared:
            self.records.save_shared_fingerprint(_fingerprint(shared, held))
        for record in records:
            fingerprint = _fingerprint(chains[record.nat.key], held)
            self.records.save(record._replace(fingerprint=fingerprint))

    def _add_frame(self, batch: Batch, shared: Chains) -> None:
        """The table and its maps, with room for the shared chains."""
        if self._table.is_dormant():
            # The kernel will not wake a table and add a base chain in one transaction.
            waking = Batch(self._table)
            waking.add_table()
            waking.commit()
        batch.add_table()
        # A chain's hook, priority and type cannot be changed.
        batch.delete_chains([n for n in shared if n in self._chains and not self._is_hooked(n)])
        for name, key in pod_nat.MAPS.items():
            batch.add_verdict_map(name, key)

    def _add_removals(
        self, batch: Batch, removed: Collection[str], new: list[PodNat], strays: Collection[Entry]
    ) -> None:
        keys = {*removed, *(pod.key for pod in new)}
        chains = {name for key in keys for name in pod_nat.chain_names(key) if name in self._chains}
        chains |= {name for name, key in self._base_chains.items() if key in keys}
        stale = set(self._held_among([*strays, *(e for pod in new for e in pod.entries())]))
        if chains:
            stale |= {entry for entry, chain in self.entries.items() if chain in chains}
        for name in {entry.map for entry in stale}:
            batch.delete_elements(name, (entry.key for entry in stale if entry.map == name))
        batch.delete_chains(sorted(chains))

    def _held_among(self, wanted: Collection[Entry]) -> dict[Entry, str]:
        """Reads only the maps that these entries belong in."""
        held = pod_nat.entries_in(self._table, {entry.map for entry in wanted})
        return {entry: held[entry] for entry in wanted if entry in held}

    def _is_hooked(self, name: str) -> bool:
        return name in self._chains and parse_hook(self._chains[name]) == HOOKS.get(name)

    def _accepts(self, name: str) -> bool:
        return name not in HOOKS or parse_policy(self._chains[name]) == ACCEPT

    def _rules_in(self, names: Collection[str]) -> Chains:
        if 2 * len(names) >= len(self._chains):  # Then one listing costs less than many.
            return self._table.raw_rules()
        return {name: self._table.raw_rules(name).get(name, []) for name in names}


@contextmanager
def locked(*, wait: bool = True, is_removal: bool = False) -> Iterator[PodTable]:
    """Lock the pods' table and read it."""
    # The socket closes after the lock is free, since that waits for the kernel to free old rules.
    with Socket(NETFILTER) as socket, ExitStack() as stack:
        try:
            stack.enter_context(Records().locked(wait=wait))
        except OSError as error:
            # A full or read-only disk must not keep a pod's rules alive.
            if not is_removal or error.errno in files.SHORTAGES:
                raise
        yield PodTable(socket)


def dead_among(keys: Collection[str]) -> set[str]:
    """The keys of the pods that have no veth."""
    if not keys:
        return set()
    table = cache(PodTable)

    def addresses(key: str) -> list[Address]:
        record = table().record(key) or table().unrecorded.get(key)
        return [address.ip for address in record.nat.addresses] if record else []

    with Socket() as socket:
        liveness = Liveness(socket)
        return {key for key in keys if not liveness.is_live(key, partial(addresses, key))}


def _fingerprint(wanted: Chains, held: Chains) -> str:
    """Hash the rules together with what the kernel made of them.

    The two cannot be compared, since each kernel lists a rule with defaults of its own.
    """
    pairs = ([name.encode(), *rules, *held.get(name, [])] for name, rules in wanted.items())
    return hashlib.sha256(b"\n".join(part for pair in pairs for part in pair)).hexdigest()
