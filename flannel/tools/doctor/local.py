"""Checks of this node that are the same on both systems."""

from collections.abc import Iterable, Iterator
from itertools import islice
from os.path import realpath

from cni.config import Address
from cni.subnet_env import DEFAULT_PATH
from flannel.backends.underlay import Locator, Underlay
from flannel.errors import SetupError
from flannel.model.options import Options
from flannel.tools.doctor.check import START_FLANNELD, Problem, some
from flannel.tools.survey import peers
from flannel.tools.survey.addresses import Addresses
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.system import holds_subnet
from vxlan import links
from vxlan.netlink import Socket

_MOST_LOOKED_UP = 16


def daemon(node: NodeSurvey) -> Iterator[Problem]:
    """Pods keep their network without it, so it fails only where they never had one."""
    held, cause = node.daemon, f"flanneld is {node.daemon.summary}"
    if not held.is_ready and not if_known(lambda: node.env):
        yield Problem("fail", cause, "start flanneld, or put right what it reports")
    elif not held.document:
        yield Problem("not checked", held.error, "if Go's flanneld runs here, see its log")
    elif not held.is_ready:
        yield Problem("warn", cause, "until it is ready, this node may miss changes in the cluster")


def interface(node: NodeSurvey) -> Iterator[Problem]:
    for config in node.configs:
        own, device = node.underlay(config), node.device(config)
        where = f"flanneld uses {own.name} ({own.address})"
        if node.client and device and device.local not in (None, own.address):
            remedy = f"drain the node, delete the HNS network {device.name}, and restart flanneld"
            yield Problem("fail", f"{where}, but {device.name} is bound to {device.local}", remedy)
        hosts = {p.public_ip: p.name for p in peers.of(node) if p.public_ip and p.state != "stale"}
        remedy = "start flanneld with --iface, or with --iface-can-reach=<another node's address>"
        if own.public_ip in hosts:  # As on VirtualBox, where each first interface is 10.0.2.15.
            yield Problem("fail", f"{where}, and so does {hosts[own.public_ip]}", remedy)
        of_family = (a for a in hosts if a.version == config.network.version and a != own.public_ip)
        ways = {a: _way_to(node, a) for a in islice(of_family, _MOST_LOOKED_UP)}
        if ways and all(way and way.ifindex != own.ifindex for way in ways.values()):
            address, way = next(iter(ways.items()))
            assert way is not None
            # Anything less may be a routed network of the pods' own.
            is_sure = not node.client and _is_on_lan(way, address) and not _is_on_lan(own, address)
            cause = f"{where}, but the other nodes are reached over {way.name} ({way.address})"
            yield Problem("fail" if is_sure else "warn", cause, remedy)


def subnet_env(node: NodeSurvey) -> Iterator[Problem]:
    try:
        env = node.env
    except SetupError as error:
        yield Problem("fail", f"no pod can start: {error}", START_FLANNELD)
        return
    read = node.plugin["subnetFile"].text(DEFAULT_PATH)
    if node.plugin["type"].value == "flannel" and realpath(read) != realpath(node.subnet_file):
        cause = f"the flannel plugin reads {read}, and flanneld writes {node.subnet_file}"
        yield Problem("fail", cause, "make the CNI config's subnetFile that of --subnet-file")
    stale = f"{node.subnet_file} is stale: it has"
    for config in node.configs:
        if config.network not in env.networks:
            yield Problem(
                "fail", f"{stale} {_all(env.networks)}, not {config.network}", START_FLANNELD
            )
        device = node.device(config)
        if device and not if_known(lambda: node.leases):
            if not any(holds_subnet(device, subnet) for subnet in env.subnets):
                cause = f"{stale} {_all(env.subnets)}, and {device.name} {device.subnet_start}"
                yield Problem("fail", cause, START_FLANNELD)
        elif (leased := node.claim(config).subnet) not in env.subnets:
            yield Problem(
                "fail", f"{stale} {_all(env.subnets)}, and the lease {leased}", START_FLANNELD
            )
    if env.mtu > (most := min(each.pod_mtu(node.underlay(each).mtu) for each in node.configs)):
        yield Problem("fail", f"{stale} the MTU {env.mtu}, and only {most} fits", START_FLANNELD)


def leaked_addresses(node: NodeSurvey) -> Iterator[Problem]:
    reserved = Addresses(node).listed()
    leaked = [each.address for each in reserved if each.state == "leaked"]
    unknown = [each.address for each in reserved if each.state == "unknown"]
    cause, remedy = f"no pod has {_all(leaked)}", "run `pyflannel ipam release`"
    if not leaked:
        cause = f"nothing shows who uses {_all(unknown)}"
        remedy = "see `pyflannel ipam`, and delete the files of those that nobody needs"
    env = if_known(lambda: node.env)
    for subnet in env.subnets if env else []:
        if any(address in subnet for address in leaked or unknown):
            # Its first two addresses and its last are no pod's, and Windows may take more.
            room = subnet.num_addresses - 3
            if node.client:
                room -= node.configs[0].windows_host_addresses
            if len({each.address for each in reserved if each.address in subnet}) >= room:
                yield Problem("fail", f"{subnet} is full, and {cause}", remedy)
                return
    if leaked:
        yield Problem("warn", f"{cause}, though reserved", remedy)


def _way_to(node: NodeSurvey, address: Address) -> Underlay | None:
    options = Options(iface_can_reach=address)
    return if_known(Locator(node.system.host, options, address.version).locate)


def _is_on_lan(way: Underlay, address: Address) -> bool:
    with Socket() as socket:
        held = links.addresses(socket, links.get(socket, way.name))
    return any(address in each.network for each in held)


def _all(values: Iterable[object]) -> str:
    return some([str(each) for each in values])
