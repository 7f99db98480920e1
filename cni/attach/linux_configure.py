"""Giving the pod's end of a veth pair its addresses and routes."""

from cni.attach.linux_plan import Plan
from cni.result import Route
from vxlan import links, netns, routes, sysctl
from vxlan.links import Link
from vxlan.netlink import Message, Socket


def configure(pod: Socket, namespace: int, inner: Link, plan: Plan) -> None:
    """Bring the link up as planned. `pod` is a socket inside the pod's `namespace`."""
    if any(ip.address.version == 6 for ip in plan.ips):
        with netns.entered(namespace):
            sysctl.enable_ipv6(inner.name)
    pod.write(
        links.set_up(inner),
        *(links.add_address(inner, ip.address) for ip in plan.ips),
        *(_add_route(inner, plan.with_gateway(route)) for route in plan.routes),
    )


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
