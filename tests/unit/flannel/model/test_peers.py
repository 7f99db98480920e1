import copy
import random
from ipaddress import IPv4Address, IPv4Network

import pytest

from flannel.clients.follower import Inbox
from flannel.model.lease import Claim, Lease, Update
from flannel.model.netconf.vxlan import Vxlan
from flannel.model.peers import PeerTable
from vxlan.peers import Peer

CONFIG = Vxlan(IPv4Network("10.244.0.0/16"), "flannel.4096", 4096, 4789)
OWN = Peer(IPv4Network("10.244.1.0/24"), IPv4Address("192.0.2.11"), bytes([2, 0, 0, 0, 0, 1]))
HOST = IPv4Address("10.244.200.1")


def lease(subnet="10.244.2.0/24", data=None, backend_type="vxlan", **changes):
    subnet = IPv4Network(subnet)
    data = data or f'{{"VNI":4096,"VtepMAC":"02:00:{subnet.network_address.packed.hex(":")}"}}'
    claim = Claim(subnet, IPv4Address(f"192.0.2.{20 + subnet[0].packed[2]}"), data)
    return Lease(claim._replace(**changes), backend_type=backend_type, is_alive=True)


@pytest.fixture
def table():
    return PeerTable(CONFIG)


def subnets(table):
    return [str(peer.subnet) for peer in table.peers(OWN, HOST)]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (lease(data='{"VNI":1,"VtepMAC":"02:00:00:00:00:02"}'), "its VNI is 1, and ours 4096"),
        (lease(data="null"), "must be a JSON object"),
        (lease(data="{not json"), "not valid JSON"),
        (lease(data='{"VtepMAC":"zz"}'), "'zz' is not a unicast MAC"),
        (lease(data='{"VtepMAC":"00:00:00:00:00:00"}'), "not a unicast MAC"),
        (lease(backend_type="host-gw"), "its backend is 'host-gw'"),
        (lease(public_ip=IPv4Address("10.244.2.7")), "holds its own public IP"),
        (lease(public_ip=None), "public IP"),
        (lease(public_ip=IPv4Address("0.0.0.0")), "public IP"),
    ],
)
def test_a_bad_lease_is_named_and_its_last_good_one_stays(table, caplog, bad, reason):
    table.update({"bad": bad, "good": lease("10.244.3.0/24")})
    assert "peer bad is left out" in caplog.text
    assert reason in caplog.text
    assert subnets(table) == ["10.244.3.0/24"]
    table.update({"bad": lease(), "good": None})
    good = table.peers(OWN, HOST)
    table.update({"bad": bad})
    assert table.peers(OWN, HOST) == good != []
    table.update({"bad": None})
    assert subnets(table) == []


def test_a_peer_without_a_mac_is_pending_and_one_without_a_vni_is_old(table, caplog):
    table.update({"n2": lease(data='{"VNI":4096,"VtepMAC":""}'), "n3": Lease()})
    assert subnets(table) == []
    table.update({"n2": lease(data='{"VtepMAC":"00-15-5D-AA-BB-01"}')})
    assert [peer.mac.hex() for peer in table.peers(OWN, HOST)] == ["00155daabb01"]
    assert "WARNING" not in caplog.text


def test_last_good_data_does_not_outlive_its_subnet(table):
    table.update({"n2": lease()})
    table.update({"n2": Lease(Claim(IPv4Network("10.244.9.0/24")))})
    assert subnets(table) == []


@pytest.mark.parametrize(
    ("rogue", "reason"),
    [
        (lease("10.244.2.0/24"), "overlaps that of n2"),
        (lease("10.244.2.128/25"), "overlaps that of n2"),
        (lease("10.244.2.0/23"), "overlaps that of n2"),
        (lease("10.244.0.0/23"), "overlaps that of this node"),
        (lease("10.9.0.0/24"), "outside the network 10.244.0.0/16"),
        (lease("10.244.3.0/31"), "too small"),
        (lease("10.244.200.0/24"), "holds this host's address"),
        (lease("10.244.3.0/24", lease().ipv4.backend_data), "02:00:0a:f4:02:00 is that of n2"),
        (lease("10.244.3.0/24", '{"VtepMAC":"02:00:00:00:00:01"}'), "is that of this node"),
    ],
)
def test_a_later_claim_harms_no_earlier_one(table, caplog, rogue, reason):
    table.update({"n2": lease(), "rogue": rogue, "n4": lease("10.244.4.0/24")})
    assert subnets(table) == subnets(table) == ["10.244.2.0/24", "10.244.4.0/24"]
    assert caplog.text.count(reason) == 1


def test_a_waiting_claim_takes_over_when_the_subnet_is_freed(table):
    table.update({"old": lease(), "new": lease(public_ip=IPv4Address("192.0.2.99"))})
    table.update({"old": None})
    assert [str(peer.public_ip) for peer in table.peers(OWN, HOST)] == ["192.0.2.99"]


def test_following_only_the_changes_ends_where_a_whole_pass_would(table):
    chance, held, shortcuts = random.Random(5), set(table.peers(OWN, HOST)), 0
    for _ in range(3000):
        number, host, mac = (chance.randrange(2, 30) for _ in range(3))
        new = lease(
            chance.choice([f"10.244.{number}.0/24", f"10.244.{number // 2 * 2}.0/23"]),
            f'{{"VtepMAC":"02:00:00:00:00:{mac:02x}"}}',
            public_ip=IPv4Address(f"192.0.2.{host}"),
        )
        new = new._replace(is_alive=chance.random() < 0.5)
        table.update({f"n{chance.randrange(8)}": chance.choice([new, new, None, Lease()])})
        whole = copy.deepcopy(table)
        wanted = set(whole.peers(OWN, HOST))
        changes = table.changes()
        held = held - set(changes[0]) | set(changes[1]) if changes else set(table.peers(OWN, HOST))
        shortcuts += bool(changes)
        assert (held, table.programmed) == (wanted, whole.programmed)
        assert table.faults.keys() == whole.faults.keys()
    assert 1000 < shortcuts < 3000


def test_the_inbox_holds_one_lease_a_node_and_a_listing_replaces_it_all():
    inbox = Inbox()
    inbox.put(Update({"gone": lease()}))
    inbox.put(Update({"n2": lease(), "n3": lease()}, is_complete=True))
    inbox.put(Update({"n3": None}))
    assert inbox.take(0) == Update({"n2": lease(), "n3": None}, is_complete=True)
    assert inbox.take(0) == Update({})
    inbox.interrupt(KeyError("a bug"))
    with pytest.raises(KeyError):
        inbox.take(0)
