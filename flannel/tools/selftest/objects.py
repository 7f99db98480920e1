"""Checks of how HNS keeps, finds and removes objects. A NAT network is enough for them."""

from contextlib import suppress
from uuid import uuid4

import hns
from flannel.backends.windows.reservations import NO_NAME
from flannel.tools.selftest.scratch import SUBNET, Broken, Scratch, expect, refused

_HOST_COMPARTMENT = 1
_BAD_JSON = 0x803B001B


def missing_objects(scratch: Scratch) -> None:
    """Opening what does not exist gives a not-found code that we know."""
    client = scratch.client
    for read in (client.network, client.endpoint, client.namespace):
        with refused(hns.NotFoundError):
            read(uuid4())


def empty_listing(scratch: Scratch) -> None:
    """A name that matches nothing gives an empty list, not an error."""
    expect(not scratch.client.endpoints(f"{scratch.name}-absent"), "it listed an endpoint")


def one_listing(scratch: Scratch) -> None:
    """The v1 API lists an endpoint made through v2, with its name, network and address."""
    created = scratch.client.create_endpoint(wanted := scratch.new_endpoint())
    listed = [
        (each.name, each.network_id, each.ipv4)
        for each in scratch.client.endpoint_summaries()
        if each.id == created.id
    ]
    expected = (wanted.name, wanted.network_id, wanted.ip_configs[0].address)
    expect(listed == [expected], f"it listed {listed}")


def v1_endpoint(scratch: Scratch) -> None:
    """The v2 API finds and deletes an endpoint made through v1."""
    created = scratch.client.v1.create_endpoint(scratch.new_endpoint())
    found = scratch.client.endpoints(created.name)
    expect([each.id for each in found] == [created.id], "v2 did not find it by name")
    scratch.client.delete_endpoint(found[0].id)
    expect(not scratch.client.endpoints(created.name), "it is still listed")


def duplicate_address(scratch: Scratch) -> None:
    """A second endpoint cannot take an address that is in use."""
    first, second = scratch.new_endpoint(), scratch.new_endpoint()
    second.ip_configs = first.ip_configs
    scratch.client.create_endpoint(first)
    with refused():
        scratch.client.create_endpoint(second)


def namespace_membership(scratch: Scratch) -> None:
    """An endpoint shows the namespace that it has joined, and none once it has left."""
    client = scratch.client
    namespace_id = scratch.new_namespace()
    endpoint_id = client.create_endpoint(scratch.new_endpoint()).id
    with client.open_namespace(namespace_id) as namespace:
        namespace.add_endpoint(endpoint_id)
        try:
            shown = client.endpoint(endpoint_id).namespace_id
        finally:
            namespace.remove_endpoint(endpoint_id)
    expect(shown == namespace_id, f"it showed {shown}")
    expect(client.endpoint(endpoint_id).namespace_id is None, "it still shows one")


def repeated_removal(scratch: Scratch) -> None:
    """Removing what has gone succeeds or gives a not-found code that we know, through v1 too."""
    client, namespace_id = scratch.client, scratch.new_namespace()
    endpoint_id = client.create_endpoint(scratch.new_endpoint()).id
    with client.open_namespace(namespace_id) as namespace, suppress(hns.NotFoundError):
        namespace.remove_endpoint(endpoint_id)
    client.delete_endpoint(endpoint_id)
    for delete in (client.delete_endpoint, client.v1.delete_endpoint):
        with suppress(hns.NotFoundError):
            delete(endpoint_id)


def vanished_namespace(scratch: Scratch) -> None:
    """An endpoint can be deleted after the namespace that it had joined."""
    client, namespace_id = scratch.client, scratch.new_namespace()
    endpoint_id = client.create_endpoint(wanted := scratch.new_endpoint()).id
    with client.open_namespace(namespace_id) as namespace:
        namespace.add_endpoint(endpoint_id)
    try:
        client.delete_namespace(namespace_id)
    except hns.HnsError:  # Then the case cannot arise.
        with client.open_namespace(namespace_id) as namespace:
            namespace.remove_endpoint(endpoint_id)
    with suppress(hns.NotFoundError):
        client.delete_endpoint(endpoint_id)
    expect(not client.endpoints(wanted.name), "it is still listed")


def namespace_type(scratch: Scratch) -> None:
    """A pod's namespace is not HostDefault, and one that has the host's compartment is."""
    made = scratch.new_namespace()
    for namespace in scratch.client.namespaces():
        if namespace.id == made or namespace.extra.get("NamespaceId") == _HOST_COMPARTMENT:
            is_right = namespace.is_hosts_own == (namespace.id != made)
            expect(is_right, f"{namespace.id} is {namespace.type}")


def exact_name(scratch: Scratch) -> None:
    """An endpoint's name is kept whole and in its case, and finds it."""
    wanted = scratch.new_endpoint()
    wanted.name = f"{uuid4().hex * 2}_{scratch.name}.Flannel"
    created = scratch.client.create_endpoint(wanted)
    found = [each.id for each in scratch.client.endpoints(wanted.name)]
    expect(found == [created.id], f"it is named {created.name}, and {len(found)} were found")


def assigned_address(scratch: Scratch) -> None:
    """An endpoint that asks for no address shows one of the subnet's at once."""
    wanted = scratch.new_endpoint()
    wanted.ip_configs = []
    created = scratch.client.create_endpoint(wanted)
    scratch.client.delete_endpoint(created.id)  # A later check may want that address.
    given = [config.address for config in created.ip_configs]
    expect(any(address and address in SUBNET for address in given), f"it shows {given}")


def unknown_key(scratch: Scratch) -> None:
    """A request with an unknown top-level key is refused with 0x803B001B."""
    wanted = scratch.new_endpoint()
    wanted.extra = {"NoSuchKey": True}
    try:
        scratch.client.create_endpoint(wanted)
    except hns.HnsError as error:
        expect(error.code == _BAD_JSON, str(error))
    else:
        raise Broken("HNS accepted it")


def v1_error(scratch: Scratch) -> None:
    """A failed v1 call says why, and its code is one that we know."""
    try:
        scratch.client.v1.network(uuid4())
    except hns.NotFoundError as error:
        expect(error.text, "it gave no reason")
    else:
        raise Broken("HNS found a network that does not exist")


def unnamed_endpoint(scratch: Scratch) -> None:
    """An endpoint made as kube-proxy makes its own has no name of note, and is not attached."""
    wanted = scratch.new_endpoint()
    wanted.name = ""
    created = scratch.client.create_endpoint(wanted)
    listed = [each for each in scratch.client.endpoint_summaries() if each.id == created.id]
    shown = [(each.name, each.is_attached) for each in listed]
    expect(any(shown == [(name, False)] for name in NO_NAME), f"its name and state are {shown}")


def removal_from_namespace(scratch: Scratch) -> str:
    """An endpoint that is still in its namespace is deleted, or else stays whole."""
    client, namespace_id = scratch.client, scratch.new_namespace()
    endpoint_id = client.create_endpoint(wanted := scratch.new_endpoint()).id
    with client.open_namespace(namespace_id) as namespace:
        namespace.add_endpoint(endpoint_id)
        try:
            client.delete_endpoint(endpoint_id)
        except hns.HnsError as error:
            namespace.remove_endpoint(endpoint_id)
            client.delete_endpoint(endpoint_id)
            return f"it stayed: {error}"
    expect(not client.endpoints(wanted.name), "it is still listed")
    return "it was deleted"
