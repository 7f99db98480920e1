"""Checks of what NetworkPolicy assumes about an endpoint's ACLs. They send no packets."""

from ipaddress import IPv4Network
from uuid import UUID

import hns
from cni.policy_gate import closed_acls
from flannel.policy import addresses, windows_acls
from flannel.policy.model import Allow, Isolation, Ports
from flannel.policy.windows_acls import is_ours, meaning
from flannel.tools.selftest.scratch import RANGE, SUBNET, Scratch, expect

_NAT = hns.Policy("OutBoundNAT", {"Exceptions": [str(RANGE)]})
_MANY = IPv4Network("198.18.0.0/19")  # Every second address: one rule's limit, and a few more.


def acl_lists(scratch: Scratch) -> None:
    """NetworkPolicy's ACLs read back as sent: Host rules, lists, ranges and SCTP."""
    endpoint_id = _closed_endpoint(scratch)
    ports = (Ports(6, 80, 80), Ports(6, 8000, 8100), Ports(17), Ports(132, 9, 9))
    blocks = addresses.without(addresses.span(RANGE), [addresses.span(SUBNET)])
    _replace(scratch, endpoint_id, Isolation((Allow(blocks, ports),), ()))
    _replace(scratch, endpoint_id, Isolation(None, (Allow(addresses.EVERYWHERE, ports),)))


def acl_size(scratch: Scratch) -> None:
    """One ACL can list 4,000 addresses."""
    first, last = addresses.span(_MANY)
    peers = tuple((each, each) for each in range(first, last, 2))
    _replace(scratch, _closed_endpoint(scratch), Isolation((Allow(peers, ()),), None))


def acl_removal(scratch: Scratch) -> None:
    """An endpoint's last ACLs can be removed, and its NAT stays."""
    endpoint_id = _closed_endpoint(scratch)
    windows_acls.strip(scratch.client, endpoint_id)
    types = [each.type for each in scratch.client.endpoint(endpoint_id).policies]
    expect("ACL" not in types and types.count(_NAT.type) == 1, f"it has the policies {types}")


def _closed_endpoint(scratch: Scratch) -> UUID:
    created = scratch.client.create_endpoint(scratch.new_endpoint(_NAT, *closed_acls()))
    held = meaning(filter(is_ours, created.policies))
    expect(held == meaning(closed_acls()), f"a new endpoint shows the ACLs {held}")
    return created.id


def _replace(scratch: Scratch, endpoint_id: UUID, isolation: Isolation) -> None:
    acls = windows_acls.make(isolation, {}, [addresses.number(SUBNET[9])], [], [])
    endpoint = scratch.client.update_endpoint(
        endpoint_id, lambda held: [*(each for each in held if not is_ours(each)), *acls]
    )
    held = meaning(endpoint.policies_of("ACL"))
    expect(held == meaning(acls), f"it shows the ACLs {held!s:.300}")
    count = len(endpoint.policies_of(_NAT.type))
    expect(count == 1, f"it has {count} OutBoundNAT policies")
