"""A client for the API server, from a kubeconfig or from the pod's service account."""

import base64
import logging
import os
import ssl
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

from flannel.clients import http, proxies
from flannel.clients.credentials import Certificate, ExecPlugin, Token, TokenFile
from flannel.clients.kubeconfig_format import Cluster, Config, User, load
from flannel.clients.kubernetes import KubernetesClient
from flannel.clients.tls import trusting
from flannel.errors import SetupError
from flannel.inputs.host_process import in_sandbox

log = logging.getLogger(__name__)

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


def connect(kubeconfig: str | None, api_url: str | None = None) -> KubernetesClient:
    config = load(in_sandbox(kubeconfig)) if kubeconfig else _in_cluster(api_url)
    try:
        return KubernetesClient(_session(config, api_url or config.cluster.server))
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        source = kubeconfig or "the service account"
        raise SetupError(
            f"{source}: cannot use its server, proxy or credentials: {error}"
        ) from error


def _session(config: Config, server: str) -> httpx2.Client:
    cluster = config.cluster
    authority = _pem(config, cluster.certificate_authority_data, cluster.certificate_authority)
    tls = trusting(authority)
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    url = http.server(server, "https://192.0.2.1:6443")
    if cluster.proxy_url:
        proxy = proxies.checked(cluster.proxy_url, "proxy-url")
    else:
        proxy = proxies.from_environment(url, url.scheme)
    session = http.client(tls, url, proxy)
    session.headers.update(_impersonation(config.user))
    if cluster.disable_compression:
        session.headers["Accept-Encoding"] = "identity"
    if name := cluster.tls_server_name:
        session.event_hooks["request"].append(partial(_name_the_server, name))
    session.event_hooks["request"].append(Certificate(tls, partial(_certificate_and_key, config)))
    auth = _auth(config, tls, _cluster_info(cluster, server, authority))
    if auth and url.scheme == "https":
        session.auth = auth
    elif auth:  # As in client-go.
        log.warning("sending no credentials to %s, since it is not https", url.netloc.decode())
    return session


def _auth(config: Config, tls: ssl.SSLContext, cluster: dict[str, Any]) -> httpx2.Auth | None:
    user = config.user
    if user.token_file:
        return TokenFile(config.locate(user.token_file), user.token or "")
    if user.token:
        return Token(user.token)
    if user.username and user.password:
        return httpx2.BasicAuth(user.username, user.password)
    if user.exec and not (user.client_certificate or user.client_certificate_data):
        return ExecPlugin(tls, user.exec, str(config.directory), cluster)
    if user.auth_provider:
        raise ValueError("auth-provider not supported")
    return None


def _cluster_info(cluster: Cluster, server: str, authority: bytes) -> dict[str, Any]:
    """What an exec plugin with provideClusterInfo is told."""
    extensions = {each.name: each.extension for each in cluster.extensions or []}
    info = {
        "server": server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": extensions.get(_EXEC_EXTENSION),
    }
    return {key: value for key, value in info.items() if value}


def _impersonation(user: User) -> httpx2.Headers:
    headers = [("User", user.as_user), ("Uid", user.as_uid)]
    headers += [("Group", group) for group in user.as_groups or []]
    for key, values in (user.as_user_extra or {}).items():
        headers += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    named = [(f"Impersonate-{name}", value) for name, value in headers if value]
    return httpx2.Headers(named, encoding="utf-8")


def _name_the_server(name: str, request: httpx2.Request) -> None:
    request.extensions["sni_hostname"] = name


def _in_cluster(api_url: str | None) -> Config:
    """The pod's service account. With a URL and no service account, requests are anonymous."""
    directory = Path(in_sandbox(_SERVICE_ACCOUNT)).absolute()  # On Windows it needs a drive.
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    has_account = (directory / "token").exists()
    if not api_url and not (has_account and host and port):
        lack = "KUBERNETES_SERVICE_HOST or _PORT is not set" if has_account else f"no {directory}"
        raise SetupError(f"pass --kubeconfig-file, or run in a pod with a service account ({lack})")
    server = api_url or f"https://{f'[{host}]' if ':' in str(host) else host}:{port}"
    cluster, user = Cluster(server), User()
    if has_account and server.startswith("https:"):
        cluster.certificate_authority, user.token_file = "ca.crt", "token"
    return Config(cluster, user, directory)


def _certificate_and_key(config: Config) -> list[bytes]:
    user = config.user
    certificate = _pem(config, user.client_certificate_data, user.client_certificate)
    return [certificate, _pem(config, user.client_key_data, user.client_key)]


def _pem(config: Config, inline: str | None, path: str | None) -> bytes:
    if inline:
        return base64.b64decode(inline)
    return Path(config.locate(path)).read_bytes() if path else b""
