"""Upstream's etcd keys and values."""

import json
from contextlib import suppress

from cni import text
from cni.config import Field, Prefix
from cni.errors import CniError
from flannel.inputs.reading import address_or_none
from flannel.model.lease import LARGEST_LEASE, Claim, Lease

_KEYS = {4: ("PublicIP", "BackendData"), 6: ("PublicIPv6", "BackendV6Data")}


def name_of(lease: Lease) -> str:
    """The key's last part, as in 10.244.1.0-24&fd00:0:0:1::-64."""
    subnets = (lease.ipv4.subnet or "0.0.0.0/0", lease.ipv6.subnet)
    return "&".join(str(subnet).replace("/", "-") for subnet in subnets if subnet)


def render(lease: Lease) -> str:
    document = {
        "PublicIP": str(lease.ipv4.public_ip or "0.0.0.0"),
        "PublicIPv6": lease.ipv6.public_ip and str(lease.ipv6.public_ip),
        "BackendType": lease.backend_type,
    }
    for version, (_, key) in _KEYS.items():
        if data := json.loads(lease.claim(version).backend_data or "null"):
            document[key] = data
    return _compact(document)


def parse(name: str, value: bytes) -> Lease:
    """Never fails: a bad lease is for the peer table to report."""
    subnets: dict[int, Prefix] = {}
    for part in name.split("&", 2):
        with suppress(CniError):
            if (subnet := Field(part.replace("-", "/")).prefix()).prefixlen:
                subnets[subnet.version] = subnet
    try:
        return _lease(Field(text.parse_json(value, "the lease", LARGEST_LEASE)), subnets)
    except CniError as error:
        return Lease(Claim(subnets.get(4)), Claim(subnets.get(6)), f"unreadable: {error}")


def _lease(document: Field, subnets: dict[int, Prefix]) -> Lease:
    claims = []
    for version, (address_key, data_key) in _KEYS.items():
        address = address_or_none(str(document[address_key].value), version)
        address = None if address and address.is_unspecified else address
        data = _compact(document[data_key].value) if address or document[data_key] else ""
        claims.append(Claim(subnets.get(version), address, data))
    return Lease(claims[0], claims[1], document["BackendType"].text())


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
