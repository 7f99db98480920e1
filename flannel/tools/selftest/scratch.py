"""A network that exists for the length of a few checks, and everything made on it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from ipaddress import IPv4Network
from typing import TypeVar
from uuid import UUID, uuid4

import hns
from flannel.errors import FlannelError

PREFIX = "pyflannel-selftest-"
RANGE = IPv4Network("198.18.252.0/22")  # From the block that RFC 2544 sets aside for tests.
SUBNET, *REMOTE_SUBNETS = RANGE.subnets(new_prefix=24)

_T = TypeVar("_T")


class Broken(Exception):
    """An assumption did not hold."""


class NotChecked(Exception):
    """This machine cannot settle an assumption."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


@contextmanager
def refused(kind: type[hns.HnsError] = hns.HnsError) -> Iterator[None]:
    try:
        yield
    except hns.UnavailableError:
        raise
    except kind:
        return
    raise Broken("HNS accepted it")


class Scratch:
    """The HNS objects of one selftest run, under a name of their own."""

    def __init__(self, client: hns.Client, patience: float) -> None:
        self.client, self._patience = client, patience
        self.name = f"{PREFIX}{uuid4().hex[:8]}"
        self.leftovers: list[str] = []
        self._cleanup = ExitStack()
        self._last_host = 9

    @property
    def network(self) -> hns.Network:
        """As HNS has it now."""
        found = self.client.networks(self.name)
        expect(found, "HNS does not list the network under its name")
        return found[0]

    def new_endpoint(self, *policies: hns.Policy) -> hns.Endpoint:
        """One to create, with a name and an address of its own."""
        self._last_host += 1
        return hns.Endpoint(
            name=f"{self.name}-{self._last_host}",
            network_id=self.network.id,
            ip_configs=[hns.IpConfig(address=SUBNET[self._last_host])],
            policies=list(policies),
        )

    def new_namespace(self) -> UUID:
        namespace_id = self.client.create_namespace(hns.Namespace()).id
        self.afterwards(partial(self.client.delete_namespace, namespace_id))
        return namespace_id

    def until(self, condition: Callable[[], _T | None], otherwise: str) -> _T:
        deadline = time.monotonic() + self._patience
        while not (value := condition()):
            expect(time.monotonic() < deadline, f"{otherwise} after {self._patience:g} s")
            time.sleep(0.1)
        return value

    def afterwards(self, undo: Callable[[], object]) -> None:
        self._cleanup.callback(self._attempt, undo)

    def close(self) -> None:
        self._cleanup.close()
        self._attempt(self._delete_network)

    def _delete_network(self) -> None:
        """By name, since a creation that failed or was interrupted may still have made it."""
        for network in self.client.networks(self.name):
            for each in self.client.endpoint_summaries():
                if each.network_id == network.id:
                    with suppress(hns.HnsError):  # The network's deletion has the last word.
                        self.client.delete_endpoint(each.id)
            self.client.delete_network(network.id)

    def _attempt(self, undo: Callable[[], object]) -> None:
        try:
            with suppress(hns.NotFoundError):
                undo()
        except (hns.HnsError, OSError, FlannelError, Broken) as error:
            self.leftovers.append(f"{self.name}: {error}")
