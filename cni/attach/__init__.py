"""Attaching a pod to the node's network: the interface that Linux and Windows each implement."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol

from cni.cleanup import Step
from cni.config import Address
from cni.endpoint import Endpoint
from cni.request import Owner
from cni.result import Result


class Site(ABC):
    """The pod's namespace and the node's network, opened and found fit for the endpoint."""

    is_attached: bool

    @abstractmethod
    def addresses_of_others(self, reserved: Collection[Owner]) -> set[Address]:
        """The addresses in use on the node or kept by the network, less this attachment's own."""

    @abstractmethod
    def adopt(self) -> Result | None:
        """Return an earlier ADD's result, if that is possible without asking IPAM again."""

    @abstractmethod
    def attach(self, addresses: Result, undo: list[Step]) -> Result: ...

    @abstractmethod
    def check(self, addresses: Result) -> None: ...


class Attacher(Protocol):
    """One system's way to attach pods, detach them, and list the addresses that they use."""

    def site(self, endpoint: Endpoint) -> AbstractContextManager[Site]: ...

    def status(self, endpoint: Endpoint) -> set[Address]:
        """Raises unless pods can attach. Returns the addresses that the network itself keeps."""

    def addresses_in_use(self, reserved: Collection[Owner]) -> set[Address]:
        """The addresses of the node and its pods, on any network.

        The addresses of the `reserved` pods may be left out.
        """

    def detach(self) -> None: ...

    def sweep(self, keep: set[Owner]) -> set[Address]:
        """Removes the other attachments. Returns the addresses that are still in use."""
