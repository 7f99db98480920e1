"""A check, and how its findings come about."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from flannel.errors import TRANSIENT_ERRORS
from flannel.tools.findings import Finding, Verdict
from flannel.tools.survey.node import NodeSurvey

START_FLANNELD = "flanneld repairs this; start it, or see `pyflannel status` for its error"

_MOST_NAMED = 10


class Problem(NamedTuple):
    verdict: Verdict
    cause: str
    remedy: str = ""


class Check(NamedTuple):
    """`find` raises when it cannot tell, and yields nothing when all is as `fine` says.

    If a check in `after` has failed, this one would only report the effects, and is not run.
    """

    code: str
    find: Callable[[NodeSurvey], Iterable[Problem]]
    fine: str
    after: tuple[str, ...] = ()

    def run(self, node: NodeSurvey) -> list[Finding]:
        problems = []
        try:
            for problem in self.find(node):
                problems.append(problem)
        except TRANSIENT_ERRORS as error:
            problems.append(Problem("not checked", str(error)))
        return [
            Finding(verdict, self.code, cause, remedy)
            for verdict, cause, remedy in dict.fromkeys(problems or [Problem("ok", self.fine)])
        ]


def run_all(checks: Iterable[Check], node: NodeSurvey) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        failed = (f.code for f in findings if f.verdict == "fail" and f.code in check.after)
        if cause := next(failed, None):
            findings.append(Finding("not checked", check.code, f"`{cause}` has failed before it"))
        else:
            findings += check.run(node)
    return findings


def some(names: Sequence[str], separator: str = ", ") -> str:
    """A whole cluster can have one fault, and the report must stay readable."""
    more = len(names) - _MOST_NAMED
    return separator.join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
