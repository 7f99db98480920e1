"""Attachments on Linux: a veth pair on a bridge, with policies as routes and nftables rules."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from cni.attach import Site, linux_plan
from cni.attach.linux_pod import Names, other_end, pod_namespace
from cni.cleanup import Step
from cni.config import Address
from cni.endpoint import Endpoint, LinuxLink
from cni.errors import CniError, Code, ConfigError
from cni.request import Owner, Request
from cni.result import Interface, Result, Route
from vxlan import bridge, conntrack, links, netns, nftables, routes, sysctl, veths
from vxlan.links import Link
from vxlan.netlink import Message, Socket
from vxlan.pod_nat import POD_TABLE

_UDP = 17


class LinuxAttacher:
    def __init__(self, request: Request, locks: Sequence[int]) -> None:
        self._request, self._table = request, POD_TABLE._replace(locks=locks)

    @contextmanager
    def site(self, endpoint: Endpoint) -> Iterator["_Site"]:
        self.status(endpoint)
        with Socket() as host, pod_namespace(self._request) as (namespace, pod):
            yield _Site(self._request, endpoint, host, pod, namespace, self._table)

    def status(self, endpoint: Endpoint) -> set[Address]:
        linux_plan.refuse_what_linux_cannot_do(self._request, endpoint)
        if endpoint.nat or endpoint.port_mappings:
            nftables.find_nft()
        return set()

    def detach(self) -> None:
        names = Names(self._request.network, self._request.owner)
        _delete_chains(self._table, names)
        with Socket() as host:
            link = links.find(host, names.veth)
            if link is None:  # Go's bridge plugin may have added this pod.
                self._delete_upstream_rules()
                link = self._upstream_veth(host)
            if link and self._request.caller:  # A process of its own could not exit any sooner.
                links.delete_promptly(host, link)
            elif link:
                host.write(links.delete(link.name))

    def sweep(self, keep: set[Owner]) -> set[Address]:
        network = self._request.network
        kept = [Names(network, owner) for owner in keep]
        kept_keys, kept_veths = {names.key for names in kept}, {names.veth for names in kept}
        mark = Names(network, self._request.owner).mark
        POD_TABLE.delete(
            name
            for name in POD_TABLE.chain_names()
            if name.startswith(mark) and name.rpartition("-")[0] not in kept_keys
        )
        with Socket() as host:
            ours = {link.name for link in links.veths(host) if link.alias == mark}
            host.write(*map(links.delete, ours - kept_veths))
        return veths.addresses_in_use()

    def addresses_in_use(self, reserved: Collection[Owner]) -> set[Address]:
        return _addresses_in_use(self._request.network, reserved)

    def _delete_upstream_rules(self) -> None:
        request = self._request
        if request.config["type"].value == "bridge" and request.config["ipMasq"].value is not False:
            from vxlan import iptables  # Slow to import, and seldom needed.

            iptables.run(iptables.masquerade_removals(request.network, request.owner.container_id))

    def _upstream_veth(self, host: Socket) -> Link | None:
        """The pair that Go's bridge plugin made for this pod, under a random name."""
        with suppress(CniError), pod_namespace(self._request) as (_, pod):
            outer = other_end(host, links.find(pod, self._request.owner.ifname))
            switch = links.find(host, self._request.config["bridge"].text(LinuxLink().bridge))
            # An alias marks a pair as ours, and so as another attachment's.
            if outer and switch and outer.master == switch.ifindex and not outer.alias:
                return outer
        return None


