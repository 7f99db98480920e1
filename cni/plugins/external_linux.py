"""What the built-in delegates do for themselves on Linux, done around another program's ADD."""

from collections.abc import Collection
from contextlib import suppress

from cni.attach import linux_flows, linux_rules
from cni.attach.linux_pod import Names, pod_namespace
from cni.config import Address
from cni.errors import CniError
from cni.ipam import ranges
from cni.request import Request
from vxlan import bridge, links, sysctl
from vxlan.netlink import Socket


def own_addresses(call: Request) -> set[Address] | None:
    """The addresses on CNI_IFNAME. None if the pod has no such interface yet."""
    # It is for the delegate to report a bad CNI_NETNS.
    with suppress(CniError), pod_namespace(call) as (_, pod):
        if link := links.find(pod, call.owner.ifname):
            return {address.ip for address in links.addresses(pod, link)}
    return None


def keep_hearing_routers(call: Request) -> None:
    """The delegate may turn on IPv6 forwarding, which would cost the node its advertised routes."""
    with suppress(CniError, FileNotFoundError):  # Another IPAM's config, or a node without IPv6.
        has_ipv6 = any(each.version == 6 for each in ranges.parse(call.config))
        if has_ipv6 and not sysctl.is_forwarding(6):
            with Socket() as socket:
                bridge.keep_hearing_routers(socket)


def clear_past(call: Request, addresses: Collection[Address]) -> None:
    """Remove the rules and flows of the earlier pods that had a new interface's addresses."""
    linux_rules.remove_stale_rules(Names(call.network, call.owner).key, addresses)
    try:
        linux_flows.forget_inherited_flows(addresses)
    except OSError as error:
        call.warn(f"traffic for the address's last pod may reach this one: {error}")
