"""What the daemon asks of a backend."""

from collections.abc import Callable, Iterator, Mapping, Set
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

from cni.config import Prefix
from flannel.backends.underlay import Underlay
from flannel.model.faults import Fault
from flannel.model.netconf import NetConf
from vxlan.peers import Peer


def backend_module(package: str, config: NetConf) -> ModuleType:
    """This backend's part of a package: the module with the same name as in model/netconf."""
    _, _, name = type(config).__module__.rpartition(".")
    return import_module(f"{package}.{name}")


class Backend(Protocol):
    """One address family on one system."""

    @property
    def writes(self) -> int:
        """The number of writes to the OS so far."""

    def reconfigure(self, config: NetConf) -> None:
        """Take new NATExceptions and TunnelSources, for the next pass. Nothing else differs."""

    def prepare(
        self, underlay: Underlay, subnet: Prefix, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        """Create, adopt or repair this node's device, with `mac` if possible. Returns its MAC."""

    def held_peers(self) -> set[Peer]:
        """After `prepare`, the peers that the OS has a path to, as an earlier daemon left them."""

    def sync(self, peers: list[Peer], give_way: Callable[[], bool], /) -> Mapping[Peer, Fault]:
        """After `prepare`, make the OS hold exactly these peers. Returns why any cannot work.

        It may call `give_way` between its steps. That may call `admit` and `replace`, whose
        changes stand, and returns whether any lease had changed.
        """

    def needs_sync(self) -> bool:
        """After `prepare`, whether something else may have changed the peers since `sync`."""

    def replace(self, old: list[Peer], new: list[Peer]) -> bool:
        """After `sync`, change only these peers. Returns False if a full `sync` is needed."""

    def retire(self, subnet: Prefix, awaited: Set[Prefix]) -> None:
        """After `sync`, remove what earlier settings left, except the paths to `awaited`."""

    def admit(self, senders: Set[bytes], changed: Set[bytes] | None = None) -> None:
        """After `prepare`, let only these packed addresses send into the tunnel.

        With `changed`, no other address has come or gone since the last call.
        """

    def prepare_for_pods(self, subnet: Prefix) -> None:
        """After `prepare`, whatever else must hold before subnet.env lets pods start."""

    def drift(self) -> list[Iterator[bool]]:
        """Watches, each of which yields now and then, and True when the OS may need repair."""

    def keepalives(self) -> list[Iterator[bool]]:
        """Like `drift`, but for work that must go on while there is no listing yet."""

    def status(self) -> dict[str, Any]:
        """More keys for the status document."""
