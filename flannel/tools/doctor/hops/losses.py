"""What to say of a ping that got no answer: how far it got, and what lies just beyond."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from cni import files
from cni.config import Address
from flannel.tools.doctor.hops.tap import Trace
from vxlan import links, lookups
from vxlan.netlink import Socket

_PLAIN_QDISCS = ("noqueue", "pfifo_fast", "fq_codel", "fq", "mq")
_IFF_NOARP = 0x80
_NO_ARP_ANSWERS = b"8"
_BLOCKS = ("XfrmOutPolBlock", "XfrmInPolBlock", "XfrmOutNoStates", "XfrmInTmplMismatch")


class Loss(NamedTuple):
    account: str
    is_here: bool  # The cause is on this node, and not on the way to another or on that one.
    has_left: bool = False
    is_unresolved: bool = False  # The next hop does not answer ARP.


def explain(trace: Trace, path: list[str], host: Address | None, target: Address) -> Loss:
    """`path` is the links that the ping should pass. `host` is where it goes, if off this node."""
    last = trace.sightings[-1] if trace.sightings else None
    account = [str(last) if last else "the ping was seen on no link of this node", *trace.refusals]
    has_answer = any(each.is_answer for each in trace.sightings)
    if last and not has_answer and last.destination not in (target, host):
        return Loss(f"{last}, so a NAT rule has changed its destination", is_here=True)
    if host and last and not has_answer:
        hop, entry = _next_hop(host)
        if last.is_leaving and last.link == path[-1]:
            is_pinned = entry is not None and entry.is_permanent
            account.append("no answer came back")
            if entry and is_pinned:
                account.append(f"{hop} has a permanent neighbour entry, with the MAC {entry.mac}")
            return Loss("; ".join(account), is_pinned, has_left=True)
        if entry and not entry.mac:
            account.append(f"{hop} does not answer ARP or neighbour discovery on {path[-1]}")
            suspects = list(dict.fromkeys(_suspects(path[-1:], target.version)))
            return Loss("; ".join(account + suspects), bool(suspects), is_unresolved=True)
    return Loss("; ".join([*account, *dict.fromkeys(_suspects(path, target.version))]), True)


def _next_hop(host: Address) -> tuple[Address, lookups.Neighbour | None]:
    with Socket() as socket, suppress(OSError):
        way = lookups.route_to(socket, host)
        hop = way.gateway or host
        return hop, lookups.neighbours(socket, host.version).get((way.ifindex, hop))
    return host, None


def _suspects(path: list[str], version: int) -> Iterator[str]:
    """What can drop a packet on these links, beside routes and firewall rules."""
    with Socket() as socket, IPRoute(groups=0) as ip, suppress(NetlinkError):
        for link in filter(None, (links.find(socket, name) for name in path)):
            (details,) = ip.link("get", index=link.ifindex)
            for qdisc in ip.get_qdiscs(link.ifindex):
                if (kind := qdisc.get_attr("TCA_KIND")) not in _PLAIN_QDISCS:
                    yield f"{link.name} has the tc qdisc {kind}"
            if details.get(("xdp", "prog_id")):
                yield f"{link.name} has an XDP program"
            if details["flags"] & _IFF_NOARP and link.kind in ("bridge", "veth"):
                yield f"{link.name} has ARP turned off"
            port = details.get(("linkinfo", "slave_data"))
            if link.kind == "veth" and port and port.get_attr("IFLA_BRPORT_ISOLATED"):
                yield f"{link.name} is an isolated bridge port"
            for name in ("all", link.name):
                setting = f"net/ipv4/conf/{name}/arp_ignore"
                if version == 4 and _read(f"/proc/sys/{setting}") == _NO_ARP_ANSWERS:
                    yield f"{setting} is 8"
    for counter, count in map(bytes.split, _read("/proc/thread-self/net/xfrm_stat").splitlines()):
        if counter.decode() in _BLOCKS and int(count):
            yield f"an IPsec policy has dropped packets ({counter.decode()}; see `ip xfrm policy`)"


def _read(path: str) -> bytes:
    return (files.read(path) or b"").strip()