class _Site(Site):
    def __init__(
        self,
        request: Request,
        endpoint: Endpoint,
        host: Socket,
        pod: Socket,
        namespace: int,
        table: nftables.Table,
    ) -> None:
        self._request, self._endpoint, self._table = request, endpoint, table
        self._host, self._pod, self._namespace = host, pod, namespace
        self._names = Names(request.network, request.owner)
        self._inner = links.find(pod, request.owner.ifname)
        self.is_attached = links.find(host, self._names.veth) is not None

    def addresses_of_others(self, reserved: Collection[Owner]) -> set[Address]:
        found = _addresses_in_use(self._request.network, [*reserved, self._request.owner])
        own = links.addresses(self._pod, self._inner) if self._inner else []
        return found - {address.ip for address in own}

    def find_live_addresses(self) -> set[Address]:
        return veths.addresses_in_use()

    def adopt(self) -> None:
        """Only refuses a name clash: `attach` is repeatable, and finishes an interrupted ADD."""
        outer = other_end(self._host, self._inner)
        if (self._inner or self.is_attached) and not (outer and outer.name == self._names.veth):
            ifname, netns_path = self._request.owner.ifname, self._request.netns
            problem = f"CNI_IFNAME {ifname} already exists in {netns_path}"
            if not self._inner:
                problem = f"CNI_NETNS {netns_path}: this container's {ifname} is in another one"
            raise CniError(Code.INVALID_ENVIRONMENT, problem)

    def attach(self, addresses: Result, undo: list[Step]) -> Result:
        wanted = self._endpoint.link
        plan = linux_plan.make(self._names.key, self._endpoint, addresses)
        self._refuse_to_readdress(plan)
        switch = bridge.ensure(self._host, wanted.bridge, wanted.mtu)
        outer, inner = self._plug_in(switch, plan, undo)
        self._configure(inner, plan)
        self._write_rules(plan, undo)
        # Last, since it cannot be undone.
        exclusive = wanted.force_address
        for old in bridge.serve_as_gateway(self._host, switch, plan.gateways, exclusive=exclusive):
            self._request.warn(f"{switch.name} no longer has {old}; pods behind it are cut off")
        interfaces = [
            Interface(switch.name, switch.mac),
            Interface(outer.name, outer.mac),
            Interface(inner.name, inner.mac, self._request.netns),
        ]
        ips = [ip._replace(interface=len(interfaces) - 1) for ip in plan.ips]
        return Result(interfaces, ips, plan.routes, self._endpoint.dns.over(addresses.dns))

    def check(self, addresses: Result) -> None:
        if problem := next(self._problems(addresses), None):
            raise CniError(Code.CHECK_FAILED, problem)

    def _refuse_to_readdress(self, plan: linux_plan.Plan) -> None:
        held = links.addresses(self._pod, self._inner) if self._inner else []
        if others := set(held) - {ip.address for ip in plan.ips}:
            message = (
                f"{self._request.owner.ifname} has {others.pop()}, which IPAM no longer gives it"
            )
            raise ConfigError(f"{message}; DEL it first")

    def _plug_in(self, switch: Link, plan: linux_plan.Plan, undo: list[Step]) -> tuple[Link, Link]:
        wanted, veth, ifname = self._endpoint.link, self._names.veth, self._request.owner.ifname
        messages = [links.join(veth, switch, self._names.mark)]
        if not self.is_attached:
            pair = links.add_veth(
                veth,
                switch,
                wanted.mtu,
                peer_name=ifname,
                peer_mac=plan.mac,
                peer_namespace=self._namespace,
            )
            # In one write, so that no crash leaves a pair without the mark that GC looks for.
            messages.insert(0, pair)
            undo.append(partial(self._host.write, links.delete(veth)))
        self._host.write(*messages)
        outer = links.get(self._host, veth)
        if wanted.hairpin:
            self._host.write(links.set_hairpin(outer))
        return outer, links.get(self._pod, ifname)

    def _configure(self, inner: Link, plan: linux_plan.Plan) -> None:
        if any(ip.address.version == 6 for ip in plan.ips):
            with netns.entered(self._namespace):
                sysctl.enable_ipv6(inner.name)
        self._pod.write(
            links.set_up(inner),
            *(links.add_address(inner, ip.address) for ip in plan.ips),
            *(_add_route(inner, plan.with_gateway(route)) for route in plan.routes),
        )

    def _write_rules(self, plan: linux_plan.Plan, undo: list[Step]) -> None:
        if plan.chains:
            if not self.is_attached:
                undo.append(partial(_delete_chains, self._table, self._names))
            self._table.write(plan.chains)
        # A UDP client that keeps sending would otherwise stay tied to the port's last pod.
        if ports := {m.host_port for m in self._endpoint.port_mappings if m.protocol == _UDP}:
            try:
                conntrack.forget({a.packed for a in links.addresses(self._host)}, _UDP, ports)
            except OSError as error:
                self._request.warn(f"old UDP clients may not reach this pod: {error}")

    def _problems(self, previous: Result) -> Iterator[str]:
        ifname, inner = self._request.owner.ifname, self._inner
        outer = other_end(self._host, inner)
        if not inner or not outer:
            yield f"{self._request.netns} has no veth named {ifname}"
            return
        switch = links.find(self._host, self._endpoint.link.bridge)
        if not switch or outer.master != switch.ifindex:
            yield f"{outer.name} is not on the bridge {self._endpoint.link.bridge}"
            return
        yield from (f"{link.name} is down" for link in (inner, outer, switch) if not link.is_up)
        held = set(links.addresses(self._pod, inner))
        expected = previous.addresses_of(ifname)
        yield from (f"{ifname} has lost its address {address}" for address in expected - held)
        present = {
            (route.destination, route.prefix_length)
            for version in (4, 6)
            for route in routes.routes(self._pod, version)
        }
        for destination in {r.destination for r in previous.routes} - {a.network for a in held}:
            if (destination.network_address.packed, destination.prefixlen) not in present:
                yield f"the pod has lost its route to {destination}"
        if ips := [ip for ip in previous.ips if ip.address in expected]:
            plan = linux_plan.make(self._names.key, self._endpoint, Result(ips=ips))
            for gateway in set(plan.gateways) - set(links.addresses(self._host, switch)):
                yield f"{switch.name} has lost the gateway address {gateway}"
            # A pair that Go's plugin made has its rules in iptables.
            if plan.chains and self.is_attached and not POD_TABLE.holds(plan.chains):
                yield f"the pod's rules are gone from the nftables table {POD_TABLE.name}"


def _add_route(link: Link, route: Route) -> Message:
    options = route.options
    entry = routes.Route(
        route.destination.network_address.packed,
        route.destination.prefixlen,
        route.gateway.packed if route.gateway else b"",
        priority=options.get("priority", 0),
        table=options.get("table") or routes.MAIN_TABLE,
        scope=options.get("scope", 0 if route.gateway else routes.SCOPE_LINK),
    )
    mtu, advmss = options.get("mtu", 0), options.get("advmss", 0)
    return routes.add_route(link.ifindex, entry, mtu=mtu, advmss=advmss)


def _delete_chains(table: nftables.Table, names: Names) -> None:
    table.delete(name for name in table.chain_names() if name.startswith(names.key))


def _addresses_in_use(network: str, skipped: Collection[Owner]) -> set[Address]:
    return veths.addresses_in_use({Names(network, owner).veth for owner in skipped})
