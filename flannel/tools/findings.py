"""What `doctor` and `config check` report."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

Verdict = Literal["fail", "warn", "not checked", "ok"]


class Finding(NamedTuple):
    """Only what breaks traffic fails. Scripts match on the code, so it never changes."""

    verdict: Verdict
    code: str
    cause: str
    remedy: str = ""


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Verdict).index(finding.verdict))


def exit_code(findings: Iterable[Finding]) -> int:
    return int(any(finding.verdict == "fail" for finding in findings))
