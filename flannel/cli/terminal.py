"""What commands show to people, and ask of them."""

import os
import sys
import textwrap
from collections.abc import Iterable

from flannel.tools.findings import Finding

_COLOURS = {"fail": 31, "warn": 33, "not checked": 36, "ok": 32}


def note(text: str) -> None:
    """Progress and asides, which stay out of a report that is piped somewhere."""
    print(text, file=sys.stderr, flush=True)


def is_confirmed(question: str) -> bool:
    if not sys.stdin or not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def plain(text: str) -> str:
    """Names come from files and from the cluster, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        verdict = f"{finding.verdict:13}"
        if _has_colour():
            verdict = f"\033[{_COLOURS[finding.verdict]}m{verdict}\033[0m"
        print(f"{verdict}{finding.code}: {plain(finding.cause)}")
        if finding.remedy:
            print(textwrap.indent(plain(finding.remedy), " " * 13))


def _has_colour() -> bool:
    # Windows's old console would print the codes themselves.
    can_show = sys.platform != "win32" or "WT_SESSION" in os.environ
    return can_show and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
