"""Addresses that a pod is getting: chosen, and not yet on any interface where others see them."""

import os
from collections.abc import Iterable
from contextlib import ExitStack

from cni import files, subnet_env
from cni.config import Address
from cni.ipam import store
from cni.request import Request

SHARED_DIRECTORY = store.DEFAULT_DIRECTORY  # Whatever `dataDir` a config has.
# On Windows, the daemon holds this from reading an endpoint's policies to writing them.
ENDPOINTS_LOCK_SUFFIX = ".endpoints.lock"


class Claims(ExitStack):
    """Locks on addresses, shared by all of the node's networks and stores.

    Take the claim first, and then look whether the address is in use.
    """

    def __init__(self, directories: Iterable[str]) -> None:
        super().__init__()
        self._directories = sorted(set(map(os.path.realpath, directories)))
        self._held: set[Address] = set()

    @classmethod
    def for_request(cls, request: Request) -> "Claims":
        directories = [shared_directory(request.subnet_file, is_on_node=not request.hns_client)]
        if request.config["ipam"]["type"].value == "host-local":
            directories.append(request.config["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY))
        return cls(filter(None, directories))

    def take(self, address: Address) -> bool:
        """Lock the address. Return False if another ADD has locked it."""
        if address in self._held:
            return True
        with ExitStack() as locks:
            for directory in self._directories:
                try:
                    locks.enter_context(store.address_lock(directory, address))
                except BlockingIOError:
                    return False
                except OSError as error:
                    # A config may have its own `dataDir` because the default is read-only.
                    if error.errno in files.SHORTAGES:
                        raise
            self.enter_context(locks.pop_all())
        self._held.add(address)
        return True


def shared_directory(subnet_file: str, *, is_on_node: bool) -> str:
    """A library call with its own HNS client is not on the node, and keeps to its own paths."""
    return SHARED_DIRECTORY if is_on_node else os.path.dirname(subnet_file)


def beside(subnet_file: str, suffix: str) -> str:
    return os.path.splitext(subnet_file)[0] + suffix


def subnet_file(request: Request) -> str:
    """The path of subnet.env. Files that the daemon and all networks share are beside it."""
    return request.subnet_file or subnet_env.DEFAULT_PATH
