"""The quick ways to read the list of endpoints agree with decoding all of it."""

import ctypes
from ipaddress import ip_address
from uuid import uuid4

import pytest

from hns.listing import EndpointListing
from hns.native import read_utf16
from tests.support.pods import HnsPods

ENTRIES = [
    {"Name": "web", "IPAddress": "10.244.1.2", "IPv6Address": "FD00:0::2"},
    {"name": "web", "ipaddress": "10.244.1.3", "isRemoteEndpoint": False},
    {"Name": "Ethernet", "IPAddress": "10.244.2.2", "IsRemoteEndpoint": True},
    {"NAME": "Web", "IpAddress": "10.244.2.3", "ISREMOTEENDPOINT": True},
    *({"IPAddress": odd} for odd in (None, "", "10.244.1", "fd00::9", "\0", "\ud800", [], {})),
    {"Name": None, "IPv6Address": "10.244.1.9", "IsRemoteEndpoint": None},
]


def test_keys_in_any_case_and_odd_values(client, monkeypatch):
    monkeypatch.setattr(client.v1, "call", lambda *_: [e | {"ID": str(uuid4())} for e in ENTRIES])
    listing = EndpointListing(client.v1)
    every = listing.every()
    held = {"10.244.1.2", "fd00::2", "10.244.1.3", "10.244.2.2", "10.244.2.3"}
    assert listing.addresses() == set(map(ip_address, held))
    assert listing.local() == every[:2] + every[4:]
    assert {each.id for each in listing.named("web")} == {each.id for each in every[:2]}


def test_a_remote_endpoints_address_is_not_given_out(sim, client, tmp_path):
    pods = HnsPods(tmp_path, sim, client)
    sim.add_endpoint("Ethernet", sim.all("Network")[0], "10.244.1.2", Flags=1)
    assert pods.call("ADD", "web").address() == "10.244.1.3"


@pytest.mark.parametrize("start", ["", "a"])  # So that a page ends inside a surrogate pair.
@pytest.mark.parametrize("repeated", ["\U0001f600", "a\u0100", "\ud800"])
def test_a_reply_of_many_pages_is_read_to_its_end(start, repeated):
    text = start + repeated * 5000
    buffer = ctypes.create_string_buffer(f"{text}\0more\0".encode("utf-16-le", "surrogatepass"))
    assert read_utf16(ctypes.cast(buffer, ctypes.c_void_p)) == text
