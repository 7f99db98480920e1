"""The host's adapters, routes and forwarding, through IP Helper."""

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_uint32, c_void_p
from ipaddress import IPv4Address, ip_address, ip_network
from typing import Any, NamedTuple

from hns import iphelper_structs as structs
from hns.native import DllLoader, load_system_dll, read_utf16
from hns.schema import Address, Prefix

_AF_UNSPEC, _AF_INET, _AF_INET6 = 0, 2, 23
_SKIP_ANYCAST_MULTICAST_DNS = 0x2 | 0x4 | 0x8
_TENTATIVE, _DUPLICATE = 1, 2
_PROTOCOL_STATIC = 3  # MIB_IPPROTO_NETMGMT: added by a program or by DHCP.
_ERROR_FILE_NOT_FOUND, _ERROR_NOT_FOUND = 2, 1168
_ERROR_BUFFER_OVERFLOW = 111
_ERROR_NO_DATA = 232
_ERROR_OBJECT_ALREADY_EXISTS = 5010


class Adapter(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    addresses: list[IPv4Address]


class HostRoute(NamedTuple):
    destination: Prefix
    next_hop: Address | None  # None for a route straight onto the link.
    ifindex: int
    metric: int = 0

    def __str__(self) -> str:
        return f"{self.destination} via {self.next_hop or 'the link'}"


class IpHelper:
    """Failures are OSErrors. What is written lasts until the next reboot."""

    def __init__(self, load_dll: DllLoader = load_system_dll) -> None:
        self._load_dll = load_dll
        self._dll: Any = None

    def adapters(self) -> list[Adapter]:
        """The adapters that have IPv4 enabled, with the addresses that they can use."""
        return [
            Adapter(read_utf16(c_void_p(row.FriendlyName)), row.IfIndex, row.Mtu, _addresses(row))
            for row in self._adapter_rows()
        ]

    def lan_of(self, address: Address) -> Prefix | None:
        """The subnet of one of the host's addresses."""
        for adapter in self._adapter_rows():
            for row in _linked(adapter.FirstUnicastAddress):
                if _unicast(row) == address:
                    return ip_network((address, row.OnLinkPrefixLength), strict=False)
        return None

    def _adapter_rows(self) -> Iterator[structs.AdapterAddresses]:
        size = c_uint32(16384)
        status = _ERROR_BUFFER_OVERFLOW
        while status == _ERROR_BUFFER_OVERFLOW:  # Each refusal says how much room is needed now.
            buffer = ctypes.create_string_buffer(size.value)
            arguments = (_AF_INET, _SKIP_ANYCAST_MULTICAST_DNS, None, buffer, byref(size))
            status = self._call(
                "GetAdaptersAddresses", *arguments, allow=(_ERROR_BUFFER_OVERFLOW, _ERROR_NO_DATA)
            )
        if status != _ERROR_NO_DATA:
            yield from _linked(ctypes.cast(buffer, POINTER(structs.AdapterAddresses)))

    def adapter_with(self, address: Address) -> Adapter | None:
        return next((each for each in self.adapters() if address in each.addresses), None)

    def default_ifindex(self) -> int | None:
        index = c_uint32()
        return None if self._export("GetBestInterface")(0, byref(index)) else index.value

    def routes(self) -> list[HostRoute]:
        """The routes that programs and DHCP have added, not those that follow from an address."""
        table = POINTER(structs.ForwardTable)()
        if self._call("GetIpForwardTable2", _AF_UNSPEC, byref(table), allow=(_ERROR_NOT_FOUND,)):
            return []
        try:
            rows = ctypes.cast(table.contents.Table, POINTER(structs.ForwardRow))
            listed = (rows[index] for index in range(table.contents.NumEntries))
            return [_route(row) for row in listed if row.Protocol == _PROTOCOL_STATIC]
        finally:
            self._export("FreeMibTable")(table)

    def add_route(self, route: HostRoute) -> None:
        """A route that is there already counts as added."""
        self._call("CreateIpForwardEntry2", self._row(route), allow=(_ERROR_OBJECT_ALREADY_EXISTS,))

    def delete_route(self, route: HostRoute) -> None:
        """A route that is gone, or whose adapter is, counts as deleted."""
        gone = (_ERROR_NOT_FOUND, _ERROR_FILE_NOT_FOUND)
        self._call("DeleteIpForwardEntry2", self._row(route), allow=gone)

    def is_forwarding(self, ifindex: int) -> bool:
        return bool(self._interface(ifindex).ForwardingEnabled)

    def enable_forwarding(self, ifindex: int) -> bool:
        """Let the adapter forward IPv4. Returns whether that took a write."""
        row = self._interface(ifindex)
        if row.ForwardingEnabled:
            return False
        row.ForwardingEnabled = True
        self._set_interface(row)
        return True

    def set_mtu(self, ifindex: int, mtu: int) -> None:
        """Set the adapter's IPv4 MTU. Windows refuses more than the adapter's driver allows."""
        row = self._interface(ifindex)
        row.NlMtu = mtu
        self._set_interface(row)

    def _set_interface(self, row: structs.InterfaceRow) -> None:
        row.SitePrefixLength = 0  # For IPv4, Windows refuses the value that it has just given.
        self._call("SetIpInterfaceEntry", byref(row))

    def _interface(self, ifindex: int) -> structs.InterfaceRow:
        row = structs.InterfaceRow(Family=_AF_INET, InterfaceIndex=ifindex)
        self._call("GetIpInterfaceEntry", byref(row))
        return row

    def _row(self, route: HostRoute) -> Any:
        row, destination = structs.ForwardRow(), route.destination
        self._export("InitializeIpForwardEntry")(byref(row))
        row.InterfaceIndex, row.Metric, row.Protocol = route.ifindex, route.metric, _PROTOCOL_STATIC
        row.DestinationPrefix.Prefix = _sockaddr(destination.network_address)
        row.DestinationPrefix.PrefixLength = destination.prefixlen
        row.NextHop = _sockaddr(route.next_hop or type(destination.network_address)(0))
        return byref(row)

    def _call(self, function: str, *arguments: Any, allow: tuple[int, ...] = ()) -> int:
        status = int(self._export(function)(*arguments))
        if status and status not in allow:
            raise OSError(f"{function} failed with Windows error {status}")
        return status

    def _export(self, function: str) -> Any:
        if self._dll is None:
            self._dll = self._load_dll("iphlpapi.dll")
        try:
            return getattr(self._dll, function)
        except AttributeError as error:
            raise OSError(f"iphlpapi.dll does not offer {function}") from error


def _linked(link: Any) -> list[Any]:
    rows = []
    while link:
        rows.append(link.contents)
        link = link.contents.Next
    return rows


def _addresses(adapter: structs.AdapterAddresses) -> list[IPv4Address]:
    return [
        _unicast(row)
        for row in _linked(adapter.FirstUnicastAddress)
        if row.DadState not in (_TENTATIVE, _DUPLICATE)
    ]


def _unicast(row: structs.UnicastAddress) -> IPv4Address:
    return IPv4Address(ctypes.string_at(row.Address.lpSockaddr + 4, 4))


def _route(row: structs.ForwardRow) -> HostRoute:
    prefix, next_hop = row.DestinationPrefix, _address(row.NextHop)
    destination = ip_network((_address(prefix.Prefix), prefix.PrefixLength), strict=False)
    return HostRoute(
        destination, None if next_hop.is_unspecified else next_hop, row.InterfaceIndex, row.Metric
    )


def _address(sockaddr: structs.Sockaddr) -> Address:
    is_ipv6 = sockaddr.sin6_family == _AF_INET6
    return ip_address(bytes(sockaddr.sin6_addr if is_ipv6 else sockaddr.sin6_flowinfo))


def _sockaddr(address: Address) -> structs.Sockaddr:
    if address.version == 6:
        return structs.Sockaddr(sin6_family=_AF_INET6, sin6_addr=tuple(address.packed))
    return structs.Sockaddr(sin6_family=_AF_INET, sin6_flowinfo=tuple(address.packed))
