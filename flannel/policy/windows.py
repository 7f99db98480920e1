"""NetworkPolicy on Windows: ACLs on each pod's HNS endpoint.

A write can reset the pod's connections, so an endpoint is written only when its ACLs differ.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from ipaddress import IPv4Address
from uuid import UUID

import hns
from cni import files
from cni.ipam import claims
from cni.ipam.claims import ENDPOINTS_LOCK_SUFFIX
from flannel.errors import FlannelError, check_writes
from flannel.policy import addresses, windows_acls
from flannel.policy.model import CLOSED, OPEN, Isolation, Wanted
from flannel.policy.windows_acls import meaning
from hns.listing import EndpointListing

AUDIT_SECONDS = 10.0


class WindowsEnforcer:
    """Compares each pod's endpoint with HNS when its rules change, and at every audit."""

    def __init__(self, client: hns.Client, subnet_file: str) -> None:
        self._client, self._lock_path = client, claims.beside(subnet_file, ENDPOINTS_LOCK_SUFFIX)
        self._applied: Wanted | None = None
        self._compared: dict[UUID, object] = {}  # All that each endpoint's ACLs were made from.
        self._links: dict[IPv4Address, int] = {}  # Where each address was last seen.
        self._next_audit = 0.0

    def check(self) -> None:
        """Every HNS that has the v2 API has ACLs with lists, ranges and IDs."""

    def apply(self, wanted: Wanted) -> None:
        if wanted == self._applied:
            return
        self._applied, failures = None, []
        pods, node = self._pod_endpoints(wanted), self._node_addresses()
        self._compared = {key: self._compared[key] for key in pods.keys() & self._compared.keys()}
        for key, own in pods.items():
            try:
                with suppress(hns.NotFoundError):  # Its pod has just been deleted.
                    self._reconcile(key, own, wanted, node)
            except (hns.HnsError, FlannelError) as error:
                failures.append(f"the ACLs of {addresses.spelled(own[0])}: {error}")
        check_writes(len(pods), failures)
        self._applied = wanted

    def admit(self, wanted: Wanted, addresses: Collection[int]) -> bool:
        found = {
            key: own
            for key, own in self._pod_endpoints(wanted).items()
            if not set(own).isdisjoint(addresses)
        }
        if not found:
            raise FlannelError("HNS does not list the pod's endpoint")
        for key, own in found.items():
            self._compared.pop(key, None)
            self._reconcile(key, own, wanted, self._node_addresses())
        return False

    def audit(self) -> None:
        if time.monotonic() >= self._next_audit:
            self._applied, self._compared = None, {}
            self._next_audit = time.monotonic() + AUDIT_SECONDS

    def has_link_moved(self) -> bool:
        """The first HNS network moves the host's address to a new adapter."""
        now = {a: each.ifindex for each in self._client.host.adapters() for a in each.addresses}
        has_moved = any(self._links.get(address, at) != at for address, at in now.items())
        self._links |= now
        return has_moved

    def remove(self) -> None:
        for each in EndpointListing(self._client.v1).local():
            with suppress(hns.NotFoundError), files.locked(self._lock_path):
                windows_acls.strip(self._client, each.id)

    def close(self) -> None:
        """The client holds nothing open."""

    def _reconcile(self, key: UUID, own: list[int], wanted: Wanted, node: list[int]) -> None:
        isolation = _isolation(own, wanted)
        cited = (each.peers for allows in isolation for each in allows or ())
        groups = {name: wanted.groups[name] for name in cited if isinstance(name, str)}
        if self._compared.get(key) == (inputs := (isolation, groups, own, node)):
            return
        self._compared.pop(key, None)

        def change(policies: list[hns.Policy]) -> list[hns.Policy]:
            ours, others = windows_acls.split(policies)
            if isolation == OPEN and not ours:
                return policies
            acls = windows_acls.make(isolation, groups, own, node, others)
            return policies if meaning(acls) == meaning(ours) else [*others, *acls]

        with files.locked(self._lock_path):
            written = self._client.update_endpoint(key, change).policies
        if change(written) != written:
            raise FlannelError("HNS accepted the ACLs, and then showed other ones")
        self._compared[key] = inputs

    def _pod_endpoints(self, wanted: Wanted) -> dict[UUID, list[int]]:
        """The addresses of each local endpoint in the node's subnet, less the host's own."""
        subnets, found = [addresses.span(each) for each in wanted.subnets], {}
        names: dict[UUID | None, str] = {each.id: each.name for each in self._client.networks()}
        for each in EndpointListing(self._client.v1).local():
            own = [addresses.number(address) for address in each.addresses]
            # A plugin names each endpoint after its network.
            is_pods = each.name.endswith(f"_{names.get(each.network_id)}")
            is_pods = is_pods and any(addresses.holds(subnets, address) for address in own)
            is_known = any(address in wanted.pods for address in own)
            if is_pods or is_known:
                found[each.id] = own
        return found

    def _node_addresses(self) -> list[int]:
        held = (a for each in self._client.host.adapters() for a in each.addresses)
        return sorted({addresses.number(a) for a in held if not (a.is_loopback or a.is_link_local)})


def _isolation(own: list[int], wanted: Wanted) -> Isolation:
    return next((wanted.pods[address] for address in own if address in wanted.pods), CLOSED)
