"""iphlpapi.dll in this process. It packs by the SDK's offsets, not the client's structures."""

import ctypes
import struct
from ipaddress import ip_address, ip_network
from typing import Any

from hns.testing.host import INVALID_PARAMETER, Route
from hns.testing.service import Service

BUFFER_OVERFLOW = 111
LOCAL, STATIC, TENTATIVE, PREFERRED = 2, 3, 1, 4
ROW = struct.Struct("=8xI28sB3x28s12xII12x")  # Index, prefix, length, next hop, metric, protocol.
ADAPTER = struct.Struct("=4xIQ8xQ40xQ16xI348x")  # Index, next, addresses, name, MTU.
UNICAST = struct.Struct("=8xQQ16xI12xB7x28s4x")  # Next, sockaddr's place, DAD, length; sockaddr.
NAME_BYTES = 256


class IpHelperDll:
    def __init__(self, model: Service) -> None:
        self._model = model
        self._tables: dict[int, object] = {}

    def __getattr__(self, function: str) -> Any:
        if not function[0].isupper() or not hasattr(type(self), f"_{function}"):
            raise AttributeError(function)
        method = getattr(self, f"_{function}")
        arguments = [ctypes.c_void_p] * (method.__code__.co_argcount - 1)

        def call(*args: int) -> int:
            with self._model.lock:
                return method(*args) or 0

        return ctypes.CFUNCTYPE(ctypes.c_uint32, *arguments)(call)

    def _GetAdaptersAddresses(
        self, family: int, flags: int, reserved: int, buffer: int, size: int
    ) -> int:
        adapters, packed = self._model.host.adapters, b""
        for count, (index, (name, addresses, mtu)) in enumerate(adapters.items(), 1):
            name_at = buffer + len(packed) + ADAPTER.size
            starts = [name_at + NAME_BYTES + n * UNICAST.size for n in range(len(addresses) + 1)]
            following = starts[-1] if count < len(adapters) else 0
            starts[-1] = 0
            packed += ADAPTER.pack(index, following, starts[0], name_at, mtu)
            packed += name.encode("utf-16-le").ljust(NAME_BYTES, b"\0")
            for n, address in enumerate(addresses):
                state = TENTATIVE if address in self._model.host.tentative else PREFERRED
                packed += UNICAST.pack(starts[n + 1], starts[n] + 64, state, 24, sockaddr(address))
        room = ctypes.c_uint32.from_address(size)
        if len(packed) > room.value:
            room.value = len(packed)
            return BUFFER_OVERFLOW
        ctypes.memmove(buffer, packed, len(packed))
        return 0 if packed else 232

    def _GetBestInterface(self, address: int, out: int) -> int:
        defaults = [r.ifindex for r in self._model.host.routes if r.destination == "0.0.0.0/0"]
        ctypes.c_uint32.from_address(out).value = next(iter(defaults), 0)
        return 0 if defaults else 1231

    def _GetIpForwardTable2(self, family: int, out: int) -> None:
        host = self._model.host
        own = [
            Route(i, f"{a}/32", "0.0.0.0") for i, x in host.adapters.items() for a in x.addresses
        ]
        rows = [row(route, LOCAL) for route in own] + [row(route, STATIC) for route in host.routes]
        table = ctypes.create_string_buffer(struct.pack("=I4x", len(rows)) + b"".join(rows))
        self._tables[ctypes.addressof(table)] = table
        self._model.handles[ctypes.addressof(table)] = ("MibTable", None)
        ctypes.c_void_p.from_address(out).value = ctypes.addressof(table)

    def _FreeMibTable(self, table: int) -> None:
        del self._tables[table], self._model.handles[table]

    def _InitializeIpForwardEntry(self, address: int) -> None:
        ctypes.memset(address, 0, ROW.size)

    def _CreateIpForwardEntry2(self, address: int) -> int:
        return self._model.ip_helper("CreateIpForwardEntry2", route_at(address))

    def _DeleteIpForwardEntry2(self, address: int) -> int:
        return self._model.ip_helper("DeleteIpForwardEntry2", route_at(address))

    def _GetIpInterfaceEntry(self, address: int) -> None:
        index = ctypes.c_uint32.from_address(address + 16).value
        ctypes.c_uint8.from_address(address + 41).value = self._model.host.forwards(index)
        ctypes.c_uint32.from_address(address + 144).value = 64
        ctypes.c_uint32.from_address(address + 152).value = self._model.host.mtu_of(index)

    def _SetIpInterfaceEntry(self, address: int) -> int:
        family, index, is_on, site, mtu = struct.unpack(
            "=H14xI21xB102xI4xI", ctypes.string_at(address, 156)
        )
        if (family, site) != (2, 0):
            return INVALID_PARAMETER
        return self._model.ip_helper("SetIpInterfaceEntry", (index, is_on, mtu))


def sockaddr(text: str) -> bytes:
    packed = ip_address(text).packed
    return (
        struct.pack("=H2x4s20x", 2, packed)
        if len(packed) == 4
        else struct.pack("=H6x16s4x", 23, packed)
    )


def address_in(data: bytes) -> str:
    return str(ip_address(data[4:8] if data[0] == 2 else data[8:24]))


def row(route: Route, protocol: int) -> bytes:
    prefix = ip_network(route.destination)
    where = (sockaddr(str(prefix.network_address)), prefix.prefixlen, sockaddr(route.next_hop))
    return ROW.pack(route.ifindex, *where, route.metric, protocol)


def route_at(address: int) -> Route:
    index, prefix, length, next_hop, metric, _ = ROW.unpack(ctypes.string_at(address, ROW.size))
    return Route(index, f"{address_in(prefix)}/{length}", address_in(next_hop), metric)
