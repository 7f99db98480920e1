"""Adding and removing a pod's nftables rules."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from cni.attach import linux_localnet, linux_table
from cni.attach.linux_pod import Names, veth_of
from cni.attach.linux_records import Record, Records
from cni.attach.linux_table import PodTable
from cni.config import Address
from cni.errors import CniError, Code
from cni.request import Owner
from vxlan import links
from vxlan.firewall import conntrack, pod_nat
from vxlan.firewall.pod_nat import POD_TABLE, PodNat
from vxlan.netlink import Socket
from vxlan.port_mapping import PortMapping


def add(pod: PodNat, holder: str, bridge: str = "") -> None:
    """Write the pod's rules. A host port is taken from a dead pod, but not from a live one."""
    with linux_table.locked() as table:
        sharers = _port_sharers(table, pod)
        dead = linux_table.dead_among(sharers)
        for key in sorted(sharers.keys() - dead - _siblings(pod.key, sharers)):
            if forward := pod.clash(sharers[key].nat):
                port = f"{forward.host_port}/{pod_nat.PROTOCOLS[forward.protocol]}"
                where = f" on {forward.bound_to}" if forward.bound_to else ""
                message = f"host port {port}{where} is held by {sharers[key].holder}"
                raise CniError(Code.TRY_AGAIN_LATER, message)
        table.change(remove=dead, write=[Record(pod, holder)])
        if bridge and any(pod.served_on_localhost()):
            linux_localnet.open_on(bridge, table.records)


def remove_stale_rules(key: str, addresses: Collection[Address]) -> None:
    """Remove the rules of pods that had a new pod's addresses or key, and its network's dead."""
    if POD_TABLE.exists() or Records().pods():
        with linux_table.locked(is_removal=True) as table:
            pods, mark = table.pods(), key.partition("-")[0]
            dead = linux_table.dead_among([each for each in pods if each.startswith(mark)])
            if earlier := (table.holders(addresses) | {key} | dead) & pods:
                table.change(remove=earlier)


def delete(key: str) -> None:
    """Remove one pod's rules and record."""
    if key in PodTable().pods():
        with linux_table.locked(is_removal=True) as table:
            # The container's other interface may have asked for the same host ports.
            record = table.records.load(key)
            table.change(remove=[key], write=_sharing_siblings(table, record.nat) if record else [])


def remove(network: str, owner: Owner, addresses: Collection[Address] = ()) -> None:
    """Remove a dead pod's rules and record, and the flows of addresses that it still reserves."""
    delete(Names(network, owner).key)
    with suppress(OSError):  # The ADD that next gives an address out flushes it too.
        for address in addresses:
            conntrack.forget_address(address)


def sweep(network: str, keep: Iterable[Owner]) -> None:
    """Remove the rules and records of the network's other pods."""
    mark, kept = Names(network, Owner("", "")).mark, {Names(network, each).key for each in keep}

    def stale(table: PodTable) -> set[str]:
        return {key for key in table.pods() - kept if key.startswith(mark)}

    if stale(PodTable()):
        with linux_table.locked(is_removal=True) as table:
            table.change(remove=stale(table))


def remove_network(network: str) -> None:
    """Remove all of its pods' rules. If no pod with rules is left, the table and the notes go."""
    sweep(network, ())
    table = PodTable()
    if not table.pods():
        table.change()
        table.records.remove_all()


def are_in_place(pod: PodNat) -> bool:
    """Whether the kernel has the pod's rules as ADD wrote them, with all that `pod` asks for."""
    table = PodTable()
    record = table.record(pod.key)
    if not record or (pod.exceptions is not None and record.nat.exceptions is None):
        return False
    if not _forwarded(pod) <= _forwarded(record.nat):
        return False
    if pod.key in table.unconverted:  # Then the record was read from the rules.
        return not POD_TABLE.is_dormant()
    damaged = table.damaged([record, *_sharing_siblings(table, record.nat)])
    return record not in damaged and not table.stale_shared_chains()


def _forwarded(pod: PodNat) -> set[tuple[Address, PortMapping]]:
    return {(address.ip, each._replace(host_ip=each.bound_to)) for address, each in pod.served()}


def _port_sharers(table: PodTable, pod: PodNat) -> dict[str, Record]:
    """The other attachments that have one of this pod's host ports."""
    ports = {forward.host_port for forward in pod.forwards}
    if not ports:
        return {}
    recorded = (table.records.load(key, with_any_port=ports) for key in table.recorded)
    every = (*filter(None, recorded), *table.unconverted.values(), *table.unrecorded.values())
    return {each.nat.key: each for each in every if each.nat.key != pod.key and pod.clash(each.nat)}


def _siblings(key: str, others: Collection[str]) -> set[str]:
    """Those of `others` that are interfaces of the same container."""
    if not others:
        return set()
    with Socket() as socket:
        found = {each: links.find(socket, veth_of(each)) for each in (key, *others)}
    namespaces = {each: link.peer_namespace for each, link in found.items() if link}
    own = namespaces.get(key)
    return {each for each in others if own is not None and namespaces.get(each) == own}


def _sharing_siblings(table: PodTable, pod: PodNat) -> list[Record]:
    siblings = _siblings(pod.key, _port_sharers(table, pod))
    return [record for key in siblings if (record := table.records.load(key))]
