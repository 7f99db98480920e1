"""What a conflist can get wrong, given what is known of the node and the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from netaddr import IPSet

from cni.config import Address, Field, Prefix
from cni.endpoint import Endpoint
from cni.errors import CniError
from flannel.model.netconf import NetConf
from flannel.tools.config.rehearsal import OUR_TYPES, Rehearsal, chain, rehearse
from flannel.tools.findings import Finding, Verdict

_LINUX_ONLY = ("bridge", "portmap", "bandwidth", "firewall", "tuning")
_GIVE_SERVICES = "pass --service-cidr, or a --kubeconfig that may list servicecidrs"
_REGENERATE = "`pyflannel config` writes a config that works"


class Context(NamedTuple):
    windows: bool
    net_confs: Sequence[NetConf] = ()  # As this system reads them.
    service_cidrs: Sequence[Prefix] = ()
    node_address: Address | None = None
    ip_masq: bool = True  # The daemon's.


def check_conflist(document: Field, source: str, context: Context) -> list[Finding]:
    """A .conflist or a .conf. Each cause starts with `source`."""
    try:
        findings = list(_check(document, context))
    except CniError as error:
        remedy = error.details or f"correct that field; {_REGENERATE}"
        findings = [Finding("fail", "conflist", str(error), remedy)]
    return [each._replace(cause=f"{source}: {each.cause}") for each in findings]


def _check(document: Field, context: Context) -> Iterator[Finding]:
    first, *later = [each["type"].required().text() for each in chain(document)]
    if first not in OUR_TYPES:
        cause = f"its first plugin is {first!r}, which is not flannel"
        yield Finding("fail", "conflist-foreign", cause, _REGENERATE)
        return
    networks = [each.network for each in context.net_confs]
    trial = rehearse(document, networks, windows=context.windows, ip_masq=context.ip_masq)
    if context.windows and (alien := [t for t in (trial.attacher, *later) if t in _LINUX_ONLY]):
        cause = f"the plugin {alien[0]} exists only on Linux"
        yield Finding("fail", "conflist-system", cause, "use `pyflannel config --os=windows`")
        return
    system = "Windows" if context.windows else "Linux"
    yield Finding("ok", "conflist", f"{trial.attacher} accepts it on {system}")
    yield from _version(document)
    for warning in trial.warnings:
        yield Finding("warn", "unread-key", warning, "move or remove it")
    if first != "flannel" and networks and (stray := _outside(trial.subnets, networks)):
        cause = f"ipam allocates from {stray}, outside the cluster network {_listed(networks)}"
        yield Finding("fail", "ipam-range", cause, "use this node's podCIDR")
    if not trial.endpoint:
        cause = f"the keys of {trial.attacher} are its own, since it is not one of ours"
        yield Finding("not checked", "conflist-delegate", cause)
        return
    has_runtime_dns = chain(document)[0]["capabilities"]["dns"].flag()
    if context.windows:
        yield from _network(document["name"].text(), trial.endpoint, context)
        yield from _cluster_exception(trial, context, via_flannel=first == "flannel")
        yield from _services(trial.endpoint, context)
        yield from _node(trial.endpoint, context.node_address)
        yield from _gateway(trial, chain(document)[0], context)
        yield from _no_nat(trial.endpoint)
        if not has_runtime_dns:
            yield from _search(trial.endpoint)
    elif not trial.endpoint.link.default_route and all(r.prefixlen for r in trial.routes):
        cause = "pods get no default route, so they reach other pods and nothing else"
        yield Finding("warn", "default-route", cause, 'give the delegate "isDefaultGateway": true')
    yield from _dns(trial.endpoint, has_runtime_dns, context)


def _version(document: Field) -> Iterator[Finding]:
    problems = {
        "": "it has no cniVersion, which runtimes take for the oldest",
        "1.1.0": "containerd 1.6 rejects cniVersion 1.1.0",
    }
    if cause := problems.get(document["cniVersion"].text()):
        yield Finding("warn", "cni-version", cause, 'set "cniVersion": "1.0.0"')


def _gateway(trial: Rehearsal, plugin: Field, context: Context) -> Iterator[Finding]:
    """On host-gw only the host's endpoint, at the subnet's second address, routes for pods."""
    assert trial.endpoint
    port, is_ours = trial.endpoint.port, plugin["ipam"]["type"].text("host-local") == "host-local"
    fits = any(each.endpoint_kind == trial.endpoint.kind for each in context.net_confs)
    if not (fits and is_ours and trial.attacher == "sdnbridge") or port.forces_host_gateway:
        return
    hops = [*port.given_gateways, *trial.gateways, *port.fallback_gateways]
    gateway = next((each for each in hops if each.version == 4), None)
    # Any subnet starts at a multiple of four. Under flannel, which one it is is not known here.
    if gateway is None or int(gateway) % 4 != 2:
        cause = "sdnbridge gives pods a gateway that is not the subnet's .2, which host-gw needs"
        remedy = 'set "optionalFlags": {"forceBridgeGateway": true}'
        yield Finding("warn", "bridge-gateway", cause, remedy)


def _no_nat(endpoint: Endpoint) -> Iterator[Finding]:
    whole = (each for each in endpoint.hns_policies if each.type == "OutBoundNAT")
    if not endpoint.nat and all(each.settings.get("Destinations") for each in whole):
        cause = "pods get no NAT, so they reach only hosts that have a route back to them"
        remedy = "add an OutBoundNAT policy that spares the cluster and service ranges"
        yield Finding("warn", "nat-missing", cause, remedy)


def _search(endpoint: Endpoint) -> Iterator[Finding]:
    first = next(iter(endpoint.dns.search), "")
    if first.lower().split(".")[1:2] == ["svc"]:
        cause = f"pods of every namespace search {first} first"
        remedy = 'give the plugin "capabilities": {"dns": true}'
        yield Finding("warn", "dns-search", cause, remedy)


def _network(name: str, endpoint: Endpoint, context: Context) -> Iterator[Finding]:
    if not context.net_confs:
        cause = f"whether the daemon's HNS network is named {name}"
        yield Finding("not checked", "network-name", cause, "give net-conf.json as well")
        return
    config = context.net_confs[0]
    if endpoint.kind != config.endpoint_kind:
        cause = f"its plugin is for {endpoint.kind} networks, and the backend is {config.backend}"
        yield Finding("fail", "plugin-backend", cause, f"use {config.windows_plugin}")
    if name.lower() == config.name.lower():
        yield Finding("ok", "network-name", f"it names the daemon's HNS network, {name}")
    else:
        cause = f"it names the network {name}, and the daemon makes {config.name}"
        yield Finding("fail", "network-name", cause, f'set "name": "{config.name}"')


def _cluster_exception(
    trial: Rehearsal, context: Context, *, via_flannel: bool
) -> Iterator[Finding]:
    code, networks = "nat-cluster-range", [each.network for each in context.net_confs]
    if not trial.endpoint or not trial.endpoint.nat:
        return
    if not networks:
        cause = "whether NAT spares the cluster network"
        yield Finding("not checked", code, cause, "give net-conf.json as well")
    elif lacking := _outside(networks, trial.endpoint.nat.exceptions):
        cause = f"the NAT exceptions lack {lacking}, so other nodes' pods see this node's address"
        yield Finding("fail", code, cause, f"add {lacking} to OutBoundNAT's exceptions")
    elif via_flannel and (lacking := _outside(networks, trial.spared_as_written)):
        cause = f"the NAT exceptions lack {lacking}; our plugins add it, and Go's may not"
        yield Finding("warn", code, cause, f"add {lacking} to OutBoundNAT's exceptions")
    else:
        yield Finding("ok", code, f"NAT spares the cluster network {_listed(networks)}")


def _services(endpoint: Endpoint, context: Context) -> Iterator[Finding]:
    code, services = "nat-service-range", [p for p in context.service_cidrs if p.version == 4]
    if not services:
        cause = "whether NAT spares the service range, and a route policy covers it"
        yield Finding("not checked", code, cause, _GIVE_SERVICES)
        return
    if endpoint.nat and (lacking := _outside(services, endpoint.nat.exceptions)):
        cause = f"the NAT exceptions lack {lacking}, so pods cannot reach Services there"
        yield Finding("fail", code, cause, f"add {lacking} to OutBoundNAT's exceptions")
    elif endpoint.nat:
        yield Finding("ok", code, f"NAT spares the service range {_listed(services)}")
    routed = [route.destination for route in endpoint.route_policies if route.need_encap]
    if lacking := _outside(services, routed):
        remedy = f"add an SDNRoute policy with DestinationPrefix {lacking} and NeedEncap true"
        yield Finding("warn", "service-route", f"no route policy covers {lacking}", remedy)


def _node(endpoint: Endpoint, node: Address | None) -> Iterator[Finding]:
    if not node:
        return
    for address in endpoint.provider_addresses:
        if address != node:
            cause = f"its ProviderAddress is {address}, and this node's address is {node}"
            yield Finding("warn", "provider-address", cause, "correct it, or remove the policy")
    # On a bridge network that is the custom, since the LAN's hosts are the other nodes.
    if not endpoint.nat or endpoint.kind != "overlay":
        return
    for spared in endpoint.nat.exceptions:
        if node in spared and spared.num_addresses > 1:
            cause = f"NAT spares {spared}, which holds the node's LAN"
            yield Finding(
                "warn", "nat-lan", cause, "remove it, or give those hosts a route to pods"
            )


def _dns(endpoint: Endpoint, from_runtime: bool, context: Context) -> Iterator[Finding]:
    servers = [ip_address(each) for each in endpoint.dns.nameservers]
    # A link-local one is a cache on the node.
    is_right = any(s.is_link_local or any(s in p for p in context.service_cidrs) for s in servers)
    if not servers:
        if context.windows and not from_runtime:
            remedy = 'give the plugin "capabilities": {"dns": true}'
            yield Finding("warn", "dns-missing", "pods get no DNS server", remedy)
    elif is_right:
        yield Finding("ok", "dns-range", f"DNS is at {_listed(servers)}")
    elif not context.service_cidrs:
        cause = f"whether the DNS server {_listed(servers)} is in the service range"
        yield Finding("not checked", "dns-range", cause, _GIVE_SERVICES)
    else:
        # Pods get kubelet's servers on Linux, and on Windows with the capability.
        verdict: Verdict = "fail" if context.windows and not from_runtime else "warn"
        services = _listed(context.service_cidrs)
        cause = f"the DNS server {_listed(servers)} is outside the service range {services}"
        yield Finding(verdict, "dns-range", cause, "use the address of the kube-dns Service")


def _outside(wanted: Iterable[Prefix], held: Iterable[Prefix]) -> str:
    """Those of `wanted` that `held`, taken together, does not cover."""
    covered = IPSet(map(str, held))
    return _listed(each for each in wanted if not IPSet([str(each)]) <= covered)


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
