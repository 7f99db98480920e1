"""pyflannel doctor."""

import argparse

from flannel import status
from flannel.cli.commands import Commands, add_subnet_file
from flannel.cli.terminal import print_findings
from flannel.findings import Finding, exit_code


def register(commands: Commands) -> None:
    summary = "find what breaks pod traffic on this node; exits with 1 if a check fails"
    add_subnet_file(commands.add("doctor", _doctor, summary, ""))


def _doctor(options: argparse.Namespace) -> int:
    document = status.read(options.subnet_file)
    state = next(status.describe(document))
    findings = [Finding("ok" if document["ready"] else "warn", "daemon", state)]
    print_findings(findings)
    return exit_code(findings)
