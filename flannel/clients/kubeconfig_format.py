"""A kubeconfig file: the cluster and the user of its current context."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from cni.config import Field
from flannel.errors import SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.inputs.reading import load_yaml, reading

log = logging.getLogger(__name__)

_T = TypeVar("_T", bound=msgspec.Struct)
_CAMEL_CASE = {
    key.lower(): key
    for key in ("apiVersion", "tokenFile", "installHint", "interactiveMode", "provideClusterInfo")
}
_FLAGS = ("insecure-skip-tls-verify", "disable-compression", "provideclusterinfo")
_FREE_FORM = ("extension", "as-user-extra")  # The keys inside these are not kubectl's.
# How a PEM block, the same in base64, and a JSON web token begin.
_SECRET = r"\s*(-----BEGIN|LS0tLS1C|eyJ)"
_SECRET_FILES = ("client-key", "tokenfile")


class Extension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class Cluster(msgspec.Struct, rename="kebab"):
    server: str = "http://localhost:8080"  # As in kubectl.
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    proxy_url: str | None = None
    tls_server_name: str | None = None
    disable_compression: bool = False
    extensions: list[Extension] | None = None


class Variable(msgspec.Struct):
    name: str
    value: str


class Exec(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None
    install_hint: str | None = None
    interactive_mode: str | None = None
    provide_cluster_info: bool = False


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
    as_user: str | None = msgspec.field(name="as", default=None)
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None
    extensions: list[Extension] | None = None


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None
    namespace: str | None = None  # Every request of ours names its own.
    extensions: list[Extension] | None = None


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
    """Only the entries in use are checked, as in client-go."""
    clusters = _by_name(document["clusters"], "cluster")
    contexts = _by_name(document["contexts"], "context")
    users = _by_name(document.get("users") or [], "user")
    name = document.get("current-context")
    if name is None:
        raise ValueError("no current-context is set")
    if name not in contexts:
        raise ValueError(f"context '{name}' not found")
    context = _convert(contexts[name], _Context)
    user = _convert(users[context.user], User) if context.user else User()
    if not user.as_user and (user.as_uid or user.as_groups or user.as_user_extra):
        raise ValueError("as-uid, as-groups and as-user-extra need a user in `as`")
    return _convert(clusters[context.cluster], Cluster), user


def _by_name(entries: object, key: str) -> dict[str, Any]:
    listed = msgspec.convert(entries, list[dict[str, Any]])
    return {entry["name"]: entry.get(key) or {} for entry in listed}


def _convert(entry: dict[str, Any], struct: type[_T]) -> _T:
    converted = msgspec.convert(entry, struct)
    _warn_of_unknown_keys(entry, converted)
    return converted


def _warn_of_unknown_keys(entry: dict[str, Any], struct: msgspec.Struct) -> None:
    known = {
        field.encode_name: getattr(struct, field.name) for field in msgspec.structs.fields(struct)
    }
    for key, value in entry.items():
        if key not in known:
            # In {token:secret}, with no space, the secret is part of the key.
            log.warning("the kubeconfig's key %.40r has no effect", key.partition(":")[0])
        elif isinstance(known[key], msgspec.Struct):
            _warn_of_unknown_keys(value, known[key])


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
        if key in _FLAGS:
            item = field.flag()
        elif key == "token" and isinstance(item, str):
            item = item.strip()  # A YAML block ends in a newline.
        document[_CAMEL_CASE.get(key, key)] = (
            item if key in _FREE_FORM else _as_kubectl_writes(item)
        )
    return document
