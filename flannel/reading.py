"""Reading the daemon's files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, ip_address
from typing import Any

import yaml

from cni import text
from cni.config import Address, Field, Prefix
from cni.errors import CniError, ConfigError
from flannel.errors import SetupError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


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


def read_yaml(path: str) -> str:
    return text.read(path).replace("\u00a0", " ")  # As pasted from a web page.


def load_yaml(path: str, *, as_text: bool = False) -> Any:
    content = read_yaml(path)
    with _yaml_errors():
        _refuse_repeated_keys(yaml.compose(content, _TEXT_LOADER), set())
    return parse_yaml(content, as_text=as_text)


def parse_yaml(content: str, *, as_text: bool = False) -> Any:
    """With `as_text` scalars stay text: YAML would read the MAC 12:34:56:00:00:01 as a number."""
    with _yaml_errors():
        return yaml.load(content, _TEXT_LOADER if as_text else _LOADER)


def parse_yaml_stream(content: str) -> list[Any]:
    with _yaml_errors():
        return list(yaml.load_all(content, _LOADER))


def _refuse_repeated_keys(node: yaml.Node | None, visited: set[int]) -> None:
    """PyYAML keeps the last, so a list entry that lacks its dash would replace the one before."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return
    visited.add(id(node))
    keys = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if str(key.value) in keys:
                where = f"line {key.start_mark.line + 1}: {key.value!r:.100}"
                raise ConfigError(f"{where} is given twice; keep one, or start a list entry with -")
            keys.add(str(key.value))
        _refuse_repeated_keys(child, visited)


@contextmanager
def _yaml_errors() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Not the error's own text, which can quote the line, and with it a credential.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "a character or value that YAML does not allow"
        if "tab character" in problem or "any token" in problem:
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
    with suppress(ValueError):
        if text and "%" not in text and (address := ip_address(text.strip())).version == version:
            return address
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
