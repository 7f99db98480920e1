"""Checks of a running pod's policies."""

from dataclasses import replace
from functools import partial
from uuid import UUID

import hns
from cni.attach import windows_sandbox
from flannel.tools.selftest.scratch import REMOTE_SUBNETS, SUBNET, Scratch, expect


def nat_update(scratch: Scratch) -> None:
    """Update replaces a running pod's OutBoundNAT, and keeps its other policies."""
    route = hns.policy("SDNRoute", DestinationPrefix=REMOTE_SUBNETS[-1], NeedEncap=True)
    endpoint_id = _running_pod(scratch, hns.policy("OutBoundNAT", Exceptions=SUBNET), route)
    wanted = [str(each) for each in REMOTE_SUBNETS[:2]]

    def change(policies: list[hns.Policy]) -> list[hns.Policy]:
        return [
            replace(each, settings=each.settings | {"Exceptions": wanted})
            if each.type == "OutBoundNAT"
            else each
            for each in policies
        ]

    updated = scratch.client.update_endpoint(endpoint_id, change)
    shown = [
        sorted(each.settings.get("Exceptions", [])) for each in updated.policies_of("OutBoundNAT")
    ]
    expect(shown == [wanted], f"its exceptions are {shown}")
    routes = len(updated.policies_of("SDNRoute"))
    expect(routes == 1, f"it has {routes} SDNRoutes, and had 1")


def acl_update(scratch: Scratch) -> None:
    """Update replaces a running pod's ACLs, which keep their IDs, and keeps its other policies."""
    endpoint_id = _running_pod(scratch, hns.policy("OutBoundNAT", Exceptions=SUBNET))

    def replacing(name: str, policies: list[hns.Policy]) -> list[hns.Policy]:
        acl = hns.policy("ACL", Id=name, Action="Allow", Direction="In", Priority=1000)
        return [*(each for each in policies if each.type != "ACL"), acl]

    for name in ("pyflannel-first", "pyflannel-second"):
        updated = scratch.client.update_endpoint(endpoint_id, partial(replacing, name))
        shown = [each.settings.get("Id") for each in updated.policies_of("ACL")]
        expect(shown == [name], f"its ACLs are {shown}")
        expect(len(updated.policies_of("OutBoundNAT")) == 1, "its OutBoundNAT has changed")


def bandwidth(scratch: Scratch) -> None:
    """A pod keeps a QOS policy; whether that limits its traffic is not tested."""
    _expect_kept(scratch, hns.policy("QOS", MaximumOutgoingBandwidthInBytes=1_250_000))


def local_routed_vip(scratch: Scratch) -> None:
    """A pod keeps a PortMapping that has the flag LocalRoutedVip."""
    ports = {"InternalPort": 80, "ExternalPort": 49150}
    _expect_kept(scratch, hns.policy("PortMapping", Protocol="tcp", Flags=1, **ports))


def _expect_kept(scratch: Scratch, policy: hns.Policy) -> None:
    held = scratch.client.endpoint(_running_pod(scratch, policy)).policies_of(policy.type)
    shown = [each.settings for each in held]
    expect(any(policy.settings.items() <= each.items() for each in shown), f"it shows {shown}")


def _running_pod(scratch: Scratch, *policies: hns.Policy) -> UUID:
    client, namespace_id = scratch.client, scratch.new_namespace()
    endpoint_id = client.create_endpoint(scratch.new_endpoint(*policies)).id
    scratch.afterwards(partial(windows_sandbox.remove, client, endpoint_id))
    with client.open_namespace(namespace_id) as namespace:
        namespace.add_endpoint(endpoint_id)
    return endpoint_id
