"""What `doctor` and `config check` report."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verdict = Literal["fail", "warn", "not checked", "ok"]


class Finding(NamedTuple):
    """Only what breaks traffic fails. Scripts match on the code, so it never changes."""

    verdict: Verdict
    code: str
    cause: str
    remedy: str = ""


def exit_code(findings: Iterable[Finding]) -> int:
    return int(any(finding.verdict == "fail" for finding in findings))
