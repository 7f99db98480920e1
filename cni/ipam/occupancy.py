"""What an IPAM is told of the node, so that it does not go by its own records alone."""

import sys
from collections.abc import Collection
from contextlib import suppress

from cni.config import Address
from cni.errors import CniError, Code
from cni.request import Owner, Request
from cni.result import Result


class Occupancy:
    """The view of a host-local that was called directly. It does not know the caller's interface.

    So it steers clear of addresses in use, and still grants one that is asked for or already held.
    """

    knows_own_addresses = False
    is_attached = False

    def __init__(self, request: Request) -> None:
        self._request = request

    def in_use(self, reserved: Collection[Owner] = ()) -> set[Address]:
        """Those of the node and of other pods, now. It may leave out the `reserved` pods'."""
        if sys.platform == "linux" and not self._request.on_windows:
            from vxlan import veths

            with suppress(PermissionError):  # host-local needs no privilege; pods' namespaces do.
                return veths.addresses_in_use()
        return set()

    def claim(self, address: Address) -> bool:
        """Keep other ADDs off the address until this one ends. False if one of them came first."""
        return True

    def reclaimable(self) -> Collection[Address]:
        """Those that `reclaim` would free."""
        return ()

    def reclaim(self) -> None:
        """Remove dead pods. The caller must not hold the store's lock."""


def refuse_if_in_use(result: Result, in_use: Collection[Address], plugin: str) -> None:
    """For another program's result. The runtime tries again, and most IPAMs then move on."""
    for ip in result.ips:
        if ip.address.ip in in_use:
            message = f"{plugin} gave {ip.address.ip}, which is in use on this node"
            raise CniError(Code.TRY_AGAIN_LATER, message)
