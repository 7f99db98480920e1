"""What a node that already runs flannel must keep: its datapath, interface and conflist."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from netaddr import IPSet

import hns
from cni import subnet_env, text
from cni.config import Address, Field
from cni.errors import CniError
from cni.subnet_env import SubnetEnv
from flannel.backends.underlay import Host, Locator
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import address_or_none, reading
from flannel.stores.kubernetes import DEFAULT_PREFIX
from flannel.tools.config import conf_dir, daemon_flags, datapath, documents
from flannel.tools.config.daemon_flags import INTERFACE, KEPT, PUBLIC_IP, Flags, Flanneld
from flannel.tools.config.datapath import Datapath
from flannel.tools.config.discover import Fact, Node
from flannel.tools.config.presets import Layout
from flannel.tools.config.rehearsal import chain

_TUNNEL = {"Type": "backend", "VNI": "vni", "Port": "port"}


class Existing(NamedTuple):
    """All of it is empty on a bare node, and for another machine."""

    lease: SubnetEnv | None = None
    datapaths: Sequence[Datapath] = ()
    flanneld: Flanneld | None = None
    conflist: Field = Field(None)
    conflist_path: str = ""


class Interface(NamedTuple):
    flags: Flags  # Those to keep for the daemon, the interface's among them.
    address: Address | None = None
    source: str = ""


def read(layout: Layout, host: Host, client: hns.Client | None, notes: list[str]) -> Existing:
    lease = None
    with suppress(OSError, CniError):
        lease = subnet_env.load(layout.subnet_file)
    if client:
        found, flanneld = (
            datapath.on_windows(client, host, lease),
            daemon_flags.of_windows_service(),
        )
    else:
        found, flanneld = datapath.on_linux(lease), daemon_flags.of_linux_process()
    for path in conf_dir.candidates_if_any(layout.conf_dir):
        try:
            with reading(path):
                document = Field(text.parse_json(text.read(path).encode(), path))
                if chain(document)[0]["type"].text() == "flannel":
                    return Existing(lease, found, flanneld, document, path)
        except SetupError as error:
            notes.append(f"no settings are kept from {error}")
    return Existing(lease, found, flanneld)


def in_use(
    datapaths: Sequence[Datapath], installed: Sequence[Fact], flags: Mapping[str, str]
) -> Datapath | None:
    """Of several, the one that the flags or the node's net-conf.json name, or that has peers."""
    named = [flags.get("vni"), *(fact.value for fact in installed if fact.setting == "vni")]
    choices = [[each for each in datapaths if str(each.backend.get("VNI")) == vni] for vni in named]
    choices += [[each for each in datapaths if each.has_peers], [*datapaths]]
    if chosen := next((each for each in choices if len(each) == 1), None):
        return chosen[0]
    if datapaths and not flags.keys() & {"backend", "vni"}:
        sources = " and ".join(each.source for each in datapaths)
        raise SetupError(f"this node has {sources}; pass --backend and --vni for the one in use")
    return None


def tunnel_facts(path: Datapath) -> list[Fact]:
    held = ((setting, path.backend.get(key)) for key, setting in _TUNNEL.items())
    return [Fact(setting, str(value), path.source) for setting, value in held if value is not None]


def other_backend_keys(
    path: Datapath | None, backend: Field, *, has_net_conf: bool
) -> dict[str, Any]:
    """Those that `backend` does not set, unless it moves the node to another datapath.

    A net-conf.json knows better, except for the name: HNS cannot have two networks on one subnet.
    """
    if not path or any(backend[key].value != path.backend.get(key) for key in ("Type", "VNI")):
        return {}
    unset = {key: value for key, value in path.backend.items() if not backend[key]}
    return {key: value for key, value in unset.items() if key == "Name" or not has_net_conf}


def late_facts(existing: Existing, installed: Sequence[Fact], *, windows: bool) -> Iterator[Fact]:
    """What the node's files tell, for when the cluster does not."""
    networks = existing.lease.networks if existing.lease else []
    yield Fact("cluster_cidr", ",".join(map(str, networks)), "this node's subnet.env")
    source = existing.conflist_path
    with reading(source):
        yield Fact("cni_version", existing.conflist["cniVersion"].text(), source)
        if not (windows and existing.conflist):
            return
        delegate = chain(existing.conflist)[0]["delegate"]
        routed, spared = documents.windows_ranges(delegate)
        services = [each for each in routed if each.num_addresses > 1]  # The rest is the node.
        yield Fact("service_cidr", ",".join(map(str, services)), source)
        pods = [n for f in installed if f.setting == "cluster_cidr" for n in f.value.split(",")]
        extra = IPSet(map(str, spared)) - IPSet(map(str, [*services, *networks, *pods]))
        yield Fact("nat_exception", ",".join(map(str, extra.iter_cidrs())), source)
        yield Fact("kept_dns", ",".join(delegate["dns"]["nameservers"].texts()), source)
        for domain in delegate["dns"]["search"].texts():
            if domain.startswith("svc."):
                yield Fact("domain", domain.removeprefix("svc."), source)


def interface(
    host: Host, flanneld: Flanneld | None, path: Datapath | None, given: Flags, notes: list[str]
) -> Interface:
    """By the flags that are given now, or the earlier daemon's, or the datapath's own link."""
    earlier = flanneld.flags if flanneld else {}
    replaced = {*given, *(INTERFACE if given.keys() & INTERFACE else ())}
    kept = {name: earlier[name] for name in KEPT if name in earlier and name not in replaced}
    if daemon_flags.is_on(kept, "ip-masq"):  # As it is anyway.
        del kept["ip-masq"]
    source = flanneld.source if flanneld else ""
    address = _located(host, {**kept, **given})
    if given.keys() & INTERFACE:
        return Interface(kept, address, "flanneld's flags")
    if kept.keys() & INTERFACE and address:
        return Interface(kept, address, source)
    if stale := {name: kept.pop(name) for name in INTERFACE if name in kept}:
        shown = " ".join(daemon_flags.spelled(stale))
        notes.append(f"{shown} is not kept from {source}: it matches no interface")
        address = _located(host, {**kept, **given})
    if path and path.interface and not given.keys() & PUBLIC_IP:
        by_name = _located(host, {"iface": [path.interface]})
        wanted = _located(host, {"iface": [str(path.address)]}) or by_name
        if wanted and wanted != address:
            # A name still works after the address has changed.
            kept["iface"] = [path.interface if wanted == by_name else str(wanted)]
            return Interface(kept, wanted, path.source)
        source = source or path.source
    return Interface(kept, address if source else None, source)


def with_published_ip(
    kept: Interface, path: Datapath | None, node: Node | None, given: Flags
) -> Interface:
    """Once the daemon has stopped, only its Node shows that it had a public IP behind NAT."""
    if not (node and path and path.address) or path.address != kept.address:
        return kept  # The node's address may have changed since it was published.
    published, *inputs = (
        node.annotations[f"{DEFAULT_PREFIX}/{name}"].text()
        for name in ("public-ip", "public-ip-overwrite", "node-public-ip")
    )
    is_settled = any(inputs) or {*given, *kept.flags} & {"public-ip"} or given.keys() & INTERFACE
    if is_settled or address_or_none(published, 4) in (None, path.address):
        return kept
    return kept._replace(flags={**kept.flags, "public-ip": [published]})


def _located(host: Host, flags: Flags) -> Address | None:
    with suppress(FlannelError, ValueError):  # The daemon's own parser names a bad flag.
        options = daemon_flags.interface_options(flags)
        return Locator(host, options, 4).locate().address
    return None
