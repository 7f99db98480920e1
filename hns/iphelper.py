"""The host's network adapters, through IP Helper."""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_uint8, c_uint32, c_uint64, c_void_p, c_wchar_p
from ipaddress import IPv4Address
from typing import NamedTuple

from hns.native import load_system_dll

_AF_INET = 2
_SKIP_ANYCAST_MULTICAST_DNS = 0x2 | 0x4 | 0x8
_ERROR_BUFFER_OVERFLOW = 111
_ERROR_NO_DATA = 232


class Adapter(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    addresses: list[IPv4Address]


class _UnicastAddress(Structure):
    """The head of IP_ADAPTER_UNICAST_ADDRESS_LH."""


_UnicastAddress._fields_ = [
    ("Alignment", c_uint64),
    ("Next", POINTER(_UnicastAddress)),
    ("lpSockaddr", c_void_p),
    ("iSockaddrLength", c_int32),
]


class _AdapterAddresses(Structure):
    """The head of IP_ADAPTER_ADDRESSES_LH."""


_AdapterAddresses._fields_ = [
    ("Length", c_uint32),
    ("IfIndex", c_uint32),
    ("Next", POINTER(_AdapterAddresses)),
    ("AdapterName", c_void_p),
    ("FirstUnicastAddress", POINTER(_UnicastAddress)),
    ("FirstAnycastAddress", c_void_p),
    ("FirstMulticastAddress", c_void_p),
    ("FirstDnsServerAddress", c_void_p),
    ("DnsSuffix", c_wchar_p),
    ("Description", c_wchar_p),
    ("FriendlyName", c_wchar_p),
    ("PhysicalAddress", c_uint8 * 8),
    ("PhysicalAddressLength", c_uint32),
    ("Flags", c_uint32),
    ("Mtu", c_uint32),
]


def adapters() -> list[Adapter]:
    """The adapters that have IPv4 enabled."""
    get_adapters = load_system_dll("iphlpapi.dll").GetAdaptersAddresses
    size = c_uint32(16384)
    status = _ERROR_BUFFER_OVERFLOW
    while status == _ERROR_BUFFER_OVERFLOW:  # Each refusal says how much room is needed now.
        buffer = ctypes.create_string_buffer(size.value)
        status = get_adapters(
            _AF_INET, _SKIP_ANYCAST_MULTICAST_DNS, None, buffer, ctypes.byref(size)
        )
    if status == _ERROR_NO_DATA:
        return []
    if status:
        raise OSError(f"GetAdaptersAddresses failed with Windows error {status}")
    found = []
    link = ctypes.cast(buffer, POINTER(_AdapterAddresses))
    while link:
        row = link.contents
        found.append(Adapter(row.FriendlyName, row.IfIndex, row.Mtu, _addresses(row)))
        link = row.Next
    return found


def default_route_ifindex() -> int | None:
    index = c_uint32()
    status = load_system_dll("iphlpapi.dll").GetBestInterface(0, ctypes.byref(index))
    return None if status else index.value


def _addresses(adapter: _AdapterAddresses) -> list[IPv4Address]:
    addresses = []
    link = adapter.FirstUnicastAddress
    while link:
        sockaddr_in = ctypes.string_at(link.contents.lpSockaddr, 8)
        addresses.append(IPv4Address(sockaddr_in[4:]))
        link = link.contents.Next
    return addresses
