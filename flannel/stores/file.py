"""Leases from a YAML list of nodes, for sites with no server."""

import logging
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from cni import files
from cni.config import Address, Field, Prefix
from flannel.clients import workers
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import ipv4_address, parse_yaml, pod_network, read_yaml, reading
from flannel.model import netconf
from flannel.model.lease import Lease, Update, claim_for, published_mac
from flannel.model.mac import parse_mac
from flannel.model.netconf import NetConf
from flannel.stores.interface import Store
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_KEYS = ("name", "podCIDR", "publicIP", "vtepMAC")
_NULLS = ("null", "Null", "NULL", "~")  # YAML's spellings. The list is read as text.
_MAC_PREFIX = bytes.fromhex("0a76")


def load(path: str, config: NetConf) -> dict[str, Lease]:
    with reading(path):
        return parse(read_yaml(path), path, config)


def parse(content: str, path: str, config: NetConf) -> dict[str, Lease]:
    with reading(path):
        nodes = Field(parse_yaml(content, as_text=True))["nodes"].required()
        leases: dict[str, Lease] = {}
        for entry in nodes.items():
            name = entry["name"].required().text().strip()
            if name in leases:
                raise entry["name"].error(f"{name!r:.100} is listed twice")
            leases[name] = _lease(entry, config)
        return leases


def _lease(entry: Field, config: NetConf) -> Lease:
    for key in entry.mapping():
        if key.lower() not in map(str.lower, _KEYS):
            raise entry.error(f"{key!r:.100} is not one of {', '.join(_KEYS)}")
    subnet = pod_network(entry["podCIDR"], 4)
    has_mac = entry["vtepMAC"] and entry["vtepMAC"].value not in _NULLS
    mac = parse_mac(entry["vtepMAC"]) if has_mac else _default_mac(subnet)
    claim = claim_for(Peer(subnet, ipv4_address(entry["publicIP"]), mac), config)
    return Lease(claim, backend_type=config.backend)


def _default_mac(subnet: Prefix) -> bytes:
    """With no server to publish to, every node works it out for itself."""
    return _MAC_PREFIX + subnet.network_address.packed


def copy_path(ipam_dir: str, subnet_file: str) -> str:
    """Where a daemon keeps its last whole list: not in /run, since a power cut can cut a list."""
    daemon = zlib.crc32(os.fsencode(os.path.abspath(subnet_file)))
    return os.path.join(ipam_dir, f".nodes-{daemon:08x}.yaml")


def _is_cut_short(content: str, earlier: str) -> bool:
    """Whether the text stops inside a line of the earlier text. The lines above may differ."""
    lines = content.split("\n")
    if not lines[-1]:
        return False
    ending = re.escape("\n".join(lines[-2:]))  # The line before says whose entry it is.
    rests = re.findall(f"^{ending}(.*)", earlier, re.MULTILINE)
    return bool(rests) and all(rest.strip() for rest in rests)


def _ipv4_config(net_conf: Mapping[str, Any]) -> NetConf:
    with reading("net_conf"):
        configs = netconf.parse(Field(dict(net_conf)), windows=sys.platform == "win32")
    if any(config.network.version == 6 for config in configs):
        raise SetupError("EnableIPv6 needs Kubernetes or etcd: a list of nodes is IPv4")
    return configs[0]


class FileStore(Store):
    """The node list at `path`. It must list `node`, unless that is None and leases are only read.

    `net_conf` is the content of net-conf.json. The node takes its entry's public IP, unless it was
    given one.

    The last whole list stands in for a file that was cut short. `copy` keeps it over a restart.
    """

    is_read_only = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        node: str | None,
        net_conf: Mapping[str, Any] | NetConf,
        public_ip: Address | None = None,
        copy: str | None = None,
    ) -> None:
        self._path, self._node = os.fspath(path), node
        self._config = net_conf if isinstance(net_conf, NetConf) else _ipv4_config(net_conf)
        self._public_ip, self._copy = public_ip, copy
        self._whole = ""
        self._parsed: tuple[str, dict[str, Lease]] | None = None
        if copy:
            with reading(copy):
                self._whole = (files.read(copy) or b"").decode(errors="replace")

    def listing(self) -> dict[str, Lease]:
        return self._read()[0]

    def _read(self) -> tuple[dict[str, Lease], str]:
        """The leases, and what is wrong with the file if they are not from it."""
        with reading(self._path):
            content = re.sub(r"\r\n?", "\n", read_yaml(self._path))
        if _is_cut_short(content, self._whole):
            line = content.count("\n") + 1
            return self._leases(self._whole), (
                f"{self._path} was cut short inside line {line}, so the earlier list stays in "
                "use; save the whole file, with a line break at its end"
            )
        leases = self._leases(content)
        self._remember(content)
        return leases, ""

    def _leases(self, content: str) -> dict[str, Lease]:
        if self._parsed is None or self._parsed[0] != content:
            self._parsed = content, parse(content, self._path, self._config)
        leases = self._parsed[1]
        if self._node is None:
            return dict(leases)
        if self._node not in leases:
            # Also what a file cut short by a save in progress can look like, so nothing is pruned.
            raise SetupError(f"{self._path} does not list this node, {self._node!r}")
        own = leases[self._node]
        claim = own.ipv4._replace(preferred_ip=self._public_ip or own.ipv4.public_ip)
        return leases | {self._node: own._replace(ipv4=claim)}

    def _remember(self, content: str) -> None:
        earlier, self._whole = self._whole, content
        if self._copy and content != earlier:
            try:
                files.make_directories(os.path.dirname(self._copy))
                files.replace(self._copy, content.encode(), 0o600, durable=True)
            except OSError as error:
                log.warning("cannot keep a copy of %s: %s", self._path, error)

    def watch(self) -> Iterator[Update]:
        loaded, seen = None, self._stamp()
        while True:
            # Only a file that has kept still for a whole poll, since editors write in steps.
            workers.sleep(_POLL_SECONDS)
            previous, seen = seen, self._stamp()
            if seen == previous and seen != loaded:
                leases, problem = self._read()
                if self._stamp() == seen:
                    loaded = seen
                    yield Update(leases, is_complete=True)
                    if problem:
                        raise FlannelError(problem)
            else:
                yield Update({})

    def publish(self, node: str, lease: Lease) -> None:
        """Called only when the node differs from its entry, which only a person can change."""
        mac = published_mac(lease.ipv4)
        lines = f"publicIP: {lease.ipv4.public_ip}" + (
            f" and vtepMAC: {mac.hex(':')}" if mac else ""
        )
        raise FlannelError(
            f"peers cannot reach this node until its entry in every copy of {self._path} has "
            f"{lines}"
        )

    def _stamp(self) -> tuple[int, int, int]:
        with reading(self._path):
            status = os.stat(self._path)
        return status.st_ino, status.st_mtime_ns, status.st_size
