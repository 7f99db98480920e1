"""Dataclasses that travel as HNS's JSON and keep the fields they do not know."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, Self, TypeVar
from uuid import UUID

from hns.errors import ERROR_INVALID_DATA, HnsError

_Shape = TypeVar("_Shape", list[Any], dict[str, Any])
NO_ID = UUID(int=0)  # The `id` of an object that HNS has not created yet.


def decode(function: str, reply: str, shape: type[_Shape]) -> _Shape:
    with suppress(ValueError, RecursionError):
        return shaped(function, json.loads(reply), shape)
    raise unreadable(function, reply)


def shaped(function: str, value: Any, shape: type[_Shape]) -> _Shape:
    if not isinstance(value, shape):
        raise unreadable(function, value)
    return value


def unreadable(function: str, reply: Any) -> HnsError:
    return HnsError(function, ERROR_INVALID_DATA, f"unreadable reply {reply!r:.200}")


def require_id(function: str, object_id: UUID, reply: Any) -> None:
    """Leaving such an object out of a listing would make its address look free."""
    if object_id == NO_ID:
        raise HnsError(function, ERROR_INVALID_DATA, f"HNS gave an object no ID: {reply!r:.200}")


def member(document: Any, key: str) -> Any:
    """Look a key up in any case, as hcsshim does. None if it is absent, or this is no object."""
    items = document.items() if isinstance(document, dict) else ()
    return next((value for name, value in items if name.lower() == key.lower()), None)


def wire(key: str, parse: Callable[[Any], Any], default: Any = None) -> Any:
    """Declare a field by its JSON key and the function that reads its value."""
    return field(default=default, metadata={"key": key, "parse": parse})


def wire_list(key: str, parse: Callable[[Any], Any]) -> Any:
    metadata = {"key": key, "parse": lambda items: [parse(item) for item in items]}
    return field(default_factory=list, metadata=metadata)


@dataclass(kw_only=True)
class Document:
    """`extra` holds unknown keys and unreadable values; `to_json` sends them back unchanged."""

    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        known = _fields_by_key(cls)  # type: ignore[arg-type]  # A class can always be hashed.
        values, extra = {}, dict(document)
        for key, value in document.items():
            if (declared := known.get(key.lower())) and value is not None:
                # Other programs' objects show up in listings; an odd one must not fail them all.
                with suppress(ValueError, TypeError, AttributeError, OverflowError):
                    values[declared.name] = declared.metadata["parse"](value)
                    del extra[key]
        return cls(**values, extra=extra)

    def to_json(self) -> dict[str, Any]:
        """The document for HNS, without zero values, as HNS itself writes them."""
        document = dict(self.extra)
        for declared in fields(self):
            if declared.metadata and (value := getattr(self, declared.name)) and value != NO_ID:
                document[declared.metadata["key"]] = _encode(value)
        return document


@cache
def _fields_by_key(cls: type[Document]) -> dict[str, Field[Any]]:
    return {each.metadata["key"].lower(): each for each in fields(cls) if each.metadata}


def _encode(value: Any) -> Any:
    if isinstance(value, Document):
        return value.to_json()
    if isinstance(value, list):
        return [_encode(item) for item in value]
    return value if isinstance(value, int | dict) else str(value)
