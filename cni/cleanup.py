"""Clean-up that carries on past a failure."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cni.errors import CniError
from cni.request import Request

Step = Callable[[], object]


@contextmanager
def undo_on_failure(request: Request) -> Iterator[list[Step]]:
    """Run the steps added to the list, last first, if the block fails.

    A step that fails ends it: an address stays reserved while its endpoint may exist. The DEL
    that follows a failed ADD finishes the job.
    """
    steps: list[Step] = []
    try:
        yield steps
    except BaseException:
        try:
            for step in reversed(steps):
                step()
        except Exception as error:
            request.warn(f"the failed ADD could not be undone: {error}")
        raise


def attempt_all(steps: Iterable[Step]) -> None:
    """Run every step, then report all of their failures as one."""
    failures: list[Exception] = []
    for step in steps:
        try:
            step()
        except Exception as error:
            failures.append(error)
    if len(failures) > 1 and isinstance(failures[0], CniError):
        failures[0].details = "; ".join(f"also: {failure}" for failure in failures[1:])
    if failures:
        raise failures[0]
