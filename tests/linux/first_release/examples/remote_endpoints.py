from ipaddress import ip_address

import hns

client = hns.Client()
(network,) = client.networks("flannel.4096")


def watch():
    """Your own source: after each change, every remote pod's address, MAC and node."""
    yield {("10.244.2.5", "0e:2a:0a:f4:02:05", "192.0.2.20")}
    yield {("10.244.3.7", "0e:2a:0a:f4:03:07", "192.0.2.30")}


for pods in watch():
    wanted = {
        f"myagent {address} {mac} {node}": (address, mac, node) for address, mac, node in pods
    }
    held = {e.name: e.id for e in client.endpoint_summaries() if e.name.startswith("myagent ")}
    for name in held.keys() - wanted.keys():
        client.delete_endpoint(held[name])
    for name in wanted.keys() - held.keys():
        address, mac, node = wanted[name]
        remote = hns.Endpoint.remote(
            network.id, ip_address(address), mac, ip_address(node), name=name
        )
        client.create_endpoint(remote)
