"""The pods' nftables table and the pods' records, compared and changed together."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial

from cni import files
from cni.attach.linux_pod import Liveness
from cni.attach.linux_records import Record, Records
from cni.config import Address
from vxlan import sysctl
from vxlan.firewall import pod_base_chains, pod_nat, portmap
from vxlan.firewall.nftables import Chain
from vxlan.firewall.pod_nat import POD_TABLE, Entry, PodNat
from vxlan.netlink import Socket


class PodTable:
    """One look at the table, which serves for one `change`.

    The kernel says whose rules there are, so removal needs no record. A record says what a pod's
    rules should be.
    """

    def __init__(self, locks: Sequence[int] = ()) -> None:
        self._table, self.records = POD_TABLE._replace(locks=locks), Records()
        self._chain_names = self._table.chain_names()
        self._base_chains = pod_base_chains.among(self._chain_names)

    @cached_property
    def entries(self) -> dict[Entry, str]:
        return pod_nat.entries_in(self._table)

    @cached_property
    def unconverted(self) -> dict[str, Record]:
        """The pods that still have base chains of their own, and no record, oldest first."""
        keys = set(self._base_chains.values()) - self.records.pods()
        pods = pod_base_chains.read(self._table, keys) if keys else []
        return {p.key: Record(p, f"the pod at {p.addresses[0].ip}") for p in pods}

    @cached_property
    def unrecorded(self) -> dict[str, Record]:
        """The pods in the maps whose records are lost, with as much as the maps tell."""
        keys = {pod_nat.key_of(name) for name in self._chain_names} - self.records.pods()
        entries: dict[str, list[Entry]] = {key: [] for key in keys if key}
        if entries:
            for entry, chain in self.entries.items():
                entries.get(pod_nat.key_of(chain) or "", []).append(entry)
        pods = (pod_nat.from_entries(*each) for each in entries.items())
        return {p.key: Record(p, f"the pod at {p.addresses[0].ip}") for p in pods if p.addresses}

    def pods(self) -> set[str]:
        """Every pod that has rules or a record."""
        in_maps = {key for name in self._chain_names if (key := pod_nat.key_of(name))}
        return in_maps | set(self._base_chains.values()) | self.records.pods()

    def record(self, key: str) -> Record | None:
        return self.records.load(key) or self.unconverted.get(key)

    def damaged(self, records: Collection[Record]) -> list[Record]:
        """The records whose rules or map entries are no longer as they were written."""
        keys = [record.nat.key for record in records]
        held, doubled = self._pod_rules(keys), set(self._base_chains.values())
        # Among pods that had base chains, two may have one host port. Either one may keep it.
        wanted = {each for record in records for each in record.nat.entries().items()}
        in_place = {entry for entry, chain in self.entries.items() if (entry, chain) in wanted}
        return [
            record
            for record in records
            if record.fingerprint != _pod_fingerprint(record.nat, held)
            or not record.nat.entries().keys() <= in_place
            or record.nat.key in doubled
        ]

    def stale_shared_chains(self) -> dict[str, Chain]:
        """The chains that all pods share, unless the kernel has them as they should be."""
        with Socket() as socket:
            chains = pod_nat.shared_chains(pod_nat.node_addresses(socket))
        is_whole = self.records.shared_fingerprint() == self._shared_fingerprint(chains)
        return {} if is_whole else chains

    def change(
        self,
        *,
        remove: Collection[str] = (),
        write: Collection[Record] = (),
        strays: Collection[Entry] = (),
    ) -> None:
        """Remove some pods' rules and replace others', in one transaction. Needs the lock."""
        keys = self.pods()
        # Records first: whatever stops us, no removed pod is restored and no old pod is forgotten.
        for key in remove:
            self.records.remove(key)
        for record in write:
            if record.nat.key in self._base_chains.values():
                self.records.save(record)
        if not write and keys <= set(remove):
            self._close_localnet()
            if self._table.exists():  # Its chains would keep connection tracking busy.
                self.replace({})
            return
        pods = [record.nat for record in write]
        commands = self._removals({*remove, *(pod.key for pod in pods)}, pods, strays)
        if pods:
            self._write(write, commands)
        elif commands:
            self._table.run(commands)

    def replace(self, chains: Mapping[str, Chain], *, is_guarded: bool = False) -> None:
        """Leave only these chains, or no table. The guard stays while we keep route_localnet on."""
        if is_guarded or self.records.localnet_links():
            chains = {**chains, "loopback-guard": pod_nat.shared_chains(None)["loopback-guard"]}
        removal = [f"{verb} table {self._table}" for verb in ("add", "delete")]
        self._table.run(removal + self._table.definitions(chains, {}) if chains else removal)

    def open_localnet(self, bridge: str) -> None:
        """Let clients on localhost reach the bridge's pods. Call it once the guard is written."""
        if not sysctl.routes_localnet(bridge):
            self.records.note_localnet(bridge)
            sysctl.set_route_localnet(bridge, is_on=True)

    def _close_localnet(self) -> None:
        """Undo `open_localnet`, unless portmap's host ports have come to rely on it."""
        bridges = self.records.localnet_links()
        if not bridges or portmap.has_ipv4_host_ports():
            return
        for bridge in bridges:
            with suppress(FileNotFoundError):
                sysctl.set_route_localnet(bridge, is_on=False)
            self.records.forget_localnet(bridge)

    def restore_shared_chains(self) -> None:
        self._write([], [])

    def _write(self, records: Collection[Record], removals: list[str]) -> None:
        table, shared = self._table, self.stale_shared_chains()
        chains = {name: chain for each in records for name, chain in each.nat.chains().items()}
        entries = {entry: to for each in records for entry, to in each.nat.entries().items()}
        additions = self._element_commands("add", {e: f" : jump {to}" for e, to in entries.items()})
        commands = [*removals, *table.definitions(chains, {}), *additions]
        if shared:
            table.write(shared, pod_nat.MAPS, then=commands)
            self.records.save_shared_fingerprint(self._shared_fingerprint(shared))
        else:
            table.run(commands)
        held = self._pod_rules([record.nat.key for record in records])
        for record in records:
            self.records.save(record._replace(fingerprint=_pod_fingerprint(record.nat, held)))

    def _removals(self, keys: set[str], new: list[PodNat], strays: Collection[Entry]) -> list[str]:
        chains = {name for key in keys for name in pod_nat.chain_names(key)} & self._chain_names
        chains |= {name for name, key in self._base_chains.items() if key in keys}
        in_the_way = {*strays, *(entry for pod in new for entry in pod.entries())}
        stale = {e: "" for e, chain in self.entries.items() if chain in chains or e in in_the_way}
        return [*self._element_commands("delete", stale), *self._table.deletions(sorted(chains))]

    def _element_commands(self, verb: str, values: Mapping[Entry, str]) -> Iterator[str]:
        for name in pod_nat.MAPS:
            elements = [entry.key + value for entry, value in values.items() if entry.map == name]
            yield from self._table.element_commands(verb, name, elements)

    def _pod_rules(self, keys: Sequence[str]) -> dict[str, list[bytes]]:
        if len(keys) > 1:
            return self._table.raw_rules()
        names = (name for key in keys for name in pod_nat.chain_names(key))
        return {name: self._table.raw_rules(name).get(name, []) for name in names}

    def _shared_fingerprint(self, chains: Mapping[str, Chain]) -> str:
        return _digest(chains, self._table.snapshot(chains))


