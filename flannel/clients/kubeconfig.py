"""An HTTP client for the API server, from a kubeconfig or from the pod's service account."""

import base64
import os
import re
import ssl
from functools import partial
from pathlib import Path
from typing import Any, cast

import httpx2
import lightkube
import msgspec
from lightkube.config.client_adapter import user_auth
from lightkube.config.models import Cluster, User

from cni.config import Field
from flannel.clients import http
from flannel.clients.credentials import Certificate, ExecPlugin, TokenFile
from flannel.errors import SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.inputs.reading import load_yaml, reading

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_CAMEL_CASE = {key.lower(): key for key in ("apiVersion", "tokenFile", "installHint")}
# How a PEM block, the same in base64, and a JSON web token begin.
_SECRET = r"\s*(-----BEGIN|LS0tLS1C|eyJ)"
_INSECURE = "insecure-skip-tls-verify"
_SECRET_FILES = ("client-key", "tokenfile")


class _Cluster(Cluster):
    """With the keys that lightkube leaves out."""

    proxy_url: str | None = msgspec.field(name="proxy-url", default=None)
    server_name: str | None = msgspec.field(name="tls-server-name", default=None)


def connect(kubeconfig: str | None, api_url: str | None = None) -> httpx2.Client:
    config = _from_file(in_sandbox(kubeconfig)) if kubeconfig else _in_cluster(api_url)
    try:
        return _client(config, api_url or config.cluster.server)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL, lightkube.ConfigError) as error:
        source = kubeconfig or "the service account"
        raise SetupError(
            f"{source}: cannot use its server, proxy or credentials: {error}"
        ) from error


def _client(config: lightkube.SingleConfig, server: str) -> httpx2.Client:
    """TLS is set up here: lightkube reopens files that it holds open, which Windows forbids."""
    cluster, user = cast(_Cluster, config.cluster), config.user
    tls = http.trusting(_pem(config, cluster.certificate_auth_data, cluster.certificate_auth))
    if cluster.insecure:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    proxy = cluster.proxy_url and http.server(cluster.proxy_url, "http://192.0.2.1:3128")
    client = http.client(tls, http.server(server, "https://192.0.2.1:6443"), str(proxy or ""))
    if name := cluster.server_name:
        client.event_hooks["request"].append(partial(_name_the_server, name))
    if user:
        halves = (
            (user.client_cert_data, user.client_cert),
            (user.client_key_data, user.client_key),
        )
        hook = Certificate(tls, lambda: b"\n".join(_pem(config, *half) for half in halves))
        client.event_hooks["request"].append(hook)
        if user.token_file:
            client.auth = TokenFile(user.token_file)
        elif user.exec and not user.token:
            client.auth = ExecPlugin(tls, user.exec, os.path.dirname(config.fname or ""))
        elif auth := user_auth(user):
            client.auth = auth
    return client


def _name_the_server(name: str, request: httpx2.Request) -> None:
    request.extensions["sni_hostname"] = name


def _from_file(path: str) -> lightkube.SingleConfig:
    with reading(path):
        document = _as_kubectl_writes(load_yaml(path) or {})
    if not isinstance(document, dict):  # Not quoted: it may be a token's file, given by mistake.
        raise SetupError(f"{path} is not a kubeconfig: it has no keys")
    try:
        whole = lightkube.KubeConfig.from_dict(document, fname=path)
        for entry in document["clusters"]:
            whole.clusters[entry["name"]] = msgspec.convert(entry["cluster"], _Cluster)
        config = whole.get()
    except KeyError as error:
        raise SetupError(f"{path} is not a complete kubeconfig: {error} is missing") from error
    except (TypeError, AttributeError, msgspec.ValidationError, lightkube.ConfigError) as error:
        raise SetupError(f"{path} is not a valid kubeconfig: {error}") from error
    assert config is not None
    if config.user and config.user.token:
        config.user.token = config.user.token.strip()  # A YAML block ends in a newline.
    if config.user and config.user.token_file:
        config.user.token_file = _located(config, config.user.token_file)
    return config


def _as_kubectl_writes(value: Any) -> Any:
    """lightkube takes keys in only one case, and each value as only one type."""
    if isinstance(value, list):
        return [_as_kubectl_writes(item) for item in value]
    if not isinstance(value, dict):
        return str(value) if type(value) is int else value
    document, fields = {}, Field(value)
    for key, item in {str(written).lower(): item for written, item in value.items()}.items():
        field = fields[key]  # It refuses a key that is given in two cases.
        if key in _SECRET_FILES and re.match(_SECRET, str(item)):  # Errors quote a file's name.
            raise field.error("it holds the secret itself, and must name a file")
        item = field.flag() if key == _INSECURE else _as_kubectl_writes(item)
        document[_CAMEL_CASE.get(key, key)] = item
    return document


def _in_cluster(api_url: str | None) -> lightkube.SingleConfig:
    """With a URL and no service account, requests are anonymous."""
    directory = Path(in_sandbox(_SERVICE_ACCOUNT)).absolute()  # On Windows it needs a drive.
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    has_account = (directory / "token").exists()
    if not api_url and not (has_account and host and port):
        lack = "KUBERNETES_SERVICE_HOST or _PORT is not set" if has_account else f"no {directory}"
        raise SetupError(f"pass --kubeconfig-file, or run in a pod with a service account ({lack})")
    server = api_url or f"https://{f'[{host}]' if ':' in str(host) else host}:{port}"
    cluster, user = _Cluster(server=server), User()
    if has_account and server.startswith("https:"):
        cluster.certificate_auth, user.token_file = (
            str(directory / n) for n in ("ca.crt", "token")
        )
    config = lightkube.KubeConfig.from_one(cluster=cluster, user=user).get()
    assert config is not None
    return config


def _pem(config: lightkube.SingleConfig, inline: str | None, path: str | None) -> bytes:
    if inline:
        return base64.b64decode(inline)
    return Path(_located(config, path)).read_bytes() if path else b""


def _located(config: lightkube.SingleConfig, path: str) -> str:
    mounted = in_sandbox(path)
    return mounted if mounted != path else str(config.abs_file(path))
