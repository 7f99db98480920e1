"""Reading the simulator's objects, which it keeps in the v2 spelling. `_` keys are its own."""

from uuid import UUID

E_FAIL = 0x80004005
NOT_FOUND = 0x80070490
RPC_UNAVAILABLE = 0x800706BA
OBJECT_EXISTS = 0x80071392
BAD_JSON = 0x803B001B
NO_ADAPTER, NO_CONTAINER = 0x803B0006, 0xC037010E
POLICY_MISSING, POLICY_EXISTS, PORT_EXISTS = 0x803B0008, 0x803B0012, 0x803B0013
ATTACHED, BAD_ADDRESS = 0x803B0014, 0x803B002F


class Refusal(Exception):
    def __init__(self, code, text="Refusé par le simulateur"):
        self.code, self.text = code, text


def subnets(network):
    return [subnet for ipam in network.get("Ipams", []) for subnet in ipam["Subnets"]]


def gateways(holder):
    routes = holder.get("Routes", [])
    return [route.get("NextHop") for route in routes if route["DestinationPrefix"].endswith("/0")]


def addresses(endpoint):
    return [config["IpAddress"] for config in endpoint.get("IpConfigurations", [])]


def settings(holder, policy_type):
    return [p["Settings"] for p in holder.get("Policies", []) if p["Type"] == policy_type]


def is_on(endpoint, network):
    return UUID(endpoint["HostComputeNetwork"]) == UUID(network["ID"])


def is_external(network):
    return network["Type"] in ("Overlay", "L2Bridge", "L2Tunnel", "Transparent")
