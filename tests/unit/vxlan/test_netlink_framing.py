"""Replies that the kernel never sends, which the fuzzer did."""

import struct

import pytest

from tests.support.parsers import netlink_reply
from vxlan import netlink


def message(length, body=b""):
    return struct.pack("=IHHII", length, 2, 0, 1, 0) + body


@pytest.mark.parametrize("data", [message(0), message(99), message(16)[:9]], ids=len)
def test_a_message_that_is_cut_short_is_an_error(data):
    with pytest.raises(OSError, match="cut short"):
        next(netlink._messages(data))


@pytest.mark.parametrize(
    "body", [struct.pack("=i", -(2**31)), bytes(12) + netlink.attribute(4, b"\1")], ids=len
)
def test_a_number_of_the_wrong_size_is_no_crash(body):
    assert netlink_reply(message(16 + len(body), body)) is None
