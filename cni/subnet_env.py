"""subnet.env, through which flanneld tells the flannel plugin about the node's lease."""

import re
from functools import lru_cache
from typing import NamedTuple

from cni import files, text
from cni.config import Field, Prefix
from cni.errors import ConfigError
from cni.limits import LARGEST_SETTINGS

DEFAULT_PATH = files.on_system_drive("/run/flannel/subnet.env")

_PREFIXES = {4: "FLANNEL_", 6: "FLANNEL_IPV6_"}
_ASSIGNMENT = r"""(?:export\s+)?(\w+)\s*=\s*(?:(["'])(.*?)\2\s*(?:#.*)?|([^#]*).*)"""


class SubnetEnv(NamedTuple):
    networks: list[Prefix]
    subnets: list[Prefix]  # At most one of each family, IPv4 first.
    mtu: int
    ip_masq: bool

    def __hash__(self) -> int:
        return hash((*self.networks, *self.subnets, self.mtu, self.ip_masq))

    def render(self) -> bytes:
        lines = []
        for subnet in self.subnets:
            name = _PREFIXES[subnet.version]
            networks = ",".join(str(n) for n in self.networks if n.version == subnet.version)
            lines += [f"{name}NETWORK={networks}", f"{name}SUBNET={subnet[1]}/{subnet.prefixlen}"]
        lines += [f"FLANNEL_MTU={self.mtu}", f"FLANNEL_IPMASQ={str(self.ip_masq).lower()}", ""]
        return "\n".join(lines).encode()


@lru_cache(maxsize=1)  # For the server, which reads the file at every ADD.
def parse(content: str) -> SubnetEnv:
    values = Field(_assignments(content))
    networks, subnets = [], []
    for version, name in _PREFIXES.items():
        if values[f"{name}NETWORK"] or values[f"{name}SUBNET"]:
            listed = values[f"{name}NETWORK"].required()
            fields = [Field(part, listed.path) for part in listed.text().split(",")]
            networks += [_prefix(field, version) for field in fields]
            subnets.append(_prefix(values[f"{name}SUBNET"], version))
    if not subnets:
        raise ConfigError("FLANNEL_NETWORK and FLANNEL_SUBNET are missing")
    mtu = values["FLANNEL_MTU"].required().number(68, 65535)
    return SubnetEnv(networks, subnets, mtu, values["FLANNEL_IPMASQ"].required().flag())


def load(path: str) -> SubnetEnv:
    return parse(text.read(path, LARGEST_SETTINGS))


def _prefix(field: Field, version: int) -> Prefix:
    prefix = field.prefix()
    if prefix.version != version:
        raise field.error(f"{field.value} is not IPv{version}")
    return prefix


def _assignments(content: str) -> dict[str, str]:
    found = {}
    for number, line in enumerate(map(str.strip, content.splitlines()), 1):
        if match := re.fullmatch(_ASSIGNMENT, line):
            found[match[1]] = match[3] if match[2] else match[4].rstrip()
        elif line and not line.startswith("#"):
            raise ConfigError(f"line {number} is not NAME=value")
    return found
