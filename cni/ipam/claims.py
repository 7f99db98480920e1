"""Addresses that a pod is getting: chosen, and not yet on any interface where others see them."""

import os
import zlib
from contextlib import ExitStack

from cni import files, subnet_env
from cni.config import Address
from cni.request import Request

SUFFIX = ".addresses.lock"


class Claims(ExitStack):
    """Locks on addresses, shared by all of the node's networks and stores.

    Take the claim first, and then look whether the address is in use.
    """

    def __init__(self, subnet_file: str | None) -> None:
        super().__init__()
        self._path = subnet_file and beside(subnet_file, SUFFIX)
        self._held: set[Address] = set()

    def take(self, address: Address) -> bool:
        """Lock the address. Return False if another ADD has locked it."""
        if self._path and address not in self._held:
            try:
                self.enter_context(files.locked(self._path, zlib.crc32(address.packed), wait=False))
            except BlockingIOError:
                return False
            self._held.add(address)
        return True


def beside(subnet_file: str, suffix: str) -> str:
    return os.path.splitext(subnet_file)[0] + suffix


def subnet_file(request: Request) -> str:
    """The path of subnet.env. Files that the daemon and all networks share are beside it."""
    return request.subnet_file or subnet_env.DEFAULT_PATH


def shared_subnet_file(request: Request) -> str | None:
    """As `subnet_file`, with its directory made. None for a library call that is not the node's."""
    if request.hns_client and not request.subnet_file:
        return None
    files.make_directories(os.path.dirname(subnet_file(request)))
    return subnet_file(request)
