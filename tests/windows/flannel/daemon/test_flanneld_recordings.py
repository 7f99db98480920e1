"""Replays what Go's flanneld was recorded doing, and compares what is left in HNS and the routes.

Leases recorded in etcd are replayed as Nodes.
"""

import json

import pytest

from hns.testing import documents
from hns.testing.documents import Refusal
from tests.support.kubernetes import PREFIX
from tests.support.tools import corpus_files

OWN = "10.244.1.0/24"
# Each is a row of "Differences from upstream" in docs/windows.md.
PEERS_DIFFER = {
    "flanneld-vxlan-lifecycle": {"10.244.5.0/24": None},  # It has another VNI.
    "flanneld-vxlan-restart": {"10.244.5.0/24": None, "10.244.2.0/24": None},  # And one has left.
    "flanneld-vxlan-hns-error": {"10.244.3.0/24": "192.0.2.30 4096 0a-00-00-00-00-03"},
    "flanneld-hostgw-lifecycle": {"10.244.3.0/24": None},  # Upstream brings a removed route back.
    "flanneld-kube-hostgw": {"10.244.3.0/24": None},
    "flanneld-hostgw-restart": {"10.244.2.0/24": "192.0.2.20"},  # And not a lost one.
}


def as_node(key, lease):
    subnet = key.rpartition("/")[2].replace("-", "/")
    if subnet == OWN:
        return "win1", {"podCIDR": OWN, "annotations": {}}
    published = lease and {
        "kube-subnet-manager": "true",
        "public-ip": lease["PublicIP"],
        "backend-type": lease["BackendType"],
        "backend-data": json.dumps(lease.get("BackendData")),
    }
    annotations = {PREFIX + name: value for name, value in (published or {}).items()}
    return f"n{subnet.split('.')[2]}", lease and {"podCIDR": subnet, "annotations": annotations}


def set_nodes(cluster, held, wanted):
    for name, node in wanted.items():
        if name not in held:
            cluster.add_node(name, node["podCIDR"], node["annotations"])
        elif node and name != "win1":
            cluster.patch_node(name, {"metadata": {"annotations": node["annotations"]}})
    for name in [name for name in held if not wanted.get(name)]:
        cluster.delete_node(name)
    return {name: node for name, node in wanted.items() if node}


def comparable(state, next_hops):
    """Without IDs, and without the adapter's name, which only we give."""
    peers = {subnet: hop for subnet, hop in next_hops.items() if subnet != "0.0.0.0/0"}
    for network in state["Network"]:
        for route in documents.settings(network, "RemoteSubnetRoute"):
            mac = route["DistributedRouterMacAddress"].lower().replace(":", "-")
            peers[route["DestinationPrefix"]] = (
                f"{route['ProviderAddress']} {route['IsolationId']} {mac}"
            )
        unsaid = ("RemoteSubnetRoute", "NetAdapterName")
        kept = [json.dumps(p) for p in network.get("Policies", []) if p["Type"] not in unsaid]
        network["Policies"] = sorted(kept)
        network["Dns"] = network.get("Dns", {}).get("ServerList", [])
    chosen = {"ID", "HostComputeNetwork", "MacAddress", "SchemaVersion", "_address"}
    return peers, [
        {key: value for key, value in each.items() if key not in chosen}
        for kind in ("Network", "Endpoint")
        for each in state[kind]
    ]


def refuse():
    raise Refusal(documents.E_FAIL)


@pytest.mark.parametrize("path", corpus_files("recorded/windows/flanneld-*.json"))
def test_leaves_what_upstream_leaves(windows, sim, kernel, cluster, start, path):
    recording, case = json.loads(path.read_text()), path.stem
    sim.load(recording["hns_before"])
    sim.follow()
    for route in recording["hns_before"]["hostRoutes"]:
        windows.host.run(f"ip route add {route['DestinationPrefix']} via {route['NextHop']}")
    for name, content in recording["files_before"].items():
        windows.write(name, content)
    leases = {k: v for k, v in recording.get("etcd_before", {}).items() if "/subnets/" in k}
    wanted = dict(as_node(*each) for each in {f"/{OWN.replace('/', '-')}": None, **leases}.items())
    nodes = set_nodes(cluster, {}, recording.get("nodes_before", wanted))
    if case.endswith("no-management-ip"):
        sim.queries_until_up = 10**6
    flags = [flag for flag in recording["args"] if flag.startswith(("--iface", "--ip-masq"))]

    daemon = start(*flags, backend=recording["net_config"]["Backend"])

    if case.endswith(("bad-vni", "big-vni")):  # Upstream cuts the big one down to 16 bits.
        assert (daemon.exit_code(), sim.writes(), windows.state_files()) == (1, [], {})
        return
    if case.endswith("no-management-ip"):  # Upstream says that it is ready.
        daemon.says("it has no management address")
        assert (len(sim.all("Network")), windows.state_files()) == (1, {})
        return
    daemon.ready()
    is_refusing = False
    sim.before("HcnModifyNetwork", lambda: is_refusing and refuse(), times=10**6)
    for number, event in enumerate(recording["events"][1:]):
        is_refusing = "failing" in event["event"] or (
            is_refusing and "recovers" not in event["event"]
        )
        if "routes lost" in event["event"]:
            windows.host.run("ip route flush root 10.244.0.0/16 proto boot")
            daemon.until(lambda: windows.host.text("ip route show root 10.244.0.0/16 proto boot"))
        changed = dict(
            [as_node(event["etcd_key"], event["etcd_value"])] if "etcd_key" in event else []
        )
        nodes = set_nodes(cluster, nodes, event.get("nodes_after", nodes | changed))
        cluster.add_node(marker := f"after-{number}")  # Once it shows, so has the event.
        daemon.until(lambda marker=marker: marker in windows.status()["peers"]["pendingNodes"])

    after = recording["hns_after"]
    hops = {route["DestinationPrefix"]: route["NextHop"] for route in after["hostRoutes"]}
    peers, objects = comparable(
        {"Network": after["networks"], "Endpoint": after["endpoints"]}, hops
    )
    if case == "flanneld-hostgw-lifecycle":  # The stand-in dropped the servers that upstream sent.
        objects[0]["Dns"] = [recording["net_config"]["Backend"]["DNSServerList"]]
    peers = {subnet: peer for subnet, peer in (peers | PEERS_DIFFER.get(case, {})).items() if peer}
    ours = {kind: sim.all(kind) for kind in ("Network", "Endpoint")}
    assert comparable(ours, kernel.next_hops()) == (peers, objects)
    assert recording["files_after"].items() <= windows.state_files().items()
    for event in (each for each in recording["events"][-1:] if "nodes_after" in each):
        assert cluster.published("win1") == event["nodes_after"]["win1"]["annotations"]
