"""Properties that are found out once, whether that succeeds or fails."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from flannel.errors import TRANSIENT_ERRORS

_T = TypeVar("_T")


class fact(Generic[_T]):
    """As cached_property, which would wait for a dead server again at every use."""

    def __init__(self, find: Callable[[Any], _T]) -> None:
        self._find, self._key = find, f"_{find.__name__}_outcome"

    def __get__(self, instance: object, owner: type) -> _T:
        known = vars(instance)
        if self._key not in known:
            try:
                known[self._key] = self._find(instance)
            except TRANSIENT_ERRORS as error:
                known[self._key] = error
        outcome: _T | Exception = known[self._key]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def if_known(find: Callable[[], _T]) -> _T | None:
    try:
        return find()
    except TRANSIENT_ERRORS:
        return None
