"""The checks, by the type of network that they need. A function's docstring is its assumption."""

from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Network
from uuid import uuid4

import hns
from flannel.selftest.scratch import REMOTE_SUBNETS, SUBNET, Scratch, expect, id_of, refused

Check = Callable[[Scratch], None]

VNI = 9998
_REMOTE_NODE, _REMOTE_MAC = REMOTE_SUBNETS[0][1], "02:00:00:00:00:01"


def missing_objects(scratch: Scratch) -> None:
    """Opening what does not exist gives a not-found code that we know."""
    client = scratch.client
    for read in (client.network, client.endpoint, client.namespace):
        with refused(hns.NotFoundError):
            read(uuid4())


def empty_listing(scratch: Scratch) -> None:
    """A name that matches nothing gives an empty list, not an error."""
    expect(not scratch.client.endpoints(f"{scratch.name}-absent"), "it listed an endpoint")


def one_listing(scratch: Scratch) -> None:
    """The v1 API lists an endpoint made through v2, with its name, network and address."""
    created = scratch.client.create_endpoint(wanted := scratch.new_endpoint())
    listed = [
        (each.name, each.network_id, each.ipv4)
        for each in scratch.client.endpoint_summaries()
        if each.id == created.id
    ]
    expected = (wanted.name, wanted.network_id, wanted.ip_configs[0].address)
    expect(listed == [expected], f"it listed {listed}")


def v1_endpoint(scratch: Scratch) -> None:
    """The v2 API finds and deletes an endpoint made through v1."""
    created = scratch.client.v1.create_endpoint(scratch.new_endpoint())
    found = scratch.client.endpoints(created.name)
    expect([each.id for each in found] == [created.id], "v2 did not find it by name")
    scratch.client.delete_endpoint(id_of(found[0]))
    expect(not scratch.client.endpoints(created.name), "it is still listed")


def duplicate_address(scratch: Scratch) -> None:
    """A second endpoint cannot take an address that is in use."""
    first, second = scratch.new_endpoint(), scratch.new_endpoint()
    second.ip_configs = first.ip_configs
    scratch.client.create_endpoint(first)
    with refused():
        scratch.client.create_endpoint(second)


def namespace_membership(scratch: Scratch) -> None:
    """An endpoint shows the namespace that it has joined, and none once it has left."""
    client = scratch.client
    namespace_id = id_of(client.create_namespace(hns.Namespace()))
    scratch.afterwards(partial(client.delete_namespace, namespace_id))
    endpoint_id = id_of(client.create_endpoint(scratch.new_endpoint()))
    with client.open_namespace(namespace_id) as namespace:
        namespace.add_endpoint(endpoint_id)
        try:
            shown = client.endpoint(endpoint_id).namespace_id
        finally:
            namespace.remove_endpoint(endpoint_id)
    expect(shown == namespace_id, f"it showed {shown}")
    expect(client.endpoint(endpoint_id).namespace_id is None, "it still shows one")


def management_address(scratch: Scratch) -> None:
    """A new network gains a ProviderAddress, and one of the host's adapters has it."""
    address = scratch.until(lambda: scratch.network.provider_address, "it has none")
    scratch.until(lambda: scratch.client.host.adapter_with(address), f"no adapter has {address}")


def router_mac(scratch: Scratch) -> None:
    """An overlay gains a DrMacAddress with no External network beside it."""
    scratch.until(lambda: scratch.network.router_mac, "it has none")


def host_route(scratch: Scratch) -> None:
    """An overlay accepts HostRoute, and shows it afterwards."""
    scratch.client.modify_network(id_of(scratch.network), "Add", [hns.policy("HostRoute")])
    expect(scratch.network.policies_of("HostRoute"), "it does not show it")


def single_policy(scratch: Scratch) -> None:
    """A RemoteSubnetRoute reads back as it was sent, and can be removed as it was read."""
    _round_trip(scratch, REMOTE_SUBNETS[:1])


def policy_batch(scratch: Scratch) -> None:
    """Several RemoteSubnetRoutes can be added in one request, and removed in one."""
    _round_trip(scratch, REMOTE_SUBNETS[1:])


def overlay_port_mapping(scratch: Scratch) -> None:
    """An overlay endpoint keeps a PortMapping; whether it forwards is not tested."""
    mapping = hns.policy("PortMapping", Protocol="tcp", InternalPort=80, ExternalPort=49151)
    created = scratch.client.create_endpoint(scratch.new_endpoint(mapping))
    expect(created.policies_of("PortMapping"), "the policy is gone")


def remote_endpoint(scratch: Scratch) -> None:
    """The v1 API marks a remote endpoint as one."""
    remote = hns.Endpoint.remote(id_of(scratch.network), SUBNET[200], _REMOTE_MAC, _REMOTE_NODE)
    created = scratch.client.create_endpoint(remote)
    marks = [
        each.is_remote for each in scratch.client.endpoint_summaries() if each.id == created.id
    ]
    expect(marks == [True], "it is not marked")


def host_gateway(scratch: Scratch) -> None:
    """An endpoint attached to the host becomes an adapter, which takes forwarding and routes."""
    client, host, wanted = scratch.client, scratch.client.host, scratch.new_endpoint()
    wanted.ip_configs = [hns.IpConfig(address=SUBNET[2])]
    client.v1.attach_to_host(id_of(client.v1.create_endpoint(wanted).as_endpoint()))
    adapter = scratch.until(lambda: host.adapter_with(SUBNET[2]), "no adapter has its address")
    host.enable_forwarding(adapter.ifindex)
    expect(not host.enable_forwarding(adapter.ifindex), "forwarding does not read back as on")
    route = hns.HostRoute(REMOTE_SUBNETS[0], SUBNET[3], adapter.ifindex)
    scratch.afterwards(partial(host.delete_route, route))
    host.add_route(route)
    expect(route in host.routes(), "the route does not read back")
    host.delete_route(route)
    expect(route not in host.routes(), "the route is still there")


def _round_trip(scratch: Scratch, subnets: list[IPv4Network]) -> None:
    shared = {"IsolationId": VNI, "ProviderAddress": _REMOTE_NODE}
    sent = [
        hns.policy(
            "RemoteSubnetRoute",
            DestinationPrefix=subnet,
            DistributedRouterMacAddress=_REMOTE_MAC,
            **shared,
        )
        for subnet in subnets
    ]

    def held() -> list[hns.Policy]:
        routes = scratch.network.policies_of("RemoteSubnetRoute")
        return [each for each in routes if _comparable(each) in map(_comparable, sent)]

    scratch.client.modify_network(id_of(scratch.network), "Add", sent)
    expect(len(read := held()) == len(sent), f"{len(read)} of {len(sent)} read back")
    scratch.client.modify_network(id_of(scratch.network), "Remove", read)
    expect(not (left := held()), f"{len(left)} of {len(sent)} are still there")


def _comparable(route: hns.Policy) -> list[str]:
    keys = ("DestinationPrefix", "IsolationId", "ProviderAddress", "DistributedRouterMacAddress")
    return [str(route.settings.get(key)).lower().replace("-", ":") for key in keys]


BY_NETWORK_TYPE: dict[str, list[Check]] = {
    "NAT": [
        missing_objects,
        empty_listing,
        one_listing,
        v1_endpoint,
        duplicate_address,
        namespace_membership,
    ],
    "Overlay": [
        management_address,
        router_mac,
        host_route,
        single_policy,
        policy_batch,
        overlay_port_mapping,
        remote_endpoint,
    ],
    "L2Bridge": [management_address, host_gateway],
}
