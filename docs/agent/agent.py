"""An agent for a Windows overlay node. It keeps a remote endpoint for each pod on another node.

Run it as `python agent.py KUBECONFIG NODE PODS.json`. PODS.json stands for your own source of pods,
and maps each pod's address to its MAC.
"""

import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from pathlib import Path

import flannel
import hns

log = logging.getLogger("myagent")

NETWORK = "flannel.4096"
PREFIX = "myagent "  # The agent deletes only endpoints with this prefix, never kube-proxy's.

Pods = Mapping[IPv4Address, str]
Leases = Mapping[str, flannel.Lease]


def reconcile(client: hns.Client, node: str, leases: Leases, pods: Pods) -> None:
    """Make HNS hold one remote endpoint for each pod in another node's subnet."""
    networks = client.networks(NETWORK)
    if not networks:
        log.info("waiting for flanneld to create %s", NETWORK)
        return
    claims = [lease.ipv4 for name, lease in leases.items() if name != node]
    wanted = {}
    for address, mac in pods.items():
        for claim in claims:
            if claim.subnet and claim.public_ip and address in claim.subnet:
                # The name holds every value, so a pod that changes gets a new endpoint.
                name = f"{PREFIX}{address} {mac} {claim.public_ip}"
                wanted[name] = hns.Endpoint.remote(
                    networks[0].id, address, mac, claim.public_ip, name=name
                )
    held = {e.name: e.id for e in client.endpoint_summaries() if e.name.startswith(PREFIX)}
    for name in held.keys() - wanted.keys():
        client.delete_endpoint(held[name])
    for name in wanted.keys() - held.keys():
        try:
            client.create_endpoint(wanted[name])
        except hns.AlreadyExistsError:
            log.info("another program has an endpoint for %s", name.removeprefix(PREFIX))


def run(
    client: hns.Client,
    store: flannel.Store,
    node: str,
    read_pods: Callable[[], Pods],
    stop: threading.Event,
    period: float = 1,
) -> None:
    """Reconcile every `period` seconds, until `stop` is set. The endpoints stay afterwards."""
    leases: Leases | None = None  # Before the first listing, every endpoint would look stale.

    def report(problem: str) -> None:
        log.warning("the leases are %s", f"stale: {problem}" if problem else "current again")

    def follow() -> None:
        nonlocal leases
        for latest in flannel.snapshots(store, stop=stop, on_problem=report):
            leases = latest

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            while not stop.wait(period) and not following.done():
                try:
                    if leases is not None:
                        reconcile(client, node, leases, read_pods())
                except (hns.HnsError, OSError, ValueError) as error:
                    log.warning("will try again: %s", error)
        finally:
            stop.set()
    following.result()  # Raises the store's FatalError, if there was one.


def main(kubeconfig: str, node: str, pods_file: str) -> None:
    def read_pods() -> Pods:
        listed = json.loads(Path(pods_file).read_bytes())
        return {IPv4Address(address): mac for address, mac in listed.items()}

    logging.basicConfig(level=logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    run(hns.Client(), flannel.KubernetesStore(kubeconfig), node, read_pods, stop)


if __name__ == "__main__":
    main(*sys.argv[1:])
