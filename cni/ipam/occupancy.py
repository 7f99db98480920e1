"""What an IPAM is told of the node, so that it does not go by its own records alone."""

import sys
from collections.abc import Collection

from cni.config import Address
from cni.errors import CniError, Code
from cni.files import SHORTAGES
from cni.ipam import source_vip
from cni.request import Owner, Request
from cni.result import Result


class Occupancy:
    """Tells an IPAM which addresses are in use on the node.

    This base class is for a host-local that was called directly, and so does not know its caller's
    interface. That host-local avoids addresses in use, but still grants an address that is asked
    for or already held. Interface plugins pass a subclass.
    """

    knows_own_addresses = False
    is_attached = False

    def __init__(self, request: Request) -> None:
        self._request = request

    def in_use(self, reserved: Collection[Owner] = ()) -> set[Address]:
        """The addresses that the node and other pods have now.

        The addresses of the `reserved` pods may be left out.
        """
        if sys.platform == "linux" and not self._request.on_windows:
            from vxlan import veths

            try:
                return veths.addresses_in_use()
            except OSError as error:
                # host-local needs no privilege, netlink or /proc. Looking at pods needs all three.
                if error.errno in SHORTAGES:
                    raise
        return set()

    def claim(self, address: Address) -> bool:
        """Keep other ADDs off the address until this one ends. False if one of them came first."""
        return True

    def reclaimable(self) -> Collection[Address]:
        """The addresses that `reclaim` would free."""
        return ()

    def reclaim(self) -> None:
        """Remove dead pods. The caller must not hold the store's lock."""


def refuse_if_in_use(request: Request, result: Result, in_use: set[Address], plugin: str) -> None:
    """Raise if another program's result has an address that is in use.

    The runtime tries again, and most IPAMs then give the next address.
    """
    if request.on_windows:
        in_use = in_use | source_vip.known_to(request)
    for ip in result.ips:
        if ip.address.ip in in_use:
            message = f"{plugin} gave {ip.address.ip}, which is in use on this node"
            raise CniError(Code.TRY_AGAIN_LATER, message)
