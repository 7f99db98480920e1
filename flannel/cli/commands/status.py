"""pyflannel status."""

import argparse
import json

from flannel import status
from flannel.cli.commands import Commands, add_json, add_subnet_file


def register(commands: Commands) -> None:
    summary = "show how flanneld is doing on this node; exits with 1 unless it is ready"
    report = commands.add("status", _status, summary, "--json")
    add_subnet_file(report)
    add_json(report)


def _status(options: argparse.Namespace) -> int:
    document = status.read(options.subnet_file)
    print(json.dumps(document, indent=1) if options.json else "\n".join(status.describe(document)))
    return int(not document["ready"])
