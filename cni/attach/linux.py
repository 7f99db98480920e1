"""Attachments on Linux: a veth pair on a bridge, with policies as routes and nftables rules."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from cni.attach import Site, linux_check, linux_flows, linux_gateways, linux_plan, linux_rules
from cni.attach.linux_configure import configure
from cni.attach.linux_pod import Names, other_end, pod_namespace
from cni.cleanup import Step
from cni.config import Address
from cni.endpoint import Endpoint, LinuxLink
from cni.errors import CniError, Code, ConfigError
from cni.request import Owner, Request
from cni.result import Interface, Result
from vxlan import bridge, links, routes, sysctl, veths
from vxlan.firewall.pod_nat import POD_TABLE, PodNat
from vxlan.links import Link
from vxlan.netlink import Socket


class LinuxAttacher:
    """Attaches pods to a Linux bridge and detaches them, for one CNI call."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @contextmanager
    def site(self, endpoint: Endpoint) -> Iterator["_Site"]:
        self.status(endpoint)
        with Socket() as host, pod_namespace(self._request) as (namespace, pod):
            yield _Site(self._request, endpoint, host, pod, namespace)

    def status(self, endpoint: Endpoint) -> set[Address]:
        linux_plan.refuse_what_linux_cannot_do(self._request, endpoint)
        return set()

    def detach(self) -> None:
        names = Names(self._request.network, self._request.owner)
        linux_rules.delete(names.key)
        with Socket() as host:
            link = links.find(host, names.veth)
            if link is None:  # Go's bridge plugin may have added this pod.
                self._delete_upstream_rules()
                link = self._upstream_veth(host)
            if link is None:
                return
            addresses = self._addresses_behind(link)
            if self._request.caller:  # A process of its own could not exit any sooner.
                veths.delete_promptly(host, link)
            else:
                host.write(links.delete(link.name))
        linux_flows.forget_deleted_flows(addresses)

    def sweep(self, keep: set[Owner]) -> set[Address]:
        network = self._request.network
        kept_veths = {Names(network, owner).veth for owner in keep}
        mark = Names(network, self._request.owner).mark
        linux_rules.sweep(network, keep)
        with Socket() as host:
            ours = {link.name for link in links.veths(host) if link.alias == mark}
            host.write(*map(links.delete, ours - kept_veths))
        return veths.addresses_in_use()

    def addresses_in_use(self, reserved: Collection[Owner]) -> set[Address]:
        return _addresses_in_use(self._request.network, reserved)

    def _addresses_behind(self, outer: Link) -> list[Address]:
        """The addresses on the pod's end of the veth pair.

        Empty if the namespace cannot be opened. The next ADD then flushes their flows.
        """
        with suppress(CniError), pod_namespace(self._request) as (_, pod):
            inner = links.find(pod, outer.peer)
            if inner and inner.peer == outer.ifindex:
                return [address.ip for address in links.addresses(pod, inner)]
        return []

    def _delete_upstream_rules(self) -> None:
        request = self._request
        if request.config["type"].value == "bridge" and request.config["ipMasq"].value is not False:
            from vxlan.firewall import iptables  # Slow to import, and seldom needed.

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
    """One attachment during ADD or CHECK, with netlink sockets on the node and in the pod."""

    def __init__(
        self, request: Request, endpoint: Endpoint, host: Socket, pod: Socket, namespace: int
    ) -> None:
        self._request, self._endpoint = request, endpoint
        self._host, self._pod, self._namespace = host, pod, namespace
        self._names = Names(request.network, request.owner)
        self._inner = links.find(pod, request.owner.ifname)
        self.is_attached = links.find(host, self._names.veth) is not None

    def addresses_of_others(self, reserved: Collection[Owner]) -> set[Address]:
        found = _addresses_in_use(self._request.network, [*reserved, self._request.owner])
        own = links.addresses(self._pod, self._inner) if self._inner else []
        return found - {address.ip for address in own}

    def adopt(self) -> None:
        """Refuse a clash of interface names, and adopt nothing.

        `attach` can be repeated, and finishes an interrupted ADD.
        """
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
        found = links.find(self._host, wanted.bridge)
        gateways = linux_gateways.checked(self._host, self._request, wanted, plan, found)
        found = found or bridge.create(self._host, wanted.bridge, wanted.mtu)
        switch = bridge.prepare(self._host, found)
        if not self.is_attached:
            self._remove_stale_state(switch, [ip.address.ip for ip in plan.ips])
        outer, inner = self._create_veth_pair(switch, plan, undo)
        configure(self._pod, self._namespace, inner, plan)
        if plan.nat:
            self._write_rules(plan.nat._replace(networks=list(gateways.networks)), undo)
        # Last, since it cannot be undone.
        for old in bridge.serve_as_gateway(self._host, switch, gateways):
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

    def _create_veth_pair(
        self, switch: Link, plan: linux_plan.Plan, undo: list[Step]
    ) -> tuple[Link, Link]:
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
        sysctl.ignore_router_advertisements(veth)
        outer = links.get(self._host, veth)
        if wanted.hairpin:
            self._host.write(links.set_hairpin(outer))
        return outer, links.get(self._pod, ifname)

    def _remove_stale_state(self, switch: Link, addresses: list[Address]) -> None:
        linux_rules.remove_stale_rules(self._names.key, addresses)
        try:
            linux_flows.forget_inherited_flows(addresses)
        except OSError as error:
            self._request.warn(f"traffic for the address's last pod may reach this one: {error}")
        for address in addresses:
            # The entry has the last holder's MAC, or a queue of packets that were meant for it.
            entry = routes.Neighbour(address.packed, b"")
            self._host.write(routes.NEIGHBOURS[address.version].delete(switch.ifindex, entry))

    def _write_rules(self, nat: PodNat, undo: list[Step]) -> None:
        request = self._request
        if not self.is_attached:
            undo.append(partial(linux_rules.delete, nat.key))
        holder = f"container {request.owner.container_id} on {request.network}"
        holder += f", at {nat.addresses[0].ip}"
        linux_rules.add(nat, holder, self._endpoint.link.bridge)
        try:
            linux_flows.forget_host_port_flows([nat], [linux_flows.UDP])
        except OSError as error:
            request.warn(f"old UDP clients may not reach this pod: {error}")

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
        yield from linux_check.changed_routes(previous, self._pod, inner)
        for link in (inner, outer, switch):
            yield from linux_check.changed_mac(previous, link, is_in_pod=link is inner)
        mtu = self._endpoint.link.mtu
        yield from linux_check.changed_mtu(self._request.owner, mtu, inner, outer)
        if ips := [ip for ip in previous.ips if ip.address in expected]:
            plan = linux_plan.make(self._names.key, self._endpoint, Result(ips=ips))
            for gateway in set(plan.gateways) - set(links.addresses(self._host, switch)):
                yield f"{switch.name} has lost the gateway address {gateway}"
            # A pair that Go's plugin made has its rules in iptables.
            if plan.nat and self.is_attached and not linux_rules.are_in_place(plan.nat):
                yield f"the pod's rules are gone or changed in the nftables table {POD_TABLE.name}"


def _addresses_in_use(network: str, skipped: Collection[Owner]) -> set[Address]:
    return veths.addresses_in_use({Names(network, owner).veth for owner in skipped})
