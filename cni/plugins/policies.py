"""A config's HNS policies, sorted into those that both systems understand and the rest."""

from cni.config import Field
from cni.endpoint import Endpoint, Nat, PortMapping, RoutePolicy
from hns import Policy
from hns.policies import protocol_number, to_v2

# A policy with any other setting goes to HNS whole, and Linux refuses it.
_UNDERSTOOD = {
    "OutBoundNAT": {"Exceptions", "MaxPortPoolUsage"},
    "SDNRoute": {"DestinationPrefix", "NextHop", "NeedEncap"},
    "ProviderAddress": {"ProviderAddress"},
    "PortMapping": {"Protocol", "InternalPort", "ExternalPort", "VIP"},
}


def with_policies(endpoint: Endpoint, policies: list[Field]) -> Endpoint:
    for entry in policies:
        # Upstream skips these, so a typing mistake costs a policy and nobody is told.
        if entry["name"].text().strip().lower() != "endpointpolicy":
            raise entry["name"].error(f'{entry["name"].text()!r} must be "EndpointPolicy"')
        endpoint = _with_policy(endpoint, entry["value"].required())
    return endpoint


def read_port_mapping(
    item: Field, protocol: str, host_port: str, pod_port: str, host_ip: str
) -> PortMapping:
    """Read one, given the names of its keys."""
    try:
        number = protocol_number(item[protocol].value or "tcp")
    except ValueError as error:
        raise item[protocol].error(str(error)) from error
    outer, inner = (item[key].required().number(1, 65535) for key in (host_port, pod_port))
    return PortMapping(number, outer, inner, item[host_ip].optional_address())


def _with_policy(endpoint: Endpoint, written: Field) -> Endpoint:
    try:
        policy = to_v2(written.mapping())
    except ValueError as error:
        raise written.error(str(error)) from error
    settings = Field(policy.settings, f"{written.path}.{policy.type}")
    given = {key for key, value in policy.settings.items() if value}
    if policy.type not in _UNDERSTOOD or not given <= _UNDERSTOOD[policy.type]:
        opaque = _with_checked_prefixes(policy, settings)
        return endpoint._replace(hns_policies=[*endpoint.hns_policies, opaque])
    if policy.type == "OutBoundNAT":
        return endpoint._replace(nat=_merged(endpoint.nat or Nat(), settings))
    if policy.type == "SDNRoute":
        return endpoint._replace(route_policies=[*endpoint.route_policies, _route(settings)])
    if policy.type == "PortMapping":
        mapping = read_port_mapping(settings, "Protocol", "ExternalPort", "InternalPort", "VIP")
        return endpoint._replace(port_mappings=[*endpoint.port_mappings, mapping])
    address = settings["ProviderAddress"].address()
    return endpoint._replace(provider_addresses=[*endpoint.provider_addresses, address])


def _merged(nat: Nat, settings: Field) -> Nat:
    exceptions = [*nat.exceptions, *(item.prefix() for item in settings["Exceptions"].items())]
    if limit := settings["MaxPortPoolUsage"].number(0, 65535):
        nat = nat._replace(hns_settings={"MaxPortPoolUsage": limit})
    return nat._replace(exceptions=list(dict.fromkeys(exceptions)))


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
