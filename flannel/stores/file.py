"""Leases from a YAML list of nodes, for sites with no server."""

import os
import time
from collections.abc import Iterator

from cni.config import Address, Field, Prefix
from flannel.errors import FlannelError, SetupError
from flannel.lease import Lease, Store, Update, claim_for, parse_mac, published_mac
from flannel.netconf import NetConf
from flannel.reading import ipv4_address, parse_yaml, pod_network, read_yaml, reading
from vxlan.peers import Peer

_POLL_SECONDS = 0.2
_KEYS = ("name", "podCIDR", "publicIP", "vtepMAC")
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
    mac = parse_mac(entry["vtepMAC"]) if entry["vtepMAC"] else _default_mac(subnet)
    claim = claim_for(Peer(subnet, ipv4_address(entry["publicIP"]), mac), config)
    return Lease(claim, backend_type=config.backend)


def _default_mac(subnet: Prefix) -> bytes:
    """With no server to publish to, every node works it out for itself."""
    return _MAC_PREFIX + subnet.network_address.packed


class FileStore(Store):
    """This node takes its entry's public IP, unless it was given one."""

    is_read_only = True

    def __init__(
        self, path: str, node: str, config: NetConf, public_ip: Address | None = None
    ) -> None:
        self._path, self._node, self._config = path, node, config
        self._public_ip = public_ip
        self._last: tuple[str, dict[str, Lease]] | None = None

    def listing(self) -> dict[str, Lease]:
        with reading(self._path):
            content = read_yaml(self._path)
        if self._last is None or self._last[0] != content:
            self._last = content, parse(content, self._path, self._config)
        leases = self._last[1]
        if self._node not in leases:
            # Also what a file cut short by a save in progress can look like, so nothing is pruned.
            raise SetupError(f"{self._path} does not list this node, {self._node!r}")
        own = leases[self._node]
        claim = own.ipv4._replace(preferred_ip=self._public_ip or own.ipv4.public_ip)
        return leases | {self._node: own._replace(ipv4=claim)}

    def watch(self) -> Iterator[Update]:
        loaded, seen = None, self._stamp()
        while True:
            # Only a file that has kept still for a whole poll, since editors write in steps.
            time.sleep(_POLL_SECONDS)
            previous, seen = seen, self._stamp()
            if seen == previous and seen != loaded:
                leases = self.listing()
                if self._stamp() == seen:
                    loaded = seen
                    yield Update(leases, is_complete=True)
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
