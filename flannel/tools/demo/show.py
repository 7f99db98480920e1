"""The demo itself. `launch` runs it as the first process of new namespaces."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address

from pyroute2 import NetlinkError
from tabulate import tabulate

from cni import subnet_env
from flannel.errors import FlannelError
from flannel.tools.demo import cluster, hosts, probes
from flannel.tools.demo.cluster import Pod
from flannel.tools.demo.hosts import Host
from flannel.tools.demo.launch import KEPT_STATUS
from vxlan.firewall.executables import find_nft

_OUTSIDE = IPv4Address("192.0.2.100")


def main() -> int:
    if os.getpid() != 1:  # Anywhere else it would change the real host's network.
        print("run this as: pyflannel demo", file=sys.stderr)
        return 1
    try:
        status = 0 if _demonstrate() else 1
    except (FlannelError, OSError, NetlinkError) as error:
        print(f"The demo could not be built: {error}")
        if isinstance(error, PermissionError):
            print("This system restricts user namespaces; run the demo as root.")
        return 1
    if "--keep" in sys.argv:
        _stay_up(status)
    return status


def _demonstrate() -> bool:
    started = time.monotonic()
    hosts.create_lan()
    first, second, third = cluster.start_nodes(3)
    outside = hosts.create_on_lan("outside", _OUTSIDE)
    outside.add_route(first.subnet, first.host.address)  # For replies to a pod that is not NATed.
    pods = [
        cluster.add_overlay_pod("pod-a", first),
        cluster.add_overlay_pod("pod-b", first, outside.address),
        cluster.add_flannel_pod("pod-c", second),
        cluster.add_flannel_pod("pod-d", third),
    ]
    _show_topology(pods)
    outcomes = [
        _show_reachability(pods),
        _show_wire(pods[0], pods[2]),
        _show_nat(outside, plain=pods[0], excepted=pods[1]),
    ]
    verdict = "All probes passed" if all(outcomes) else "A probe FAILED"
    print(f"{verdict} in {time.monotonic() - started:.1f} s.")
    return all(outcomes)


def _show_topology(pods: Sequence[Pod]) -> None:
    _table(
        "Three nodes, each running flanneld",
        ["node", "node IP", "subnet", "pod", "pod IP", "attached by"],
        ([*pod.node.host, pod.node.subnet, *pod.host, pod.plugin] for pod in pods),
    )


def _show_reachability(pods: Sequence[Pod]) -> bool:
    mtu = subnet_env.load(str(pods[0].node.subnet_file)).mtu

    def outcome(client: Host, server: Host) -> str:
        if client == server:
            return "-"
        return "ok" if probes.echo(client, server, mtu) == client.address else "FAILED"

    rows = [[a.host.name, *(outcome(a.host, b.host) for b in pods)] for a in pods]
    title = f"Pod to pod and back, {mtu} bytes unfragmented"
    _table(title, ["from \\ to", *(pod.host.name for pod in pods)], rows)
    return all("FAILED" not in row for row in rows)


def _show_wire(client: Pod, server: Pod) -> bool:
    seen = probes.capture(server.node.host, client.host, server.host)
    title = f"On the wire, {client.host.name} to {server.host.name}"
    headers = ["outer source", "outer destination", "UDP port", "VNI"]
    row: Sequence[object] = seen or ("FAILED",) * len(headers)
    _table(title, headers, [row])
    return seen == (client.node.host.address, server.node.host.address, cluster.PORT, cluster.VNI)


def _show_nat(outside: Host, *, plain: Pod, excepted: Pod) -> bool:
    masqueraded, kept = probes.echo(plain.host, outside), probes.echo(excepted.host, outside)
    rows: list[list[object]] = [
        [plain.host.name, cluster.NETWORK, masqueraded or "FAILED"],
        [excepted.host.name, f"{cluster.NETWORK}, {outside.address}", kept or "FAILED"],
    ]
    title = f"What the outside host {outside.address} sees"
    _table(title, ["pod", "OutBoundNAT exceptions", "source address"], rows)
    return (masqueraded, kept) == (plain.node.host.address, excepted.host.address)


def _table(title: str, headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    print(f"{title}\n{tabulate(cells, headers, disable_numparse=True)}\n")


def _stay_up(status: int) -> None:
    pid = os.readlink("/proc/self")  # /proc is still the host's, so this is the PID out there.
    with open("/proc/self/uid_map") as uid_map:
        is_user_namespace = uid_map.read().split()[2] == "1"
    as_root = " --user --preserve-credentials" if is_user_namespace else ""
    print(f"""
The cluster is still up. Open a shell in it:
  nsenter -t {pid}{as_root} -n -m
There, try:
  ip netns exec node1 ip route
  ip netns exec node1 {find_nft()} list ruleset
  ls {cluster.DIRECTORY}/*
To remove it all, leave that shell and run:
  kill {pid}""")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    print(next(line for line, code in KEPT_STATUS.items() if code == status), end="")
    while True:
        time.sleep(3600)


if __name__ == "__main__":
    sys.exit(main())
