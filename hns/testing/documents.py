"""Reading the simulator's objects, which it keeps in the v2 spelling. `_` keys are its own."""

from typing import Any
from uuid import UUID

Document = dict[str, Any]

E_FAIL = 0x80004005
NOT_FOUND = 0x80070490
RPC_UNAVAILABLE = 0x800706BA
OBJECT_EXISTS = 0x80071392
BAD_JSON, BAD_PARAMETER, BAD_POLICY = 0x803B001B, 0x80070057, 0x803B000D
NO_SWITCH_PORT, HAS_REFERENCES = 0x803B0007, 0x803B002C
NO_ADAPTER, NO_CONTAINER = 0x803B0006, 0xC037010E
POLICY_MISSING, POLICY_EXISTS, PORT_EXISTS = 0x803B0008, 0x803B0012, 0x803B0013
ATTACHED, BAD_ADDRESS = 0x803B0014, 0x803B002F
UNNAMED = "Ethernet"  # The name that HNS gives to an endpoint that has none.


class Refusal(Exception):
    """HNS fails the call. Its text is not English, because the real text is localised."""

    def __init__(self, code: int, text: str = "Refusé par le simulateur") -> None:
        self.code, self.text = code, text


def subnets(network: Document) -> list[Document]:
    return [subnet for ipam in network.get("Ipams", []) for subnet in ipam["Subnets"]]


def gateways(holder: Document) -> list[str]:
    routes = holder.get("Routes", [])
    return [route.get("NextHop") for route in routes if route["DestinationPrefix"].endswith("/0")]


def default_route(gateway: str) -> Document:
    return {"NextHop": gateway, "DestinationPrefix": "::/0" if ":" in gateway else "0.0.0.0/0"}


def addresses(endpoint: Document) -> list[str]:
    return [config["IpAddress"] for config in endpoint.get("IpConfigurations", [])]


def settings(holder: Document, policy_type: str) -> list[Document]:
    return [p["Settings"] for p in holder.get("Policies", []) if p["Type"] == policy_type]


def is_on(endpoint: Document, network: Document) -> bool:
    return UUID(endpoint["HostComputeNetwork"]) == UUID(network["ID"])


def is_external(network: Document) -> bool:
    return network["Type"] in ("Overlay", "L2Bridge", "L2Tunnel", "Transparent")
