"""A config's HNS policies, sorted into those that both systems understand and the rest."""

from collections.abc import Sequence

from cni.config import Field, Prefix
from cni.endpoint import Endpoint, Nat, RoutePolicy, add_exceptions
from hns import Policy
from hns.policies import protocol_number, to_v2, v2_name
from vxlan.port_mapping import PortMapping

# A policy with any other setting goes to HNS whole, and Linux refuses it.
_UNDERSTOOD = {
    "OutBoundNAT": {"Exceptions", "MaxPortPoolUsage"},
    "SDNRoute": {"DestinationPrefix", "NextHop", "NeedEncap"},
    "ProviderAddress": {"ProviderAddress"},
    "PortMapping": {"Protocol", "InternalPort", "ExternalPort", "VIP"},
}


def with_policies(endpoint: Endpoint, entries: list[Field]) -> Endpoint:
    understood: dict[str, list[Field]] = {name: [] for name in _UNDERSTOOD}
    opaque = []
    for policy, settings in map(_read, entries):
        given = {key for key, value in policy.settings.items() if value}
        if policy.type in _UNDERSTOOD and given <= _UNDERSTOOD[policy.type]:
            understood[policy.type].append(settings)
        else:
            opaque.append(_with_checked_prefixes(policy, settings))
    mappings = [
        read_port_mapping(settings, "Protocol", "ExternalPort", "InternalPort", "VIP")
        for settings in understood["PortMapping"]
    ]
    return endpoint._replace(
        nat=_merged(understood["OutBoundNAT"]),
        route_policies=list(map(_route, understood["SDNRoute"])),
        port_mappings=[*endpoint.port_mappings, *mappings],
        provider_addresses=[s["ProviderAddress"].address() for s in understood["ProviderAddress"]],
        hns_policies=opaque,
    )


def sparing(endpoint: Endpoint, exceptions: Sequence[Prefix]) -> Endpoint:
    """Add exceptions to each OutBoundNAT. An endpoint that has no NAT gets none."""

    def extended(policy: Policy) -> Policy:
        if policy.type != "OutBoundNAT" or policy.settings.get("Destinations"):
            return policy
        held = [each.prefix() for each in Field(policy.settings)["Exceptions"].items()]
        if held and all(each.version == 6 for each in held):
            return policy
        spared = [str(each) for each in add_exceptions(held, exceptions)]
        return Policy(policy.type, policy.settings | {"Exceptions": spared})

    if not exceptions:
        return endpoint
    nat = endpoint.nat
    return endpoint._replace(
        nat=nat and nat._replace(exceptions=add_exceptions(nat.exceptions, exceptions)),
        hns_policies=list(map(extended, endpoint.hns_policies)),
    )


def read_port_mapping(
    item: Field, protocol: str, host_port: str, pod_port: str, host_ip: str
) -> PortMapping:
    """Read a port mapping, given the names of its keys."""
    try:
        number = protocol_number(item[protocol].value or "tcp")
    except ValueError as error:
        raise item[protocol].error(str(error)) from error
    outer, inner = (item[key].required().number(1, 65535) for key in (host_port, pod_port))
    address = item[host_ip].optional_address()
    if address and address.version == 6:
        address = address.ipv4_mapped or address  # Kubernetes and portmap take it as IPv4.
    return PortMapping(number, outer, inner, address)


def _read(entry: Field) -> tuple[Policy, Field]:
    """The policy, and its settings as a field."""
    # Upstream skips these, so a typing mistake costs a policy and nobody is told.
    if entry["name"].text().strip().lower() != "endpointpolicy":
        raise entry["name"].error(f'{entry["name"].text()!r:.100} must be "EndpointPolicy"')
    written = entry["value"].required()
    try:
        policy = to_v2(written.mapping())
    except ValueError as error:
        raise written.error(str(error)) from error
    origins = {
        v2_name(policy.type, key): f"{place.path}.{key}"
        for place in (written, written["Settings"])
        if isinstance(place.value, dict)
        for key, value in place.value.items()
        if value
    }
    return policy, Field(policy.settings, (written["Settings"] or written).path, origins)


def _merged(policies: list[Field]) -> Nat | None:
    exceptions: list[Prefix] = []
    hns_settings = {}
    for settings in policies:
        exceptions += [item.prefix() for item in settings["Exceptions"].items()]
        if limit := settings["MaxPortPoolUsage"].number(0, 65535):
            hns_settings["MaxPortPoolUsage"] = limit
    return Nat(list(dict.fromkeys(exceptions)), hns_settings=hns_settings) if policies else None


def _route(settings: Field) -> RoutePolicy:
    destination, next_hop = settings["DestinationPrefix"], settings["NextHop"]
    route = RoutePolicy(
        destination.prefix(), next_hop.optional_address(), settings["NeedEncap"].flag()
    )
    if route.next_hop and route.next_hop.version != route.destination.version:
        raise next_hop.error(f"{route.next_hop} is not of the same family as {route.destination}")
    return route


def _with_checked_prefixes(policy: Policy, settings: Field) -> Policy:
    if policy.type == "OutBoundNAT" and settings["Exceptions"]:
        exceptions = [str(item.prefix()) for item in settings["Exceptions"].items()]
        return Policy(policy.type, policy.settings | {"Exceptions": exceptions})
    if policy.type == "SDNRoute":
        destination = str(settings["DestinationPrefix"].prefix())
        return Policy(policy.type, policy.settings | {"DestinationPrefix": destination})
    return policy
