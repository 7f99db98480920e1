"""The bridges and VTEPs of a Linux node, for `uninstall`. One that others use keeps their part."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from cni.config import Prefix
from flannel.errors import check_writes
from flannel.model.netconf import NetConf
from flannel.tools.install import Step
from vxlan import addresses, links, peers, routes, veths, vtep
from vxlan.links import InterfaceAddress, Link
from vxlan.netlink import Socket


def delete_link(name: str) -> Step:
    def delete() -> None:
        with Socket() as socket:
            socket.write(links.delete(name))

    return Step(f"delete the link {name}", delete)


def bridge_steps(
    socket: Socket,
    pods: Collection[Link],
    names: Collection[str],
    networks: Collection[Prefix],
    subnets: Collection[Prefix],
) -> Iterator[Step]:
    """For the bridges that have our pods or their gateway. `names` are those that configs name."""
    every, masters = links.every(socket), {pod.master for pod in pods}
    for bridge in (link for link in every if link.kind == "bridge"):
        entries = addresses.held(socket, bridge)
        held = [each.address for each in entries]
        marked = {each.address for each in entries if each.is_marked}
        is_named = bridge.name in names or bridge.ifindex in masters
        gateways = [
            each
            for each in held
            if each in marked or each.ip == each.network.network_address + 1
            if each.network in subnets or (is_named and _is_inside(each, networks))
        ]
        if not gateways and bridge.ifindex not in masters:
            continue
        ports = [e.name for e in every if e.master == bridge.ifindex and e not in pods]
        others = [each for each in held if each not in gateways]
        led = [*_routes(socket, bridge), *_permanent_neighbours(socket, bridge)]
        if not (theirs := [*ports, *others, *led]):
            yield delete_link(bridge.name)
            continue
        # Routes and neighbours would go with the gateway, and a guest in its subnet needs it.
        unused = [g for g in gateways if not (led or _has_guests(socket, every, ports, g.network))]
        yield Step(_leaving(bridge, theirs), partial(_delete_addresses, bridge, unused))


def vtep_steps(socket: Socket, config: NetConf, subnets: Collection[Prefix]) -> Iterator[Step]:
    vni = config.shared_settings().get("vni", 0)
    if not any(vtep.is_flannels(name, vni) for name in config.linux_devices()):
        return
    link, starts = links.get(socket, config.name), {each.network_address for each in subnets}

    def is_ours(entry: addresses.Held) -> bool:
        ip = entry.address.ip
        return entry.is_marked or (ip in starts if starts else ip in config.network)

    held = addresses.held(socket, link)
    own = [each.address for each in held if is_ours(each)]
    others = [each.address for each in held if not is_ours(each)]
    entries = peers.held_entries(socket, link.ifindex, config.network)
    needing_an_address = [
        *(_routes(socket, link) - entries.routes),
        *(_permanent_neighbours(socket, link) - entries.neighbours),
    ]
    fdb = routes.FDB.entries(socket, link.ifindex) - entries.fdb
    if not (theirs := [*others, *needing_an_address, *fdb]):
        yield delete_link(link.name)
        return
    # A link that loses its last address loses its routes and neighbours too.
    if needing_an_address and all(each.version != config.network.version for each in others):
        own = []

    def strip() -> None:
        outcome = peers.sync(link.ifindex, config.network, [])
        check_writes(outcome.writes, outcome.failures)
        _delete_addresses(link, own)

    yield Step(_leaving(link, theirs), strip)


def _is_inside(address: InterfaceAddress, networks: Collection[Prefix]) -> bool:
    return any(
        address.ip in each and address.network.prefixlen > each.prefixlen for each in networks
    )


def _has_guests(socket: Socket, every: list[Link], ports: list[str], subnet: Prefix) -> bool:
    found = (veths.addresses_behind(socket, link) for link in every if link.name in ports)
    return any(address in subnet for addresses in found for address in addresses)


def _routes(socket: Socket, link: Link) -> set[routes.Route]:
    return {route for version in (4, 6) for route in routes.routes(socket, version, link.ifindex)}


def _permanent_neighbours(socket: Socket, link: Link) -> set[routes.Neighbour]:
    return {e for table in routes.NEIGHBOURS.values() for e in table.entries(socket, link.ifindex)}


def _leaving(link: Link, theirs: Sequence[object]) -> str:
    return (
        f"take our part off the link {link.name}, and leave it for {theirs[0]}, which is not ours"
    )


def _delete_addresses(link: Link, doomed: Collection[InterfaceAddress]) -> None:
    with Socket() as socket:
        held = addresses.held(socket, link)
        addresses.remove(socket, link, [each for each in held if each.address in doomed], held)
