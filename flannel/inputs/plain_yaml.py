"""YAML as dicts, lists and text, within limits.

In PyYAML a few lines of aliases can stand for gigabytes, and in older releases deep nesting
overflows the C stack. Its parser is safe, so this builds documents from the parser's events.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from cni.errors import ConfigError
from cni.limits import DEEPEST, too_large
from cni.text import depth_of

MOST_VALUES = 1_000_000  # A node takes nine.
LARGEST_ALIASED = 1 << 20

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _Anchored(NamedTuple):
    value: Any
    size: int  # About what it would take to write out.
    depth: int


def documents(content: str) -> list[Any]:
    events = yaml.parse(content, _PARSER)
    builder = _Builder(events)
    starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
    return [builder.build(next(events), 0) for _ in starts]


class _Builder:
    """Makes values from the parser's events, and counts them against the limits."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchored] = {}
        self._count = self._size = self._aliased = 0

    def build(self, event: Any, depth: int) -> Any:
        """The value that starts with this event, inside `depth` collections."""
        self._count += 1
        if self._count > MOST_VALUES:
            raise _error(event, f"it has more values than the limit of {MOST_VALUES:,}")
        if isinstance(event, yaml.AliasEvent):
            return self._resolve(event, depth)
        before, self._size = self._size, self._size + 1
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value
            self._size += len(value)
        elif depth == DEEPEST:
            raise _too_deep(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build(each, depth + 1) for each in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - before, depth_of(value))
        return value

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping = {}
        for event in self._members():
            if not isinstance(key := self.build(event, depth), str):
                raise _error(event, "a key must be text; replace any {{placeholder}}")
            if key in mapping:  # PyYAML keeps the last, so an entry that lacks its dash is lost.
                fix = "keep one, or start a list entry with -"
                raise _error(event, f"{key!r:.100} is given twice; {fix}")
            mapping[key] = self.build(next(self._events), depth)
        return mapping

    def _resolve(self, alias: Any, depth: int) -> Any:
        if alias.anchor not in self._anchors:  # Not quoted: it may be a password.
            raise _error(alias, "the alias names no earlier value; quote values that start with *")
        anchored = self._anchors[alias.anchor]
        self._size += anchored.size
        self._aliased += anchored.size
        if self._aliased > LARGEST_ALIASED:
            raise _error(alias, too_large("what its aliases stand for", LARGEST_ALIASED))
        if depth + anchored.depth > DEEPEST:
            raise _too_deep(alias)
        return anchored.value


def _too_deep(event: Any) -> ConfigError:
    return _error(event, f"it is nested more than {DEEPEST} deep")


def _error(event: Any, problem: str) -> ConfigError:
    return ConfigError(f"line {event.start_mark.line + 1}: {problem}")