@contextmanager
def locked(
    locks: Sequence[int] = (), *, wait: bool = True, is_removal: bool = False
) -> Iterator[PodTable]:
    """Lock the pods' table and read it. `locks` are the caller's own, which `nft` holds too."""
    with ExitStack() as stack:
        try:
            locks = [*locks, stack.enter_context(Records().locked(wait=wait))]
        except OSError as error:
            # A full or read-only disk must not keep a pod's rules alive.
            if not is_removal or error.errno in files.SHORTAGES:
                raise
        yield PodTable(locks)


def dead_among(keys: Iterable[str]) -> set[str]:
    """The keys of the pods that have no veth."""
    table = cache(PodTable)

    def addresses(key: str) -> list[Address]:
        record = table().record(key) or table().unrecorded.get(key)
        return [address.ip for address in record.nat.addresses] if record else []

    with Socket() as socket:
        liveness = Liveness(socket)
        return {key for key in keys if not liveness.is_live(key, partial(addresses, key))}


def _pod_fingerprint(pod: PodNat, held: Mapping[str, list[bytes]]) -> str:
    chains = pod.chains()
    return _digest(chains, [held.get(name, []) for name in chains])


def _digest(wanted: object, held: object) -> str:
    """Hash the rules' text together with what the kernel made of it.

    Only `nft` can compile rules, so the text cannot be compared with the kernel's form directly.
    """
    return hashlib.sha256(repr((wanted, held)).encode()).hexdigest()
