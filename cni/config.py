"""Typed access to a parsed document. Keys match in any case, and errors name the field."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
    ip_address,
    ip_interface,
)
from typing import Any, TypeVar

from cni.errors import ConfigError
from cni.limits import MOST_ITEMS

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network
InterfaceAddress = IPv4Interface | IPv6Interface

_T = TypeVar("_T")
_PLACEHOLDERS = ("<", "{{", "$", "%", "__")
# Slow, and every call to the server has the same few.
_ip_interface = lru_cache(maxsize=64)(ip_interface)


def _is_encodable(character: str) -> bool:
    return not "\ud800" <= character <= "\udfff"


class Field:
    """A value and where it stands. Absent, null and empty all count as unset, as they do in Go.

    It never changes, so what is read from one can be cached: a server sees the same few configs.
    """

    __slots__ = ("_children", "_origins", "_spellings", "path", "value")

    def __init__(self, value: Any, path: str = "", origins: Mapping[str, str] = {}) -> None:
        """`origins` has the paths, as the user wrote them, of keys that have been renamed."""
        self.value: Any = None if value == "" else value
        self.path, self._origins = path, origins
        self._spellings: dict[str, list[Any]] | None = None
        self._children: dict[str, Field] = {}

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        if key in self._children:
            return self._children[key]
        if self._spellings is None:
            spellings: dict[str, list[Any]] = {}
            for name in self.mapping():
                spellings.setdefault(str(name).lower(), []).append(name)
            self._spellings = spellings
        names = self._spellings.get(key.lower(), ())
        written = names[0] if len(names) == 1 else key
        path = self._origins.get(key) or (f"{self.path}.{written}" if self.path else str(written))
        field = Field(self.value[names[0]] if names else None, path)
        if len(names) > 1 and any(Field(self.value[name]).value != field.value for name in names):
            raise field.error(f"given twice, as {' and '.join(map(str, names)):.100}; keep one")
        self._children[key] = field
        return field

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}: {problem}" if self.path else problem)

    def required(self) -> "Field":
        if not self:
            raise ConfigError(f"{self.path} is missing")
        return self

    def mapping(self) -> dict[str, Any]:
        return self._of_type(dict, "an object", {})

    def replaced(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the object with these keys set, in whatever case it had them. None removes."""
        changed = {key.lower() for key in changes}
        kept = {key: value for key, value in self.mapping().items() if key.lower() not in changed}
        return kept | {key: value for key, value in changes.items() if value is not None}

    def items(self, most: int = MOST_ITEMS) -> list["Field"]:
        values: list[Any] = self._of_type(list, "a list", [])
        if len(values) > most:
            raise self.error(f"{len(values):,} entries are more than the limit of {most:,}")
        return [Field(value, f"{self.path}[{index}]") for index, value in enumerate(values)]

    def text(self, default: str = "") -> str:
        text = self._of_type(str, "text", default)
        if "\0" in text or not (text.isascii() or all(map(_is_encodable, text))):
            raise self._not("valid text")
        return text

    def texts(self) -> list[str]:
        return [item.text() for item in self.items()]

    def flag(self, default: bool = False) -> bool:
        if isinstance(self.value, str) and self.value.strip().lower() in ("true", "false"):
            return self.value.strip().lower() == "true"
        return self._of_type(bool, "true or false", default)

    def number(self, low: int, high: int, default: int = 0) -> int:
        if not self:
            return default
        digits = str(self.value).strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 20 and low <= int(digits) <= high):
            raise self._not(f"a whole number from {low} to {high}")
        return int(digits)

    def address(self) -> Address:
        return self._parsed(ip_address, "an IP address")

    def optional_address(self) -> Address | None:
        return self.address() if self else None

    def nameservers(self) -> list[str]:
        """Addresses as written, since a link-local one comes with a zone."""
        for item in self.items():
            Field(item.text().partition("%")[0], item.path).address()
        return [text.strip() for text in self.texts()]

    def interface(self) -> InterfaceAddress:
        return self._parsed(_ip_interface, "an address or a prefix such as 10.96.0.0/12")

    def prefix(self) -> Prefix:
        """A bare address means just itself, and host bits are cleared."""
        return self.interface().network

    def subnet(self) -> Prefix:
        """A prefix to allocate from, where host bits would be a mistake."""
        written = self.interface()
        if written.ip != written.network.network_address:
            raise self.error(f"{written} has host bits set; the network is {written.network}")
        return written.network

    def _parsed(self, parse: Callable[[str], _T], expected: str) -> _T:
        # An IPv6 zone is free text, which would end up in file names and firewall rules.
        if isinstance(self.required().value, str) and "%" not in self.value:
            try:
                return parse(self.value.strip())
            except ValueError:
                pass
        raise self._not(expected)

    def _of_type(self, kind: type[_T], expected: str, default: _T) -> _T:
        if not self:
            return default
        if not isinstance(self.value, kind):
            raise self._not(expected)
        return self.value

    def _not(self, expected: str) -> ConfigError:
        is_unfilled = isinstance(self.value, str) and self.value.startswith(_PLACEHOLDERS)
        fix = "; replace the placeholder" if is_unfilled else ""
        return self.error(f"{self.value!r:.100} is not {expected}{fix}")
