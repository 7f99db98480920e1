"""The checks, by the type of network that they need. A function's docstring is its assumption."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network

import hns
from flannel.tools.selftest import acls, machine, networks, objects, plugins, pods
from flannel.tools.selftest.scratch import REMOTE_SUBNETS, SUBNET, Scratch, expect

# One that measures something returns the milliseconds, by what took them. One that holds in two
# ways says which it saw.
Check = Callable[[Scratch], dict[str, float] | str | None]

_REMOTE_NODE, _REMOTE_MAC = REMOTE_SUBNETS[0][1], "02:00:00:00:00:01"


def network_reads_back(scratch: Scratch) -> None:
    """A network shows the subnet and gateway that it was given."""
    shown = [(subnet.prefix, subnet.gateway) for subnet in scratch.network.subnets]
    expect((SUBNET, SUBNET[1]) in shown, f"it shows {shown}")


def management_address(scratch: Scratch) -> str:
    """A new network gains a management address, and one of the host's adapters has it."""
    address = scratch.until(lambda: scratch.network.provider_address, "it has none")
    scratch.until(lambda: scratch.client.host.adapter_with(address), f"no adapter has {address}")
    return "v2 shows it" if scratch.network.policies_of("ProviderAddress") else "only v1 shows it"


def router_mac(scratch: Scratch) -> None:
    """An overlay gains a DrMacAddress with no External network beside it."""
    scratch.until(lambda: scratch.network.router_mac, "it has none")


def host_route(scratch: Scratch) -> None:
    """An overlay accepts HostRoute, and shows it afterwards."""
    scratch.client.modify_network(scratch.network.id, "Add", [hns.policy("HostRoute")])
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


def pod_settings(scratch: Scratch) -> None:
    """An overlay endpoint shows the MAC, gateway and DNS settings that it was given."""
    wanted = scratch.new_endpoint()
    wanted.mac, wanted.routes = "0E-2A-c6-12-fc-63", [hns.Route.default(SUBNET[1])]
    wanted.dns = hns.Dns(servers=[str(SUBNET[53])], search=["a.test", "b.test"])

    def settings(endpoint: hns.Endpoint) -> tuple[object, ...]:
        dns = endpoint.dns or hns.Dns()
        return endpoint.mac.lower(), endpoint.gateway, dns.servers, dns.search

    shown = settings(scratch.client.create_endpoint(wanted))
    expect(shown == settings(wanted), f"it shows {shown}")


def second_nat(scratch: Scratch) -> None:
    """Where HNS has DSR, an endpoint with an OutBoundNAT takes a second one for loopback later."""
    client, nat = scratch.client, hns.policy("OutBoundNAT", Exceptions=SUBNET)
    if client.version().supports("DSR"):
        created = client.create_endpoint(wanted := scratch.new_endpoint(nat))
        loopback = hns.policy("OutBoundNAT", Destinations=wanted.ip_configs[0].address)
        client.modify_endpoint(created.id, "Add", [loopback])
        kept = client.endpoint(created.id).policies_of("OutBoundNAT")
        expect(len(kept) == 2, f"it shows {len(kept)}")


def remote_endpoint(scratch: Scratch) -> None:
    """The v1 API marks a remote endpoint as one."""
    remote = hns.Endpoint.remote(scratch.network.id, SUBNET[200], _REMOTE_MAC, _REMOTE_NODE)
    created = scratch.client.create_endpoint(remote)
    marks = [
        each.is_remote for each in scratch.client.endpoint_summaries() if each.id == created.id
    ]
    expect(marks == [True], "it is not marked")


def host_gateway(scratch: Scratch) -> None:
    """An endpoint attached to the host, even twice, is an adapter that forwards and routes."""
    client, host, wanted = scratch.client, scratch.client.host, scratch.new_endpoint()
    wanted.ip_configs = [hns.IpConfig(address=SUBNET[2])]
    endpoint_id = client.v1.create_endpoint(wanted).as_endpoint().id
    client.v1.attach_to_host(endpoint_id)
    with suppress(hns.AlreadyExistsError):  # The daemon asks again until the adapter appears.
        client.v1.attach_to_host(endpoint_id)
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
    shared = {"IsolationId": networks.VNI, "ProviderAddress": _REMOTE_NODE}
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

    scratch.client.modify_network(scratch.network.id, "Add", sent)
    expect(len(read := held()) == len(sent), f"{len(read)} of {len(sent)} read back")
    scratch.client.modify_network(scratch.network.id, "Remove", read)
    expect(not (left := held()), f"{len(left)} of {len(sent)} are still there")


def _comparable(route: hns.Policy) -> list[str]:
    keys = ("DestinationPrefix", "IsolationId", "ProviderAddress", "DistributedRouterMacAddress")
    return [str(route.settings.get(key)).lower().replace("-", ":") for key in keys]


WITHOUT_A_NETWORK: list[Check] = [machine.host_process, machine.file_in_use]
BY_NETWORK_TYPE: dict[str, list[Check]] = {
    "NAT": [
        objects.missing_objects,
        objects.empty_listing,
        objects.one_listing,
        objects.v1_endpoint,
        objects.duplicate_address,
        objects.namespace_membership,
        objects.repeated_removal,
        objects.vanished_namespace,
        objects.namespace_type,
        objects.exact_name,
        objects.assigned_address,
        objects.unknown_key,
        objects.v1_error,
        objects.unnamed_endpoint,
        objects.removal_from_namespace,
    ],
    "Overlay": [
        network_reads_back,
        management_address,
        router_mac,
        networks.chosen_mac,
        networks.existing_switch,
        host_route,
        single_policy,
        policy_batch,
        overlay_port_mapping,
        pod_settings,
        second_nat,
        pods.nat_update,
        pods.bandwidth,
        pods.acl_update,
        acls.acl_lists,
        acls.acl_size,
        acls.acl_removal,
        remote_endpoint,
        plugins.win_overlay,
    ],
    "L2Bridge": [
        network_reads_back,
        management_address,
        networks.existing_switch,
        host_gateway,
        networks.adapter_mtu,
        pods.nat_update,
        pods.bandwidth,
        pods.acl_update,
        acls.acl_lists,
        acls.acl_removal,
        pods.local_routed_vip,
        plugins.win_bridge,
    ],
}
