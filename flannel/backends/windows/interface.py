"""What a backend does in HNS. Its module here names its class `DATAPATH`."""

from collections.abc import Callable
from typing import Any, Protocol

import hns
from cni.config import Prefix
from flannel.backends.windows.leased_subnets import LeasedSubnets
from flannel.backends.windows.network import NetworkMaker
from flannel.backends.windows.reservations import Reservations
from flannel.model.options import Options
from vxlan.peers import Peer


class Datapath(NetworkMaker, Protocol):
    """A backend's HNS network and its paths to peers. `config` is that backend's NetConf."""

    writes: int

    def __init__(
        self, config: Any, client: hns.Client, leased: LeasedSubnets, options: Options
    ) -> None: ...

    @staticmethod
    def held_peers(config: Any, client: hns.Client) -> set[Peer]:
        """The peers that the node has a path to."""

    def sync(self, peers: list[Peer]) -> None:
        """Make the node hold exactly these peers."""

    def prepare_for_pods(self, reservations: Reservations, subnet: Prefix) -> None:
        """Reserve the addresses that the backend needs before any pod can take them."""

    def removals(self) -> dict[str, Callable[[], None]]:
        """The steps that `uninstall` needs beside deleting the network, by their descriptions."""
