"""pyflannel doctor."""

import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING

from cni.config import Field
from flannel.cli.commands import Commands, surveying
from flannel.cli.terminal import note, print_findings
from flannel.errors import TRANSIENT_ERRORS
from flannel.tools.findings import Finding, exit_code, worst_first

if TYPE_CHECKING:
    from flannel.tools.doctor.probe import Path
    from flannel.tools.survey.node import NodeSurvey

_EXAMPLES = (
    "",
    "--service-cidr=10.96.0.0/12 --json",
    "--probe",
    "--probe node2 10.244.3.7",
    "--bundle=node1.zip",
)


def register(commands: Commands) -> None:
    summary = "find what breaks pod traffic on this node; exits with 1 if a check fails"
    doctor = commands.add("doctor", _doctor, summary, *_EXAMPLES)
    doctor.add_argument(
        "--probe",
        nargs="*",
        metavar="PEER",
        help="also ping through the tunnel: every peer, or these nodes or addresses of their pods",
    )
    doctor.add_argument("--bundle", metavar="FILE", help="also write a zip to send for support")
    doctor.add_argument(
        "--service-cidr", metavar="CIDR", help="the cluster's, if the API server will not say"
    )
    where = "the runtime's plugin directory (default: the distribution's)"
    doctor.add_argument("--bin-dir", metavar="PATH", help=where)
    surveying.add_flags(doctor)
    surveying.add_daemon_flags(doctor)


def _doctor(options: argparse.Namespace) -> int:
    from flannel.inputs.reading import subnets
    from flannel.tools import doctor
    from flannel.tools.doctor import bundle

    service_cidrs = subnets(Field(options.service_cidr, "--service-cidr"))
    if options.bundle is not None:
        bundle.require_free(options.bundle)
    node = surveying.node(options)
    paths, probed = ([], []) if options.probe is None else _probe(node, options.probe)
    findings = worst_first([*doctor.examine(node, service_cidrs), *probed])
    report = {
        "findings": [finding._asdict() for finding in findings],
        "probes": [path.to_json() for path in paths],
    }
    if options.json:
        print(json.dumps(report, indent=1))
    else:
        _print(findings, paths)
    if options.bundle:
        bundle.write(options.bundle, node, report)
        note(
            f"wrote {options.bundle}; it has this cluster's names and addresses, and no credentials"
        )
    return exit_code(findings)


def _probe(node: "NodeSurvey", wanted: list[str]) -> "tuple[list[Path], list[Finding]]":
    from flannel.tools.doctor import probe

    try:
        paths, left_out = probe.plan(node, wanted)
        if paths:
            note(f"probing for up to {probe.SECONDS:g} s")
            probe.send(paths)
            if not node.client:
                from flannel.tools.doctor.hops import packets  # Only Linux can import it.

                packets.trace_silent(paths)
    except TRANSIENT_ERRORS as error:
        if wanted:  # A name that was mistyped must not pass for success.
            raise
        return [], [Finding("not checked", "probe", str(error))]
    return paths, list(probe.findings(paths, left_out))


def _print(findings: list[Finding], paths: "list[Path]") -> None:
    from flannel.cli.tables import table

    print_findings(findings)
    if paths:
        headers = ("PEER", "NODE", "REPLY", "POD NETWORK", "REPLY", "LARGEST", "OUTCOME")
        print(f"\n{table(headers, map(_row, paths))}")
    counts = Counter(finding.verdict for finding in findings)
    print(f"\n{', '.join(f'{count} {verdict}' for verdict, count in counts.items())}")


def _row(path: "Path") -> tuple[object, ...]:
    direct, tunnelled = (
        "none" if each is None else f"{1000 * each:.1f} ms"
        for each in (path.host_seconds, path.seconds)
    )
    largest = path.largest and f"{path.largest} of {path.mtu}"
    return path.peer, path.host, direct, path.target, tunnelled, largest, path.outcome
