"""Reading the daemon's files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from ipaddress import IPv4Address, ip_address
from typing import Any

import yaml

from cni import text
from cni.config import Address, Field, Prefix
from cni.errors import CniError, ConfigError
from cni.limits import LARGEST_SETTINGS
from flannel.errors import SetupError
from flannel.inputs import plain_yaml

_LONGEST_NUMBER = 100
# What PyYAML raises for a value that does not suit its tag, such as !!bool maybe.
_BAD_VALUE = (ValueError, LookupError, AttributeError, TypeError, OverflowError)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_scalar(self, node: yaml.Node) -> Any:
        # YAML has numbers in base 60, which take quadratic time.
        if node.tag.endswith((":int", ":float")) and len(node.value) > _LONGEST_NUMBER:
            raise ConfigError(f"line {node.start_mark.line + 1}: the number is too long; quote it")
        return super().construct_scalar(node)


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except ConfigError as error:
        raise SetupError(f"{path}: {error}") from error
    except CniError as error:
        raise SetupError(str(error)) from error


def load_json(path: str) -> Field:
    """A file of settings, such as net-conf.json."""
    with reading(path):
        return Field(text.parse_json(text.read(path, LARGEST_SETTINGS).encode(), path))


def read_yaml(path: str) -> str:
    return text.read(path).replace("\u00a0", " ")  # As pasted from a web page.


def load_yaml(path: str, *, as_text: bool = False) -> Any:
    return parse_yaml(read_yaml(path), as_text=as_text)


def parse_yaml(content: str, *, as_text: bool = False) -> Any:
    """With `as_text` scalars stay text: YAML would read the MAC 12:34:56:00:00:01 as a number."""
    with _yaml_errors():
        documents = plain_yaml.documents(content)  # It holds the limits, for PyYAML too.
        if len(documents) > 1:
            raise ConfigError("it has more than one YAML document; remove the --- between them")
        return next(iter(documents), None) if as_text else yaml.load(content, _Loader)


def parse_yaml_stream(content: str) -> list[Any]:
    with _yaml_errors():
        plain_yaml.documents(content)
        return list(yaml.load_all(content, _Loader))


@contextmanager
def _yaml_errors() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, *_BAD_VALUE) as error:
        # Not the error's own text, which can quote the line, and with it a credential.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "a character or value that YAML does not allow"
        if "alias" in problem or "tag" in problem:  # As for a password that starts with * or !.
            problem = "an unknown alias or tag; quote values that start with a symbol"
        elif "tab character" in problem or "any token" in problem:
            problem += "; indent with spaces, and quote values that start with a symbol"
        raise ConfigError(f"not valid YAML{where}: {problem}") from None


def comma_separated(field: Field) -> list[Field]:
    return [Field(each, field.path) for each in field.text().replace(",", " ").split()]


def subnets(field: Field) -> list[Prefix]:
    return [each.subnet() for each in comma_separated(field)]


def ipv4_address(field: Field) -> IPv4Address:
    address = field.address()
    if not isinstance(address, IPv4Address):
        raise field.error(f"{address} is not an IPv4 address")
    return address


def address_or_none(text: str, version: int) -> Address | None:
    address = _address_or_none(text) if text else None
    return address if address and address.version == version else None


@lru_cache(maxsize=8)  # A Node names each of its addresses several times.
def _address_or_none(text: str) -> Address | None:
    with suppress(ValueError):
        return None if "%" in text else ip_address(text.strip())
    return None


def has_room(subnet: Prefix) -> bool:
    """For a gateway and a pod."""
    return subnet.max_prefixlen - subnet.prefixlen >= 2


def pod_network(field: Field, version: int) -> Prefix:
    subnet = field.subnet()
    if subnet.version != version or not subnet.prefixlen or not has_room(subnet):
        example = "10.244.0.0/16" if version == 4 else "fd00:10:244::/56"
        raise field.error(
            f"{subnet} is not an IPv{version} network with room for pods, like {example}"
        )
    return subnet
