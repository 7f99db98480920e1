"""IP Helper's structures, under the SDK's field names. A test holds them to mingw's headers."""

from ctypes import POINTER, Structure, c_int32, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any


def _each(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class SocketAddress(Structure):
    """SOCKET_ADDRESS."""

    _fields_ = (("lpSockaddr", c_void_p), ("iSockaddrLength", c_int32))


class UnicastAddress(Structure):
    """The head of IP_ADAPTER_UNICAST_ADDRESS_LH."""


UnicastAddress._fields_ = [
    ("Alignment", c_uint64),
    ("Next", POINTER(UnicastAddress)),
    ("Address", SocketAddress),
    *_each(c_int32, "PrefixOrigin SuffixOrigin DadState"),
    *_each(c_uint32, "ValidLifetime PreferredLifetime LeaseLifetime"),
    ("OnLinkPrefixLength", c_uint8),
]


class AdapterAddresses(Structure):
    """The head of IP_ADAPTER_ADDRESSES_LH."""


AdapterAddresses._fields_ = [
    *_each(c_uint32, "Length IfIndex"),
    ("Next", POINTER(AdapterAddresses)),
    ("AdapterName", c_void_p),
    ("FirstUnicastAddress", POINTER(UnicastAddress)),
    *_each(c_void_p, "FirstAnycastAddress FirstMulticastAddress FirstDnsServerAddress"),
    *_each(c_void_p, "DnsSuffix Description FriendlyName"),
    ("PhysicalAddress", c_uint8 * 8),
    *_each(c_uint32, "PhysicalAddressLength Flags Mtu"),
]


class Sockaddr(Structure):
    """SOCKADDR_INET, as its IPv6 member. An IPv4 address lies where the flow label does."""

    _fields_ = (
        *_each(c_uint16, "sin6_family sin6_port"),
        ("sin6_flowinfo", c_uint8 * 4),
        ("sin6_addr", c_uint8 * 16),
        ("sin6_scope_id", c_uint32),
    )


class AddressPrefix(Structure):
    """IP_ADDRESS_PREFIX."""

    _fields_ = (("Prefix", Sockaddr), ("PrefixLength", c_uint8))


class ForwardRow(Structure):
    """MIB_IPFORWARD_ROW2."""

    _fields_ = (
        ("InterfaceLuid", c_uint64),
        ("InterfaceIndex", c_uint32),
        ("DestinationPrefix", AddressPrefix),
        ("NextHop", Sockaddr),
        ("SitePrefixLength", c_uint8),
        *_each(c_uint32, "ValidLifetime PreferredLifetime Metric Protocol"),
        *_each(c_uint8, "Loopback AutoconfigureAddress Publish Immortal"),
        *_each(c_uint32, "Age Origin"),
    )


class ForwardTable(Structure):
    """MIB_IPFORWARD_TABLE2."""

    _fields_ = (("NumEntries", c_uint32), ("Table", ForwardRow * 1))


class InterfaceRow(Structure):
    """MIB_IPINTERFACE_ROW."""

    _fields_ = (
        ("Family", c_uint16),
        ("InterfaceLuid", c_uint64),
        *_each(c_uint32, "InterfaceIndex MaxReassemblySize"),
        ("InterfaceIdentifier", c_uint64),
        *_each(c_uint32, "MinRouterAdvertisementInterval MaxRouterAdvertisementInterval"),
        *_each(c_uint8, "AdvertisingEnabled ForwardingEnabled"),
        ("_up_to_site_prefix_length", c_uint8 * 102),
        *_each(c_uint32, "SitePrefixLength Metric NlMtu"),
        ("_rest", c_uint8 * 12),
    )
