"""The report of `pyflannel status`, as text for people."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from cni.config import Field
from flannel.cli.tables import table
from flannel.cli.terminal import plain
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey


def describe(node: NodeSurvey, status: dict[str, Any]) -> Iterator[str]:
    yield from map(plain, _summary(node, status))
    peer_columns = {"PEER": "name", "SUBNET": "subnet", "ADDRESS": "publicIP", "STATE": "state"}
    pod_columns = {"POD": "pod", "ADDRESS": "address", "CONTAINER": "container"}
    for rows, columns in ((status["peerList"], peer_columns), (status["pods"], pod_columns)):
        if rows:
            yield "\n" + table(columns, [[row[key] for key in columns.values()] for row in rows])


def _summary(node: NodeSurvey, status: dict[str, Any]) -> Iterator[str]:
    document, listed = Field(status), status["peerList"]
    state = node.daemon._replace(is_ready=status["ready"], error=status["error"])
    yield f"flanneld    {state.summary}"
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
    for pod, how in node.daemon.old_nat_pods.items():
        yield f"old NAT     {pod}: its list of exceptions {how}"
    by_reason: dict[str, list[str]] = {}
    for what, reason in status["unknown"].items():
        by_reason.setdefault(reason, []).append(what)
    yield from (f"unknown     {', '.join(what)}: {why}" for why, what in by_reason.items())


def _backend(node: NodeSurvey) -> str:
    config = node.configs[0]
    networks = " and ".join(str(each.network) for each in node.configs)
    device = if_known(lambda: node.device(config))
    details = config.details(device.port if device else None)
    return f"{config.backend}, for {networks}" + (f": {details}" if details else "")
