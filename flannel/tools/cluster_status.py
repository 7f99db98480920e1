"""What `pyflannel status --cluster` shows: each Node's lease and health, and what disagrees."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from cni.config import Address, Prefix
from cni.errors import CniError
from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import NODES, PODS, Node
from flannel.errors import FlannelError
from flannel.inputs.reading import address_or_none
from flannel.model.lease import Lease
from flannel.model.netconf import TYPES, NetConf
from flannel.model.netconf.vxlan import WINDOWS_PORT, WINDOWS_VNIS
from flannel.model.report import Report
from flannel.stores.kubernetes import NodeReader, report_of

Health = Literal["healthy", "unhealthy", "unknown"]

_SHARED_SETTINGS = ("backend", "VNI", "port", "network")


@dataclass(eq=False)
class Row:
    """One Node."""

    name: str
    system: str
    lease: Lease
    report: Report | None
    is_not_ready: bool  # As Kubernetes sees it. Its report may then be old.
    settings: dict[str, str] = field(default_factory=dict)
    macs: list[bytes] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)

    @property
    def subnets(self) -> list[Prefix]:
        return [each.subnet for each in (self.lease.ipv4, self.lease.ipv6) if each.subnet]

    @property
    def addresses(self) -> list[Address]:
        """Those that it has published."""
        return [each.public_ip for each in (self.lease.ipv4, self.lease.ipv6) if each.public_ip]

    @property
    def health(self) -> Health:
        if self.is_not_ready:
            return "unknown"
        if self.disagreements:
            return "unhealthy"
        if self.report is None:
            return "unknown"
        return "healthy" if self.report.is_healthy else "unhealthy"

    @property
    def reasons(self) -> list[str]:
        """Why it is not healthy."""
        found = ["the Node is NotReady"] if self.is_not_ready else []
        if self.report is None:
            found.append("no report" if self.lease.backend_type else "no flanneld has run there")
        elif not self.report.is_healthy:
            found.append(self.report.message)
        return found + self.disagreements

    def to_json(self) -> dict[str, Any]:
        vni = self.settings.get("VNI")
        return {
            "name": self.name,
            "os": self.system,
            "subnets": list(map(str, self.subnets)),
            "addresses": list(map(str, self.addresses)),
            "backend": self.lease.backend_type,
            "vni": None if vni is None else int(vni),
            "health": self.health,
            "reasons": self.reasons,
        }


def report(
    api: KubernetesClient, annotation_prefix: str, address: Address | None
) -> dict[str, Any]:
    """Of every node, or only of those that have the address."""
    rows = _rows(api, annotation_prefix)
    found: dict[str, Any] = {}
    if address:
        rows = _owners(rows, address)
        try:
            found = {"address": str(address), "pods": _pods_with(api, rows, address)}
        except ApiError as error:
            found = {"address": str(address), "pods": None, "unknown": {"pods": str(error)}}
    counts = Counter(dict.fromkeys(get_args(Health), 0))
    counts.update(row.health for row in rows)
    return {"nodes": [row.to_json() for row in rows], "counts": counts, **found}


def _rows(api: KubernetesClient, annotation_prefix: str) -> list[Row]:
    reader = NodeReader(annotation_prefix)
    dated = [(node.metadata.created or "", _row(node, reader)) for node in api.list(NODES)]
    rows = [row for _, row in sorted(dated, key=lambda each: each[0])]
    published = [row for row in rows if row.lease.backend_type]
    for setting in _SHARED_SETTINGS:
        _compare(published, setting)
    for what, group in (*_overlaps(published), *_duplicates(published)):
        _blame(what, group)
    return sorted(rows, key=lambda row: row.name)


def _owners(rows: list[Row], address: Address) -> list[Row]:
    """The nodes that have this address, as their own or in their subnet. Raises if none does."""
    found = [
        row
        for row in rows
        if address in (*row.addresses, *row.lease.claim(address.version).other_addresses)
        or any(address in subnet for subnet in row.subnets)
    ]
    if not found:
        raise FlannelError(f"{address} is no node's address, and is in no node's subnet")
    return found


def _pods_with(api: KubernetesClient, rows: list[Row], address: Address) -> list[str]:
    """As namespace/name. A pod that has ended still shows its address, which is free again."""
    unfinished = "status.phase!=Succeeded,status.phase!=Failed"
    return [
        pod.metadata.key
        for row in rows
        if any(address in subnet for subnet in row.subnets)
        for pod in api.list(PODS, fields=f"spec.nodeName={row.name},{unfinished}")
        if any(address_or_none(each.ip, address.version) == address for each in pod.status.ips)
    ]


def _row(node: Node, reader: NodeReader) -> Row:
    lease, conditions = reader.lease(node), node.status.conditions
    is_not_ready = any(each.type == "Ready" and each.status != "True" for each in conditions)
    system = node.metadata.labels.get("kubernetes.io/os", "")
    row = Row(node.metadata.name, system, lease, report_of(node), is_not_ready)
    if lease.backend_type:
        row.settings = (row.report.settings if row.report else {}) | {"backend": lease.backend_type}
        if not row.subnets:
            row.disagreements.append("it has no podCIDR")
        if not row.addresses:
            row.disagreements.append("its public IP is missing or malformed")
    if kind := TYPES.get(lease.backend_type):
        _read_vteps(row, kind)
    return row


def _read_vteps(row: Row, kind: type[NetConf]) -> None:
    for claim in (row.lease.ipv6, row.lease.ipv4):
        if claim.public_ip:
            try:
                vni, mac = kind.published_ids(claim.backend_data)
            except CniError as error:
                row.disagreements.append(str(error))
                continue
            if vni is not None:
                row.settings["VNI"] = str(vni)
            if mac:
                row.macs.append(mac)


def _compare(rows: list[Row], setting: str) -> None:
    """The usual value is that of most nodes that are up. In a tie it is the oldest node's."""
    known = [row for row in rows if setting in row.settings]
    voters = [row for row in known if not row.is_not_ready] or known
    # Windows has no choice in these, so it is the others that must change.
    if windows := [row for row in voters if _is_fixed_by_windows(row, setting)]:
        voters = windows
    for usual, count in Counter(row.settings[setting] for row in voters).most_common(1):
        example = next(row.name for row in voters if row.settings[setting] == usual)
        others = example if count == 1 else f"{example} and {count - 1:,} more"
        for row in known:
            if (value := row.settings[setting]) != usual:
                row.disagreements.append(
                    f"its {setting} is {value:.100}; on {others} it is {usual}"
                )


