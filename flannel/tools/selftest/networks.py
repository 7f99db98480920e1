"""Creating the scratch networks, and checks of the virtual switch behind them."""

from dataclasses import replace
from ipaddress import IPv4Network

import hns
from flannel.backends.windows.network import described
from flannel.backends.windows.vxlan import NON_PERSISTENT, create_overlay
from flannel.tools.selftest.scratch import REMOTE_SUBNETS, SUBNET, Scratch, expect

VNI = 9998
_CHOSEN_MAC = bytes.fromhex("0a76c612fc00")
_SMALL_MTU = 1300


def create(
    client: hns.Client, name: str, network_type: str, subnet: IPv4Network, adapter: str
) -> None:
    """Create a network with the requests that flanneld sends."""
    is_first = subnet == SUBNET
    if network_type == "L2Bridge":
        client.v1.create_network(described(name, network_type, subnet, adapter))
    elif network_type == "Overlay":
        vsid = hns.policy("VSID", IsolationId=VNI if is_first else VNI - 1)
        network = replace(
            described(name, network_type, subnet, adapter, vsid), flags=NON_PERSISTENT
        )
        create_overlay(client, network, _CHOSEN_MAC if is_first else None)
    else:
        client.create_network(replace(described(name, "NAT", subnet, ""), flags=NON_PERSISTENT))


def chosen_mac(scratch: Scratch) -> str:
    """An overlay that was asked for a router MAC shows one MAC: that one, or its own."""
    mac = scratch.until(lambda: scratch.network.router_mac, "it has none")
    shown = {
        str(each.settings.get("Address")) for each in scratch.network.policies_of("DrMacAddress")
    }
    shown |= {mac, scratch.client.v1.network(scratch.network.id).router_mac}
    macs = {each.lower().replace("-", ":") for each in shown if each}
    expect(len(macs) == 1, f"it shows {' and '.join(sorted(macs))}")
    return "it took ours" if macs == {_CHOSEN_MAC.hex(":")} else "it chose its own"


def existing_switch(scratch: Scratch) -> None:
    """A network that names no adapter uses the virtual switch that exists."""
    client, first, name = scratch.client, scratch.network, f"{scratch.name}-second"

    def delete() -> None:
        for network in client.networks(name):
            client.delete_network(network.id)

    scratch.afterwards(delete)
    create(client, name, first.type, REMOTE_SUBNETS[1], "")
    address = scratch.until(
        lambda: next((each.provider_address for each in client.networks(name)), None),
        "it has no management address",
    )
    delete()
    expect(address == first.provider_address, f"it has {address}, not {first.provider_address}")


def adapter_mtu(scratch: Scratch) -> None:
    """An MTU that IP Helper sets on a virtual adapter reads back."""
    client, wanted = scratch.client, scratch.new_endpoint()
    address = wanted.ip_configs[0].address
    assert address is not None
    client.v1.attach_to_host(client.v1.create_endpoint(wanted).as_endpoint().id)
    adapter = scratch.until(lambda: client.host.adapter_with(address), "no adapter has its address")
    client.host.set_mtu(adapter.ifindex, _SMALL_MTU)
    shown = [each.mtu for each in client.host.adapters() if each.ifindex == adapter.ifindex]
    expect(shown == [_SMALL_MTU], f"it shows {shown}")
