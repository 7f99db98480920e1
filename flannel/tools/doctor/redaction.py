"""Keeping credentials out of a support bundle."""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_interface
from itertools import pairwise
from typing import Any

from cni import text
from flannel.errors import TRANSIENT_ERRORS
from flannel.inputs.reading import load_yaml

MARK = "[removed]"

# A CNI config may be any plugin's. Its text is kept only under these keys, or if it is an address.
_HARMLESS_KEYS = {
    *("name", "type", "cniversion", "cniversions", "bridge", "datadir", "subnetfile", "domain"),
    *("search", "searches", "options", "endpointmacprefix", "protocol", "ipmasqbackend"),
}
_SECRET_WORD = r"(?:passw(?:or)?d|passphrase|token|secret|credential|psk|[-_.]key|apikey)"
_PATTERNS = (
    r"()-----BEGIN [A-Z ]+-----(?s:.*?)(?:-----END [A-Z ]+-----|\Z)",
    r"()\beyJ[\w-]+\.[\w-]+\.[\w-]*",  # A JSON Web Token.
    r"()\b[a-z0-9]{6}\.[a-z0-9]{16}\b",  # A kubeadm bootstrap token.
    r"(://)[^/\s]+(?=@)",
    r"(?i)(\b(?:bearer|basic) +)[\w.~+/=-]+",
    rf"""(?i)({_SECRET_WORD}[\w-]*\\?["']?\s*[=:]\s*)(?:"[^"\n]*"|'[^'\n]*'|[^\s"']+)""",
)
_LONG_ENOUGH_FOR_A_KEY = 16
_SHORTEST_SECRET = 4  # Less would match everywhere.


class Redactor:
    """Removes the secrets that it is given, and whatever looks like one."""

    def __init__(self, secrets: set[str]) -> None:
        lasting = (each for each in secrets if len(each) >= _SHORTEST_SECRET)
        self._secrets = sorted(lasting, key=len, reverse=True)

    def cleaned(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.cleaned(key): self.cleaned(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.cleaned(each) for each in value]
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, MARK)
            for pattern in _PATTERNS:
                value = re.sub(pattern, rf"\1{MARK}", value)
        return value


def cni_config(value: Any, key: str = "") -> Any:
    if re.search(_SECRET_WORD, key, re.IGNORECASE):
        return MARK
    if isinstance(value, dict):
        return {name: cni_config(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [cni_config(each, key) for each in value]
    if isinstance(value, str) and key.lower() not in _HARMLESS_KEYS:
        try:
            ip_interface(value)
        except ValueError:
            return MARK
    return value


def in_kubeconfig(path: str) -> Iterator[str]:
    """Every user's secrets, since an exec plugin's complaint may quote them."""
    with suppress(*TRANSIENT_ERRORS, AttributeError, TypeError):
        for entry in load_yaml(path, as_text=True).get("users") or []:
            user = entry.get("user") or {}
            plugin = user.get("exec") or {}
            yield from _texts([user.get(key) for key in ("token", "password", "auth-provider")])
            words = [part for each in _texts(plugin.get("args")) for part in each.split("=", 1)]
            named = [
                (each.get("name", ""), each.get("value", "")) for each in plugin.get("env") or []
            ]
            for label, value in (*named, *pairwise(["", *words])):
                if len(value) >= _LONG_ENOUGH_FOR_A_KEY or re.search(_SECRET_WORD, label, re.I):
                    yield value
            with suppress(ValueError):
                yield (data := user.get("client-key-data") or "")
                yield from base64.b64decode(data).decode().splitlines()[1:-1]
            if name := user.get("tokenFile"):
                with suppress(*TRANSIENT_ERRORS):
                    yield text.read(os.path.join(os.path.dirname(path), name)).strip()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
