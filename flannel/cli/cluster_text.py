"""The report of `pyflannel status --cluster`, as text for people."""

from collections.abc import Iterator
from typing import Any

from flannel.cli.tables import table
from flannel.cli.terminal import plain

_HEADERS = ("NODE", "OS", "SUBNET", "ADDRESS", "BACKEND", "VNI", "HEALTH")
_MOST_NAMED = 5


def describe(report: dict[str, Any]) -> Iterator[str]:
    nodes = report["nodes"]
    yield table(_HEADERS, map(_cells, nodes))
    yield ""
    alike: dict[tuple[str, str], list[str]] = {}
    for node in nodes:
        for reason in node["reasons"]:
            alike.setdefault((node["health"], reason), []).append(node["name"])
    for (health, reason), names in sorted(alike.items(), key=lambda each: each[0][0]):
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        yield plain(f"{health:11}{', '.join(names[:_MOST_NAMED])}{more}: {reason}")
    if "address" in report:
        yield plain(_owner(report))
    else:
        yield ", ".join(f"{count:,} {health}" for health, count in report["counts"].items())


def _cells(node: dict[str, Any]) -> list[str]:
    subnets, addresses = (",".join(node[key]) for key in ("subnets", "addresses"))
    vni = "" if node["vni"] is None else str(node["vni"])
    return [node["name"], node["os"], subnets, addresses, node["backend"], vni, node["health"]]


def _owner(report: dict[str, Any]) -> str:
    address, nodes = report["address"], " and ".join(each["name"] for each in report["nodes"])
    if report["pods"]:
        return f"{address} is the pod {' and '.join(report['pods'])}, on {nodes}"
    if report["pods"] is None:
        return f"{address} is on {nodes}; the pod is unknown: {report['unknown']['pods']}"
    return f"{address} is on {nodes}, and no pod has it as its own address"
