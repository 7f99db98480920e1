"""pyflannel status."""

import argparse
import json

from flannel.cli.commands import Commands, surveying


def register(commands: Commands) -> None:
    summary = "show this node's lease, peers and pods; exits with 1 unless flanneld is ready"
    examples = ("", "--json", "--kubeconfig-file=/etc/kubernetes/kubelet.conf")
    status = commands.add("status", _status, summary, *examples)
    surveying.add_flags(status)
    surveying.add_daemon_flags(status)


def _status(options: argparse.Namespace) -> int:
    from flannel.cli.status_text import describe
    from flannel.tools import status

    node = surveying.node(options)
    report = status.report(node)
    print(json.dumps(report, indent=1) if options.json else "\n".join(describe(node, report)))
    return int(not report["ready"])