def _is_fixed_by_windows(row: Row, setting: str) -> bool:
    usable = {"VNI": WINDOWS_VNIS, "port": (WINDOWS_PORT,)}.get(setting, ())
    with suppress(ValueError):
        return row.system == "windows" and int(row.settings[setting]) in usable
    return False


def _overlaps(rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    spans = [(s.version, int(s[0]), s.prefixlen, s, row) for row in rows for s in row.subnets]
    groups: list[tuple[Prefix, list[Row]]] = []
    # Prefixes nest or are apart, so the first of a group holds all the others.
    for *_, subnet, row in sorted(spans, key=lambda each: each[:3]):
        if not groups or subnet[0] not in groups[-1][0]:
            groups.append((subnet, []))
        groups[-1][1].append(row)
    return ((f"addresses in {subnet}", group) for subnet, group in groups if len(group) > 1)


def _duplicates(rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    kinds: dict[str, Callable[[Row], Iterable[object]]] = {
        "the public IP": lambda row: row.addresses,
        "the VtepMAC": lambda row: {mac.hex(":") for mac in row.macs},
    }
    for what, values_of in kinds.items():
        holders = defaultdict(list)
        for row in rows:
            for value in values_of(row):
                holders[value].append(row)
        yield from ((f"{what} {key}", group) for key, group in holders.items() if len(group) > 1)


def _blame(what: str, group: list[Row]) -> None:
    """A Node that lingers after its host has joined again does not make the new Node unhealthy."""
    up = [row for row in group if not row.is_not_ready]
    for row in group:
        if rival := next((each for each in up or group if each is not row), None):
            row.disagreements.append(f"it shares {what} with {rival.name}")
