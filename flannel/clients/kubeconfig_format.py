"""A kubeconfig file: the cluster and the user of its current context."""

import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from cni.config import Field
from flannel.errors import SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.inputs.reading import load_yaml, reading

_T = TypeVar("_T")
_CAMEL_CASE = {key.lower(): key for key in ("apiVersion", "tokenFile")}
# How a PEM block, the same in base64, and a JSON web token begin.
_SECRET = r"\s*(-----BEGIN|LS0tLS1C|eyJ)"
_SECRET_FILES = ("client-key", "tokenfile")


class Cluster(msgspec.Struct, rename="kebab"):
    server: str = "http://localhost:8080"  # As in kubectl.
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    proxy_url: str | None = None
    tls_server_name: str | None = None


class Variable(msgspec.Struct):
    name: str
    value: str


class Exec(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None


class User(msgspec.Struct, rename="kebab"):
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    token: str | None = None
    token_file: str | None = msgspec.field(name="tokenFile", default=None)
    exec: Exec | None = None
    username: str | None = None
    password: str | None = None
    auth_provider: dict[str, Any] | None = None


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None


class Config(NamedTuple):
    cluster: Cluster
    user: User
    directory: Path  # Relative paths start here.

    def locate(self, path: str) -> str:
        mounted = in_sandbox(path)
        return mounted if mounted != path else str(self.directory / path)


def load(path: str) -> Config:
    with reading(path):
        document = _as_kubectl_writes(load_yaml(path) or {})
    if not isinstance(document, dict):  # Not quoted: it may be a token's file, given by mistake.
        raise SetupError(f"{path} is not a kubeconfig: it has no keys")
    try:
        return Config(*_current(document), Path(path).parent)
    except KeyError as error:
        raise SetupError(f"{path} is not a complete kubeconfig: {error} is missing") from error
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"{path} is not a valid kubeconfig: {error}") from error


def _current(document: dict[str, Any]) -> tuple[Cluster, User]:
    clusters = _by_name(document["clusters"], "cluster", Cluster)
    contexts = _by_name(document["contexts"], "context", _Context)
    users = _by_name(document.get("users") or [], "user", User)
    name = document.get("current-context")
    if name is None:
        raise ValueError("no current-context is set")
    if name not in contexts:
        raise ValueError(f"context '{name}' not found")
    context = contexts[name]
    return clusters[context.cluster], users[context.user] if context.user else User()


def _by_name(entries: object, key: str, struct: type[_T]) -> dict[str, _T]:
    listed = msgspec.convert(entries, list[dict[str, Any]])
    return {entry["name"]: msgspec.convert(entry[key], struct) for entry in listed}


def _as_kubectl_writes(value: Any) -> Any:
    """People write keys in any case, and numbers for text. The structs take only one form."""
    if isinstance(value, list):
        return [_as_kubectl_writes(item) for item in value]
    if not isinstance(value, dict):
        return str(value) if type(value) is int else value
    document, fields = {}, Field(value)
    for key, item in {str(written).lower(): item for written, item in value.items()}.items():
        field = fields[key]  # It refuses a key that is given in two cases.
        if key in _SECRET_FILES and re.match(_SECRET, str(item)):  # Errors quote a file's name.
            raise field.error("it holds the secret itself, and must name a file")
        if key == "insecure-skip-tls-verify":
            item = field.flag()
        elif key == "token" and isinstance(item, str):
            item = item.strip()  # A YAML block ends in a newline.
        document[_CAMEL_CASE.get(key, key)] = _as_kubectl_writes(item)
    return document
