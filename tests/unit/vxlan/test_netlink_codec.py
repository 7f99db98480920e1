"""Our messages, read by pyroute2. The kernel itself reads them in tests/linux."""

import struct
from ipaddress import IPv4Address, IPv4Network, ip_interface

from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from vxlan import links, peers
from vxlan.links import Link

BRIDGE = Link(3, "cni0", "bridge", "", 1450, True, 0, 0, "")
PEER = peers.Peer(IPv4Network("10.244.2.0/24"), IPv4Address("192.0.2.12"), b"\x02\0\0\0\0\x02")


def decoded(message):
    header = struct.pack("=IHHII", 16 + len(message.body), message.kind, message.flags, 1, 0)
    (parsed,) = MarshalRtnl().parse(header + message.body)
    return parsed


def changes(held, wanted):
    return list(map(decoded, peers.changes(7, peers.entries_of(held), wanted, 4)))


def test_a_peer_is_a_neighbour_then_an_fdb_entry_then_a_route():
    neighbour, fdb, route = changes([], [PEER])
    assert [neighbour.get(key) for key in ("dst", "lladdr")] == ["10.244.2.0", "02:00:00:00:00:02"]
    assert (neighbour["ifindex"], neighbour["state"]) == (7, 0x80)
    assert (fdb["family"], fdb["flags"], fdb.get("dst")) == (7, 2, "192.0.2.12")
    assert [route.get(key) for key in ("dst", "gateway", "oif")] == ["10.244.2.0", "10.244.2.0", 7]
    assert (route["dst_len"], route["flags"]) == (24, 4)


def test_only_the_difference_is_written():
    def events(wanted):
        return [message["event"].removeprefix("RTM_") for message in changes([PEER], wanted)]

    assert events([PEER]) == []
    assert events([PEER._replace(public_ip=IPv4Address("192.0.2.99"))]) == ["NEWNEIGH"]
    assert events([PEER._replace(mac=b"\x02\0\0\0\0\x03")]) == ["NEWNEIGH", "NEWNEIGH", "DELNEIGH"]
    assert events([]) == ["DELROUTE", "DELNEIGH", "DELNEIGH"]


def test_a_veth_pair():
    pair = links.add_veth("v", BRIDGE, 1450, peer_name="eth0", peer_mac=PEER.mac, peer_namespace=9)
    link = decoded(pair)
    assert [link.get(key) for key in ("ifname", "mtu", "master")] == ["v", 1450, 3]
    peer = link.get(("linkinfo", "data")).get_attr("VETH_INFO_PEER")
    assert [peer.get(key) for key in ("ifname", "address")] == ["eth0", "02:00:00:00:00:02"]


def test_an_address():
    address = decoded(links.add_address(BRIDGE, ip_interface("10.244.1.1/24")))
    assert [address.get(key) for key in ("local", "broadcast")] == ["10.244.1.1", "10.244.1.255"]
    assert (address["prefixlen"], address["index"]) == (24, 3)
