"""Large clusters, made up."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_network

from tests.support.hosts import MIXED_NET_CONF
from tests.support.kubernetes import annotations
from vxlan.peers import Peer

NET_CONF = MIXED_NET_CONF | {"Network": "10.0.0.0/8"}


def peers(count):
    subnets = itertools.islice(ip_network("10.0.0.0/8").subnets(new_prefix=24), 1, count + 1)
    first = ip_address("172.16.0.1")
    return [Peer(s, first + n, b"\2\0" + s[0].packed) for n, s in enumerate(subnets)]


def real_sized_node(number, peer):
    name, when = f"node-{number:05}", "2026-01-01T00:00:00Z"
    labels = {"hostname": name, "os": "linux", "arch": "amd64"}
    kinds = ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
    times = {"lastHeartbeatTime": when, "lastTransitionTime": when}
    resources = {"cpu": "16", "memory": "65019012Ki", "pods": "110", "ephemeral-storage": "100Gi"}
    images = [f"registry.example.com/team/service-{image}" for image in range(25)]
    return {
        "metadata": {
            "name": name,
            "labels": {f"kubernetes.io/{key}": value for key, value in labels.items()},
            "annotations": annotations(str(peer.public_ip), peer.mac.hex(":")),
        },
        "spec": {"podCIDR": str(peer.subnet)},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "addresses": [{"type": "InternalIP", "address": str(peer.public_ip)}],
            "conditions": [
                {"type": kind, "status": "False", "reason": f"KubeletHasNo{kind}", **times}
                for kind in kinds
            ],
            "nodeInfo": {"machineID": f"{number:032x}", "kubeletVersion": "v1.34.0"},
            "images": [
                {
                    "names": [f"{each}@sha256:{os.urandom(32).hex()}", f"{each}:v1.2.3"],
                    "sizeBytes": 10**8,
                }
                for each in images
            ],
        },
    }


def add_nodes(cluster, wanted, first=0):
    documents = itertools.starmap(real_sized_node, enumerate(wanted, first))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda node: cluster.request("POST", "/api/v1/nodes", node), documents))
