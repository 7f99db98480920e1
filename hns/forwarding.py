"""Whether an adapter forwards IPv4, without turning that on."""

from ctypes import byref

from hns import iphelper_structs as structs
from hns.iphelper import _AF_INET, IpHelper


def is_enabled(helper: IpHelper, ifindex: int) -> bool:
    row = structs.InterfaceRow(Family=_AF_INET, InterfaceIndex=ifindex)
    helper._call("GetIpInterfaceEntry", byref(row))
    return bool(row.ForwardingEnabled)
