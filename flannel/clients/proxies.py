"""Which proxy a server is reached through, by Go's rules: only the environment counts."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network

import httpx2

from cni.config import Address
from flannel.clients import http

_DEFAULT_PORTS = {"http": 80, "https": 443}


def from_environment(server: httpx2.URL, scheme: str) -> str:
    """The proxy that HTTP_PROXY or HTTPS_PROXY names for this server, or an empty text."""
    variable = f"{scheme.upper()}_PROXY"
    written = _variable(variable)
    if not written or _is_direct(server):
        return ""
    return checked(written if "://" in written else f"http://{written}", variable)


def checked(written: str, source: str) -> str:
    try:
        return str(http.server(written, "http://192.0.2.1:3128"))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.lower(), "")).strip()


def _is_direct(server: httpx2.URL) -> bool:
    address = _address(server.host)
    if server.host == "localhost" or (address and address.is_loopback):
        return True
    port = server.port or _DEFAULT_PORTS[server.scheme]
    entries = (entry.strip() for entry in _variable("NO_PROXY").lower().split(","))
    return any(_matches(entry, address or server.host, port) for entry in entries if entry)


def _matches(entry: str, host: Address | str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers the server."""
    if entry == "*":
        return True
    if "/" in entry:
        with suppress(ValueError):
            return not isinstance(host, str) and host in ip_network(entry, strict=False)
        return False
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", str(port)):
            return False
    if not isinstance(host, str):
        return host == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):  # Only the names below that domain.
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _address(text: str) -> Address | None:
    with suppress(ValueError):
        address = ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None
