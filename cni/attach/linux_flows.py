"""Flushing tracked flows, which outlive the pod and the rules that they were for."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from ipaddress import ip_address

from cni.attach.linux_records import Records
from cni.config import Address
from vxlan import links
from vxlan.firewall import conntrack, pod_nat, portmap
from vxlan.firewall.pod_nat import PodNat
from vxlan.netlink import Socket

UDP = 17
_LOCALHOST = ip_address("127.0.0.1")


def forget_inherited_flows(addresses: Iterable[Address]) -> None:
    """Remove the tracked flows, and portmap's rules, of earlier pods that had these addresses.

    On a busy node this is slow, so an address that DEL has flushed is not flushed again.
    """
    records = Records()
    for address in [each for each in addresses if not records.take_flushed(each)]:
        try:
            portmap.remove_leading_to(address)
        finally:
            conntrack.forget_address(address)


def forget_deleted_flows(addresses: Iterable[Address]) -> None:
    """Flush a deleted pod's tracked flows.

    DEL calls this after it removes the pod's rules and link, and before it frees the addresses.
    """
    with suppress(OSError):  # The next ADD will find no note, and do it.
        for address in addresses:
            conntrack.forget_address(address)
            Records().note_flushed(address)


def forget_host_port_flows(pods: Collection[PodNat], protocols: Iterable[int]) -> None:
    """Flush the tracked flows to these pods' host ports.

    A client that keeps sending would otherwise stay tied to where the port led before.
    """
    for protocol in protocols:
        served = [each for pod in pods for each in pod.served() if each[1].protocol == protocol]
        if served:
            with Socket() as socket:
                own = pod_nat.node_addresses(socket) or [a.ip for a in links.addresses(socket)]
            hosts = {
                host
                for address, forward in served
                for host in own
                if host.version == address.version and forward.bound_to in (None, host)
            }
            on_localhost = (forward for pod in pods for _, forward in pod.served_on_localhost())
            hosts |= {each.bound_to or _LOCALHOST for each in on_localhost}
            conntrack.forget_ports(hosts, protocol, {forward.host_port for _, forward in served})
