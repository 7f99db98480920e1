"""pyflannel explain."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from flannel.cli.commands import Commands, add_json, users_kubeconfig
from flannel.cli.terminal import plain
from flannel.errors import FlannelError

_NO_ANSWER = 2  # 1 says that the connection is not allowed.
_REASONS = {
    "not-a-pod": "policies apply only to pods on the pod network",
    "not-isolated": "no policy isolates the pod",
    "itself": "a pod always reaches itself",
    "own-node": "a pod's own node always reaches it",
}


def register(commands: Commands) -> None:
    explain = commands.add(
        "explain",
        _explain,
        "say whether NetworkPolicy allows a connection, and why; exits with 1 if it does not",
        "shop/web shop/db:5432",
        "shop/web 192.0.2.53:53/udp --json",
        "198.51.100.7 shop/web:http",
    )
    explain.add_argument("source", metavar="FROM", help="NAMESPACE/POD, or an address")
    text = "the same, then :PORT (a number or a name), then /udp or /sctp unless it is TCP"
    explain.add_argument("target", metavar="TO:PORT", help=text)
    text = "default: KUBECONFIG, then ~/.kube/config, then the pod's service account"
    explain.add_argument("--kubeconfig", metavar="PATH", help=text)
    add_json(explain)


def _explain(options: argparse.Namespace) -> int:
    from flannel.clients.kubeconfig import connect
    from flannel.tools import explain

    try:
        question = explain.Question.parse(options.source, options.target)
        with connect(options.kubeconfig or users_kubeconfig()) as api:
            report = explain.report(api, question)
    except FlannelError as error:
        print(f"pyflannel: {plain(str(error))}", file=sys.stderr)
        return _NO_ANSWER
    if options.json:
        print(json.dumps(report, indent=1))
    else:
        print("\n".join(plain(line) for each in report["connections"] for line in _lines(each)))
    return int(not report["allowed"])


def _lines(connection: dict[str, Any]) -> Iterator[str]:
    client, server = (
        f"{end['pod']} ({end['address']})" if end["pod"] else end["address"]
        for end in (connection["client"], connection["server"])
    )
    port = f"{connection['protocol']} port {connection['port']}"
    yield f"{_word(connection)}: {client} to {server}, {port}"
    for direction in ("egress", "ingress"):
        verdict = connection[direction]
        rules = (f"{each['policy']} {direction}[{each['rule']}]" for each in verdict["allowedBy"])
        reasons = {
            **_REASONS,
            "rule": f"by {', '.join(rules)}",
            "no-rule": f"isolated by {', '.join(verdict['isolatedBy'])}, and no rule matches",
        }
        yield f"  {direction + ':':9}{_word(verdict)}: {reasons[verdict['reason']]}"


def _word(verdict: dict[str, Any]) -> str:
    return "allowed" if verdict["allowed"] else "denied"
