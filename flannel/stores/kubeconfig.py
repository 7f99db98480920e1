"""An HTTP client for the API server, from a kubeconfig or from the pod's service account."""

import base64
import ssl
import tempfile
from pathlib import Path

import httpx2
import lightkube
import msgspec
from lightkube.config.client_adapter import user_auth

from cni.config import Field
from flannel.errors import SetupError
from flannel.host_process import in_sandbox
from flannel.reading import load_yaml, reading

_TIMEOUT_SECONDS = 30
_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def connect(kubeconfig: str | None) -> httpx2.Client:
    config = _from_file(in_sandbox(kubeconfig)) if kubeconfig else _in_cluster()
    try:
        return httpx2.Client(
            base_url=_server(config.cluster.server),
            verify=_tls(config),
            auth=user_auth(config.user),
            timeout=_TIMEOUT_SECONDS,
            # A kept connection may have died while HNS rebuilt the host's link.
            limits=httpx2.Limits(max_keepalive_connections=0),
            headers={"User-Agent": "pyflannel"},
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL, lightkube.ConfigError) as error:
        source = kubeconfig or "the service account"
        raise SetupError(
            f"{source}: cannot use its server, proxy or credentials: {error}"
        ) from error


def _from_file(path: str) -> lightkube.SingleConfig:
    with reading(path):
        document = Field(load_yaml(path)).mapping()
    try:
        config = lightkube.KubeConfig.from_dict(document, fname=path).get()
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


def _in_cluster() -> lightkube.SingleConfig:
    try:
        directory = Path(in_sandbox(_SERVICE_ACCOUNT)).absolute()  # On Windows it needs a drive.
        config = lightkube.KubeConfig.from_service_account(directory).get()
    except (KeyError, OSError, lightkube.ConfigError) as error:
        message = f"pass --kubeconfig-file, or run in a pod with a service account ({error})"
        raise SetupError(message) from error
    assert config is not None
    return config


def _server(written: str) -> httpx2.URL:
    url = httpx2.URL(written)
    if url.scheme not in ("http", "https") or not all(url.host.rstrip(".").split(".")):
        raise ValueError(f"{written!r} is not a URL like https://192.0.2.1:6443")
    return url


def _tls(config: lightkube.SingleConfig) -> ssl.SSLContext:
    """lightkube's own reopens temporary files that it holds open, which Windows does not allow."""
    cluster, user = config.cluster, config.user
    authority = _pem(config, cluster.certificate_auth_data, cluster.certificate_auth)
    context = ssl.create_default_context(cadata=authority.decode() or None)
    # Python 3.13 turned this on. Go has no such checks, so working clusters' CAs can fail them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if cluster.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if user and (certificate := _pem(config, user.client_cert_data, user.client_cert)):
        with tempfile.TemporaryDirectory() as directory:  # The ssl module reads keys only by path.
            bundle = Path(directory, "client.pem")
            key = _pem(config, user.client_key_data, user.client_key)
            bundle.write_bytes(certificate + b"\n" + key)
            context.load_cert_chain(bundle)
    return context


def _pem(config: lightkube.SingleConfig, inline: str | None, path: str | None) -> bytes:
    if inline:
        return base64.b64decode(inline)
    return Path(_located(config, path)).read_bytes() if path else b""


def _located(config: lightkube.SingleConfig, path: str) -> str:
    mounted = in_sandbox(path)
    return mounted if mounted != path else str(config.abs_file(path))
