"""Why a peer cannot be used. The log, `status`, `doctor` and the metrics share these values."""

from enum import Enum

from flannel.errors import FlannelError


class FaultKind(Enum):
    """The values are stable: the status document and the metrics show them."""

    OTHER_BACKEND = "other-backend"
    OTHER_VNI = "other-vni"
    BAD_BACKEND_DATA = "bad-backend-data"
    NO_SUBNET = "no-subnet"
    SUBNET_OUTSIDE_NETWORK = "subnet-outside-network"
    SUBNET_TOO_SMALL = "subnet-too-small"
    SUBNET_HOLDS_OWN_IP = "subnet-holds-own-ip"
    SUBNET_HOLDS_OUR_IP = "subnet-holds-our-ip"
    SUBNET_OVERLAP = "subnet-overlap"
    BAD_PUBLIC_IP = "bad-public-ip"
    OUR_PUBLIC_IP = "our-public-ip"
    SHARED_PUBLIC_IP = "shared-public-ip"
    SHARED_MAC = "shared-mac"
    STALE = "stale"
    NOT_ON_LAN = "not-on-lan"


_SENTENCES = {
    FaultKind.OTHER_BACKEND: "its backend is {theirs!r:.100}, and ours {ours}",
    FaultKind.OTHER_VNI: "its VNI is {theirs}, and ours {ours}",
    FaultKind.BAD_BACKEND_DATA: "{error}",
    FaultKind.NO_SUBNET: "it has no IPv{version} podCIDR",
    FaultKind.SUBNET_OUTSIDE_NETWORK: "its subnet {subnet} is outside the network {network}",
    FaultKind.SUBNET_TOO_SMALL: "its subnet {subnet} is too small for a gateway and a pod",
    FaultKind.SUBNET_HOLDS_OWN_IP: "its subnet {subnet} holds its own public IP {address}",
    FaultKind.SUBNET_HOLDS_OUR_IP: "its subnet {subnet} holds this host's address {address}",
    FaultKind.SUBNET_OVERLAP: "its subnet {subnet} overlaps that of {rival}",
    FaultKind.BAD_PUBLIC_IP: "its public IP is missing or is not a host's IPv{version} address",
    FaultKind.OUR_PUBLIC_IP: "its public IP {address} is that of this node",
    FaultKind.SHARED_PUBLIC_IP: "its public IP {address} is also that of {rival}",
    FaultKind.SHARED_MAC: "its VtepMAC {mac} is that of {rival}",
    FaultKind.STALE: "it looks stale, since the newer {rival} has its VtepMAC; if so, delete it",
    FaultKind.NOT_ON_LAN: "its public IP is not on this node's LAN",
}


class Fault:
    """A kind and its facts. `str` gives the sentence for people."""

    __slots__ = ("facts", "kind")

    def __init__(self, kind: FaultKind, **facts: object) -> None:
        self.kind, self.facts = kind, facts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fault) and (self.kind, self.facts) == (other.kind, other.facts)

    def __hash__(self) -> int:
        return hash((self.kind, frozenset(self.facts.items())))

    def __str__(self) -> str:
        return _SENTENCES[self.kind].format_map(self.facts)


class BadLease(FlannelError):
    """Another node's lease cannot work on this node."""

    def __init__(self, kind: FaultKind, **facts: object) -> None:
        self.fault = Fault(kind, **facts)
        super().__init__(str(self.fault))
