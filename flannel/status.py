"""What `pyflannel status` shows: the daemon's document, with the peers and pods as they are now."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from cni.config import Field
from flannel import settings
from flannel.cli.tables import table
from flannel.cli.terminal import plain
from flannel.errors import MAY_PASS
from flannel.survey import peers
from flannel.survey.addresses import Addresses
from flannel.survey.facts import if_known
from flannel.survey.node import Node


def report(node: Node) -> dict[str, Any]:
    """`unknown` says what could not be found out, and why."""
    daemon, unknown = node.daemon, {}

    def attempt(what: str, find: Callable[[], Any]) -> Any:
        try:
            return find()
        except MAY_PASS as error:
            unknown[what] = str(error)
            return None

    attempt("leases", lambda: node.leases)
    found = {
        "lease": attempt("lease", lambda: _lease(node)),
        "netConf": attempt("backend", lambda: settings.net_conf(node.configs)),
        "peerList": attempt("peers", lambda: [each.to_json() for each in peers.of(node)]),
        "pods": attempt("pods", lambda: _pods(node)),
    }
    state = {"running": daemon.is_running, "ready": daemon.is_ready, "error": daemon.error}
    return daemon.document | state | found | {"unknown": unknown}


def describe(node: Node, status: dict[str, Any]) -> Iterator[str]:
    yield from map(plain, _summary(node, status))
    peer_columns = {"PEER": "name", "SUBNET": "subnet", "ADDRESS": "publicIP", "STATE": "state"}
    pod_columns = {"POD": "pod", "ADDRESS": "address", "CONTAINER": "container"}
    for rows, columns in ((status["peerList"], peer_columns), (status["pods"], pod_columns)):
        if rows:
            yield "\n" + table(columns, [[row[key] for key in columns.values()] for row in rows])


def _summary(node: Node, status: dict[str, Any]) -> Iterator[str]:
    document, listed = Field(status), status["peerList"]
    yield f"flanneld    {node.daemon.summary}"
    if (last := document["lastError"]) and last["text"].text() != node.daemon.error:
        yield f"last error  {last['time'].text()}: {last['text'].text()}"
    lease = status["lease"] or {}
    if name := lease.get("node") or node.daemon.node:
        yield f"node        {name}"
    subnets = lease.get("subnets") or document["subnets"].texts()
    yield f"subnet      {', '.join(subnets) or 'none yet'}"
    if lease:
        yield f"interface   {lease['interface']} ({lease['address']})" + (
            f", reached at {lease['publicIP']}" if lease["publicIP"] != lease["address"] else ""
        )
    if status["netConf"]:
        yield f"backend     {_backend(node)}"
    if listed is not None:
        counts = Counter(dict.fromkeys(("programmed", "pending", "faulty"), 0))
        counts.update(peer["state"] for peer in listed)
        yield f"peers       {', '.join(f'{count} {state}' for state, count in counts.items())}"
        yield from (f"  faulty    {p['name']}: {p['reason']}" for p in listed if p["reason"])
    if status["pods"] is not None:
        yield f"pods        {len({pod['container'] or pod['address'] for pod in status['pods']})}"
    if address := document["sourceVip"].text():
        yield f"source VIP  {address}"
    for pod, address in node.daemon.lost_pods.items():
        yield f"lost pod    {pod} ({address}) has no endpoint; delete it"
    by_reason: dict[str, list[str]] = {}
    for what, reason in status["unknown"].items():
        by_reason.setdefault(reason, []).append(what)
    yield from (f"unknown     {', '.join(what)}: {why}" for why, what in by_reason.items())


def _backend(node: Node) -> str:
    config = node.configs[0]
    networks = " and ".join(str(each.network) for each in node.configs)
    if not config.is_vxlan:
        return f"host-gw, for {networks}"
    end = if_known(lambda: node.end(config))
    port = (end.port if end else config.port) or "the kernel's default"
    return f"vxlan, for {networks}: {config.name}, VNI {config.vni}, port {port}"


def _lease(node: Node) -> dict[str, Any]:
    subnets, underlay = [node.subnet(each) for each in node.configs], node.underlay(node.configs[0])
    return {
        "node": if_known(lambda: node.name),
        "subnets": list(map(str, subnets)),
        "interface": underlay.name,
        "address": str(underlay.address),
        "publicIP": str(underlay.public_ip),
    }


def _pods(node: Node) -> list[dict[str, Any]]:
    return [each.to_json() for each in Addresses(node).listed() if each.state == "live"]
