"""Whether pods live, by HNS's endpoints."""

import hns
from cni.attach.windows import hns_errors
from cni.leaks.ledger import State
from cni.leaks.traces import Holder
from cni.plugin_types import WINDOWS_TYPES
from hns.listing import EndpointListing


class WindowsPods:
    """Tells live pods from dead ones by their HNS endpoints."""

    def __init__(self, client: hns.Client) -> None:
        self._client = client

    def states(self, network: str, holders: list[Holder]) -> dict[str, State]:
        with hns_errors():
            endpoints = EndpointListing(self._client.v1).local()
        addresses = {address for endpoint in endpoints for address in endpoint.addresses}
        others = (each for each in endpoints if not each.name.endswith(f"_{network}"))
        unnamed = {address for endpoint in others for address in endpoint.addresses}
        names = {endpoint.name for endpoint in endpoints}

        def state(holder: Holder) -> State:
            # We know our own pod's name, so a pod of another name has only taken its address.
            in_use = unnamed if holder.marked else addresses
            if f"{holder.container}_{network}" in names or in_use & holder.reservations.keys():
                return "live"
            # Another delegate may name its endpoint in another way.
            is_named = not holder.record or holder.record["type"].value in WINDOWS_TYPES
            return "leaked" if is_named or holder.reservations else "unknown"

        return {holder.container: state(holder) for holder in holders}

    def clear(self, network: str, pod: Holder) -> None:
        """Do nothing: HNS deleted the pod's policies with its endpoint."""
